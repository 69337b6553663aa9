"""What both ends of a link do alike: batch what they send, and keep a heartbeat."""

from collections.abc import Awaitable, Callable

from tokenferry.link.frames import Beat
from tokenferry.link.liveness import BEAT_AFTER, Liveness
from tokenferry.link.outbox import Outbox
from tokenferry.runtime.wakeup import Wakeup


class LinkEnd:
    def __init__(self, *, leads: bool) -> None:
        """The relay leads, and a worker answers each beat at once.

        A thousand idle workers' beats then come in a few bursts, which costs the relay half of what
        waking for each one would.
        """
        self._wakeup = Wakeup()
        self.outbox = Outbox(self._wakeup)
        self.liveness = Liveness(BEAT_AFTER if leads else BEAT_AFTER + 2)
        self._finishing = False

    async def write(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """The link's sole writer. A cancelled send corrupts a WebSocket, so no job ever sends."""
        while not self._finishing:
            await self._wakeup.wait()
            while message := self.outbox.take():
                self.liveness.unspoken = 0
                await send(message)

    def finish(self) -> None:
        """Make `write` return once it has sent all that is pending."""
        self._finishing = True
        self._wakeup()

    def tick(self) -> bool:
        """Call once per `liveness.TICK`. Returns whether the peer is still alive."""
        self.liveness.tick()
        if self.liveness.beat_due:
            self.beat()
        return not self.liveness.dead

    def beat(self) -> None:
        if self.liveness.unspoken:
            self.liveness.unspoken = 0
            self.outbox.put(Beat())
