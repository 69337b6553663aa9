"""One attempt at a request, on one worker."""

from abc import ABC, abstractmethod
from typing import Final

import trio

from tokenferry.link.credit import OVERHEAD, WINDOW, weight
from tokenferry.link.frames import ProtocolError, Start
from tokenferry.relay.workers.fleet import Fleet, Worker
from tokenferry.scheduler import Outcome, Ticket
from tokenferry.turn.events import (
    DELTAS,
    CallStart,
    Done,
    Dropped,
    Event,
    Failed,
)
from tokenferry.turn.failure import Failure, Fault, Kind

_TEMPLATE_TOKENS: Final = 256
_CALL_TOKENS: Final = 32  # its name and the markup around it
_UNHEALTHY: Final = (Kind.ENGINE_ERROR, Kind.ENGINE_DIED, Kind.ENGINE_UNREACHABLE, Kind.TIMEOUT)


class Job(ABC):
    """Owns the slot, holds the worker to its credit, and tells the scheduler how it went."""

    def __init__(self, fleet: Fleet, worker: Worker, ticket: Ticket | None) -> None:
        self.worker = worker
        self.stream = -1
        self.started = self.heard = trio.current_time()
        self.first_heard: float | None = None
        self.tokens = 0
        self._fleet = fleet
        self.ticket = ticket
        self._trusted = worker.trusted
        self._open = False
        self._written = 0  # characters
        self._unpaid = 0  # weight received, and not yet credited
        self._taken = 0  # the part of that which the client has
        self._held_back = False

    def start(self, start: Start, body: bytes) -> None:
        self._open = True
        self.worker.start(self, start, body)
        if self.worker.id not in self._fleet.workers:  # it left between the grant and now
            self.lose()

    def deliver(self, events: list[Event], now: float) -> None:
        """Called by the link's reader. Never waits, and raises only for the worker's misdeeds."""
        self.take(events, now)
        self.flush()

    def flush(self) -> None:  # noqa: B027
        """Must follow `take` before any other task runs."""

    def take(self, events: list[Event], now: float) -> None:
        """The first half of `deliver`.

        A reader takes a whole message's events and only then flushes their jobs: a system call
        between two tokens would evict the processor's caches for each of them.
        """
        cost = 0
        for event in events:
            if self._unpaid + cost >= WINDOW and type(event) is not Failed:
                raise ProtocolError("more than its credit allows")
            if isinstance(event, DELTAS):
                tokens, size = event.tokens, len(event.text)
                if tokens > size:
                    raise ProtocolError("a false token count")
                self.tokens += tokens
                self._written += size
                cost += size + OVERHEAD * tokens
            else:
                if type(event) is Failed and event is not events[-1]:
                    raise ProtocolError("events after a failure")
                cost += weight(event)
                self._written += _CALL_TOKENS * (type(event) is CallStart)
        self._unpaid += cost
        self.heard, last = now, events[-1]
        if self.first_heard is None and type(last) is not Dropped:
            self.first_heard = now
        if self._unpaid >= WINDOW:
            self._held_back = True
        if type(last) is Done or type(last) is Failed:
            self._end(last)  # the engine is free, however slowly the client reads
        self._hand_on(events, cost)

    def lose(self, kind: Kind = Kind.WORKER_LOST) -> None:
        """The link has ended. Events that came before that still reach the client."""
        if self._open:
            lost = Failed(kind, "the worker was lost before the answer was finished")
            self._end(lost)
            self._hand_on([lost], 0)

    @abstractmethod
    def _hand_on(self, events: list[Event], cost: int) -> None:
        """Pass events towards the client without waiting, and `pay` their cost once it has them."""

    def close(self, failure: Failure | None = None) -> None:
        """Free the slot, and stop the engine if it is still working. Safe to repeat."""
        if self._open:
            self._open = False
            self.worker.forget(self, cancel=True)
            self._release(Outcome(self._health(failure), self.tokens))

    def pay(self, cost: int) -> None:
        self._taken += cost
        if self._taken >= WINDOW // 2 and self._open:
            self.worker.credit(self, self._taken)
            self._unpaid -= self._taken
            self._taken = 0
            self.heard = trio.current_time()  # its silence until now may have been our doing

    def _end(self, last: Done | Failed) -> None:
        self._open = False
        self.worker.forget(self, cancel=False)
        if isinstance(last, Failed):
            self._release(Outcome(self._health(last.failure()), self.tokens))
            return
        first, usage = self.first_heard or self.heard, last.usage
        if usage and not self._trusted:
            # No tokenizer makes more tokens than bytes, a template's few aside.
            prompt = 4 * self.ticket.tokens if self.ticket else usage.input
            usage.input = min(usage.input, prompt + _TEMPLATE_TOKENS)
            usage.output = min(usage.output, self._written + 1)
        # An engine may put many tokens in a chunk, but an untrusted count could buy traffic.
        counted = usage.output if usage and self._trusted else 0
        self._release(
            Outcome(
                healthy=True,
                written=counted or self.tokens,
                cached=usage.cached if usage else 0,
                reading_seconds=first - self.started,
                writing_seconds=0 if self._held_back else self.heard - first,
            )
        )

    def _health(self, failure: Failure | None) -> bool | None:
        """A request that has failed before is itself suspect, so it counts against no engine."""
        if failure is None or self.ticket is None:
            return None
        if not self._trusted:  # whatever it says the reason is
            return None if failure.kind.fault is Fault.RELAY else False
        return False if failure.kind in _UNHEALTHY and not self.ticket.retry else None

    def _release(self, outcome: Outcome) -> None:
        if self.ticket:
            self._fleet.release(self.ticket, outcome)
