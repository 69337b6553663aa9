"""One job's events on their way up the link, within the credit that the relay has given."""

from collections import deque

from tokenferry.link.credit import OVERHEAD, PIECE, WINDOW, divide, weight
from tokenferry.link.outbox import Outbox
from tokenferry.runtime.wakeup import Wakeup
from tokenferry.turn.events import Delta, Done, Event, Failed


class Sender:
    def __init__(self, outbox: Outbox, stream: int) -> None:
        self._outbox = outbox
        self._stream = stream
        self._credit = WINDOW
        self._held: deque[tuple[Event, int]] = deque()
        self._credited = Wakeup()
        #: The last event has been put, or the relay has cancelled the job.
        self.ended = False

    def put(self, event: Event) -> None:
        if self.ended:
            return
        cost = weight(event)
        if cost > PIECE:
            self._held += ((piece, weight(piece)) for piece in divide(event))
            self._release()
        elif self._credit > 0 and not self._held:
            self._credit -= cost
            self._outbox.put_event(self._stream, event, cost)
        else:
            self._held.append((event, cost))
        self.ended = type(event) is Done or type(event) is Failed

    def put_token(self, token: Delta) -> bool:
        """As `put`, in fewer steps. Returns `has_room`."""
        cost = len(token.text) + OVERHEAD
        if self._credit > 0 and cost <= PIECE and not (self._held or self.ended):
            self._credit -= cost
            self._outbox.put_event(self._stream, token, cost)
            return True
        self.put(token)
        return self.has_room

    @property
    def has_room(self) -> bool:
        """If not, the job stops reading its engine until `drain` returns."""
        return not self._held

    def credit(self, amount: int) -> None:
        self._credit = min(self._credit + amount, WINDOW)
        self._release()
        self._credited()

    def _release(self) -> None:
        while self._held and self._credit > 0:
            event, cost = self._held.popleft()
            self._credit -= cost
            self._outbox.put_event(self._stream, event, cost)

    async def drain(self) -> None:
        while self._held:
            await self._credited.wait()
