"""An attempt at a request whose client is on this relay."""

from typing import Final, Protocol

import trio

from tokenferry.link.credit import OVERHEAD, WINDOW
from tokenferry.relay.workers.attempt import Job
from tokenferry.relay.workers.fleet import Fleet, Worker
from tokenferry.scheduler import Ticket
from tokenferry.turn.events import Event

#: Credit admits no more batches than this, so the reader's `send_nowait` always has room.
_CAPACITY: Final = WINDOW // OVERHEAD + 4


class Shortcut(Protocol):
    """What the link's reader may do in the place of a task that is waiting."""

    def add(self, events: list[Event], weight: int) -> None:
        """Turn events into the client's bytes."""

    def flush_nowait(self, now: float) -> bool:
        """Send those. Returns False if the task has to finish that."""


class LocalAttempt(Job):
    """Carries events from a link's reader to the request's task.

    Waking a task costs several times what writing a token does. So while the task waits in
    `receive`, the reader writes through to the client in its place.
    """

    def __init__(self, fleet: Fleet, worker: Worker, ticket: Ticket | None) -> None:
        super().__init__(fleet, worker, ticket)
        self._send, self._receive = trio.open_memory_channel[tuple[list[Event] | Exception, int]](
            _CAPACITY
        )
        self._queued = 0
        self._unflushed = 0  # the weight that the reader has added and not yet sent
        self._taking = 0  # the weight of what the task is writing
        self._shortcut: Shortcut | None = None

    def _hand_on(self, events: list[Event], cost: int) -> None:
        if self._shortcut is None or not self._open:
            self._queue(events, cost)
            return
        try:
            self._shortcut.add(events, cost)
            self._unflushed += cost
        except Exception as error:  # the request's trouble, not the link's
            self._queue(error, 0)

    def flush(self) -> None:
        cost, self._unflushed = self._unflushed, 0
        if cost and self._shortcut and self._shortcut.flush_nowait(self.heard):
            self.pay(cost)
        elif cost:
            self._queue([], cost)

    def _queue(self, item: list[Event] | Exception, cost: int) -> None:
        self._shortcut = None  # or later events would overtake these
        self._queued += 1
        self._send.send_nowait((item, cost))

    async def receive(self, shortcut: Shortcut, deadline: float) -> tuple[list[Event], int] | None:
        """The next events and their weight, or None at the deadline.

        Calling it says that the client has taken all earlier ones. Where the shortcut could not
        send everything, this returns with no events, for the task to flush.
        """
        self.pay(self._taking)
        self._taking = 0
        if not self._queued:
            self._shortcut = shortcut
        try:
            with trio.move_on_at(deadline):
                events, self._taking = await self._receive.receive()
                self._queued -= 1
                if isinstance(events, Exception):
                    raise events
                return events, self._taking if events else 0
            return None
        finally:
            self._shortcut = None
