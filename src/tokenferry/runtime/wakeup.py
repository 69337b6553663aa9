"""Waking one task from plain code."""

import trio


class Wakeup:
    """A channel with room for one signal: any number of calls wake the waiter once."""

    def __init__(self) -> None:
        self._send, self._receive = trio.open_memory_channel[None](1)
        self._pending = False

    def __call__(self) -> None:
        if not self._pending:
            self._pending = True
            self._send.send_nowait(None)

    async def wait(self) -> None:
        """If this is cancelled, a signal that has come stays for the next call."""
        await self._receive.receive()
        self._pending = False
