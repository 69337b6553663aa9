"""What both ends of a link do alike: batch what they send, keep it for replay, and beat."""

from collections.abc import Awaitable, Callable
from typing import Final

import trio

from tokenferry.link.bulk import PacedOutbox
from tokenferry.link.frames import Beat
from tokenferry.link.liveness import BEAT_AFTER, Liveness
from tokenferry.link.outbox import Outbox
from tokenferry.link.replay import Replay
from tokenferry.runtime.wakeup import Wakeup

# Bytes kept for replay. The upload window bounds what a relay has in flight, and
# only the sockets' buffers what a worker has.
_RELAYS_REPLAY: Final = 2 * 2**20
_WORKERS_REPLAY: Final = 32 * 2**20
_LARGE_MESSAGE: Final = 2**15


class LinkEnd:
    def __init__(self, *, leads: bool) -> None:
        """The relay leads, and a worker answers each beat at once.

        A thousand idle workers' beats then come in a few bursts, which costs the relay half of what
        waking for each one would.
        """
        self._wakeup = Wakeup()
        self.outbox = (
            Outbox(self._wakeup) if leads else PacedOutbox(self._wakeup, trio.current_time)
        )
        self.liveness = Liveness(BEAT_AFTER if leads else BEAT_AFTER + 2)
        self.replay = Replay(_RELAYS_REPLAY if leads else _WORKERS_REPLAY)
        self._finishing = self._writer_waits = False

    async def write(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """A connection's sole writer. A cancelled send corrupts a WebSocket, so no job ever sends.

        It begins with what an earlier connection may have lost.
        """
        for lost in list(self.replay.unconfirmed):
            await send(lost)
        while True:
            while message := self._take():
                await send(message)
                if len(message) > _LARGE_MESSAGE:  # a socket that keeps up never makes this wait
                    await trio.lowlevel.checkpoint()
            if self._finishing:
                return
            self._writer_waits = True
            try:
                await self._wakeup.wait()
            finally:
                self._writer_waits = False

    def take_for_writer(self) -> bytes | None:
        """The next message, if the writer is waiting. The caller must send it without waiting."""
        return self._take() if self._writer_waits else None

    def _take(self) -> bytes | None:
        if message := self.outbox.take():
            self.liveness.unspoken = 0
            self.replay.keep(message)
        return message

    def heard(self) -> None:
        """Call for each whole message after the peer's first."""
        self.liveness.unheard = 0
        self.replay.received += 1

    def finish(self) -> None:
        """Make `write` return once it has sent all that is pending."""
        self._finishing = True
        self._wakeup()

    def tick(self, *, busy: bool = False) -> bool:
        """Call once per `liveness.TICK`. Returns whether the peer is still alive."""
        self.liveness.tick()
        if self.liveness.beat_due:
            self.send_beat(busy=busy)
        return not self.liveness.dead

    def beat(self) -> None:
        """Answer the peer's beat, unless something has been sent since the last tick."""
        if self.liveness.unspoken:
            self.send_beat()

    def send_beat(self, *, busy: bool = False) -> None:
        self.liveness.unspoken = 0
        self.outbox.put(Beat(self.replay.received, busy))
