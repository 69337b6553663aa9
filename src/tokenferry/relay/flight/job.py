"""One attempt at a request, on one worker."""

from collections.abc import Callable
from typing import Final

import trio

from tokenferry.link.credit import OVERHEAD, WINDOW, weight
from tokenferry.link.frames import ProtocolError, Start
from tokenferry.relay.fleet import Fleet, Worker
from tokenferry.scheduler import Outcome, Ticket
from tokenferry.turn.events import (
    ArgumentsDelta,
    CallStart,
    Done,
    Dropped,
    Event,
    Failed,
    TextDelta,
    ThinkingDelta,
)
from tokenferry.turn.failure import Failure, Fault, Kind

#: Credit admits no more batches than this, so the reader's `send_nowait` always has room.
_CAPACITY: Final = WINDOW // OVERHEAD + 4
_DELTAS: Final = frozenset({TextDelta, ThinkingDelta, ArgumentsDelta})
_TEMPLATE_TOKENS: Final = 256
_CALL_TOKENS: Final = 32  # its name and the markup around it
_UNHEALTHY: Final = (Kind.ENGINE_ERROR, Kind.ENGINE_DIED, Kind.ENGINE_UNREACHABLE, Kind.TIMEOUT)


class Job:
    """Carries events from a link's reader to a request's task, and owns the slot meanwhile.

    Waking a task costs several times what writing a token does. So while the task waits in
    `receive`, the reader runs `write_through` in its place.
    """

    def __init__(self, fleet: Fleet, worker: Worker, ticket: Ticket | None) -> None:
        self.worker = worker
        self.stream = -1
        self.started = self.heard = trio.current_time()
        self.first_heard: float | None = None
        self.tokens = 0
        self._fleet = fleet
        self._ticket = ticket
        self._trusted = worker.trusted
        self._open = False
        self._send, self._receive = trio.open_memory_channel[tuple[list[Event] | Exception, int]](
            _CAPACITY
        )
        self._queued = 0
        self._write_through: Callable[[list[Event], int], bool] | None = None
        self._written = 0  # characters
        self._unpaid = 0  # weight received, and not yet credited
        self._taken = 0  # the part of that which the client has
        self._taking = 0  # the part that the task is writing
        self._held_back = False

    def start(self, start: Start, body: bytes) -> None:
        self._open = True
        self.worker.start(self, start, body)
        if self.worker.id not in self._fleet.workers:  # it left between the grant and now
            self.lose()

    def deliver(self, events: list[Event], now: float) -> None:
        """Called by the link's reader. Never waits, and raises only for the worker's misdeeds."""
        cost = 0
        for event in events:
            if self._unpaid + cost >= WINDOW:
                raise ProtocolError("more than its credit allows")
            if type(event) in _DELTAS:
                tokens: int = event.tokens  # type: ignore[union-attr]
                size = len(event.text)  # type: ignore[union-attr]
                if tokens > size:
                    raise ProtocolError("a false token count")
                self.tokens += tokens
                self._written += size
                cost += size + OVERHEAD * tokens
            else:
                cost += weight(event)
                self._written += _CALL_TOKENS * (type(event) is CallStart)
        self._unpaid += cost
        self.heard, last = now, events[-1]
        if self.first_heard is None and type(last) is not Dropped:
            self.first_heard = now
        if isinstance(last, Done | Failed):
            self._queue(events, 0)
            self._end(last)  # the engine is free, however slowly the client reads
        elif self._write_through is None:
            self._queue(events, cost)
        else:
            try:
                if self._write_through(events, cost):
                    self._pay(cost)
                else:
                    self._queue([], cost)
            except Exception as error:  # the request's trouble, not the link's
                self._queue(error, 0)

    def lose(self) -> None:
        """The link has ended. Events that came before that still reach the client."""
        if self._open:
            lost = Failed(Kind.WORKER_LOST, "the worker was lost before the answer was finished")
            self._queue([lost], 0)
            self._end(lost)

    async def receive(
        self, write_through: Callable[[list[Event], int], bool], deadline: float
    ) -> tuple[list[Event], int] | None:
        """The next events and their weight, or None at the deadline.

        Calling it says that the client has taken all earlier ones. `write_through` returns whether
        the client has taken its events; if not, this returns, with none, for the task to flush.
        """
        self._pay(self._taking)
        self._taking = 0
        if not self._queued:
            self._write_through = write_through
        try:
            with trio.move_on_at(deadline):
                events, self._taking = await self._receive.receive()
                self._queued -= 1
                if isinstance(events, Exception):
                    raise events
                return events, self._taking if events else 0
            return None
        finally:
            self._write_through = None

    def close(self, failure: Failure | None = None) -> None:
        """Free the slot, and stop the engine if it is still working. Safe to repeat."""
        if self._open:
            self._open = False
            self.worker.forget(self, cancel=True)
            self._release(Outcome(self._health(failure), self.tokens))

    def _queue(self, item: list[Event] | Exception, cost: int) -> None:
        self._write_through = None  # or later events would overtake these
        self._held_back |= self._unpaid >= WINDOW
        self._queued += 1
        self._send.send_nowait((item, cost))

    def _pay(self, cost: int) -> None:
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
            prompt = 4 * self._ticket.tokens if self._ticket else usage.input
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
        if failure is None or self._ticket is None:
            return None
        if not self._trusted:  # whatever it says the reason is
            return None if failure.kind.fault is Fault.RELAY else False
        return False if failure.kind in _UNHEALTHY and not self._ticket.retry else None

    def _release(self, outcome: Outcome) -> None:
        if self._ticket:
            self._fleet.release(self._ticket, outcome)
