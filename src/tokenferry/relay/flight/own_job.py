"""An attempt at a request whose client is on this relay."""

from collections.abc import Callable
from typing import Final

import trio

from tokenferry.link.credit import OVERHEAD, WINDOW
from tokenferry.relay.fleet import Fleet, Worker
from tokenferry.relay.flight.job import Job
from tokenferry.scheduler import Ticket
from tokenferry.turn.events import Event

#: Credit admits no more batches than this, so the reader's `send_nowait` always has room.
_CAPACITY: Final = WINDOW // OVERHEAD + 4


class OwnJob(Job):
    """Carries events from a link's reader to the request's task.

    Waking a task costs several times what writing a token does. So while the task waits in
    `receive`, the reader runs `write_through` in its place.
    """

    def __init__(self, fleet: Fleet, worker: Worker, ticket: Ticket | None) -> None:
        super().__init__(fleet, worker, ticket)
        self._send, self._receive = trio.open_memory_channel[tuple[list[Event] | Exception, int]](
            _CAPACITY
        )
        self._queued = 0
        self._taking = 0  # the weight of what the task is writing
        self._write_through: Callable[[list[Event], int], bool] | None = None

    def _hand_on(self, events: list[Event], cost: int) -> None:
        if self._write_through is None or not self._open:
            self._queue(events, cost)
            return
        try:
            if self._write_through(events, cost):
                self.pay(cost)
            else:
                self._queue([], cost)
        except Exception as error:  # the request's trouble, not the link's
            self._queue(error, 0)

    def _queue(self, item: list[Event] | Exception, cost: int) -> None:
        self._write_through = None  # or later events would overtake these
        self._queued += 1
        self._send.send_nowait((item, cost))

    async def receive(
        self, write_through: Callable[[list[Event], int], bool], deadline: float
    ) -> tuple[list[Event], int] | None:
        """The next events and their weight, or None at the deadline.

        Calling it says that the client has taken all earlier ones. `write_through` returns whether
        the client has taken its events; if not, this returns, with none, for the task to flush.
        """
        self.pay(self._taking)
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
