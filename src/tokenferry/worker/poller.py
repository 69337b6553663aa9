"""One task that reads every engine socket.

Waking a task for each token costs more than parsing it. Here one wake-up serves all the sockets
that are ready, and a job's own task sleeps from its first token to its last.
"""

import selectors
import socket
from collections.abc import Callable
from typing import Final, NoReturn

import trio

#: After so many sockets the link's writer gets a turn, so the relay works while the rest are read.
_BATCH: Final = 48


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        # epoll and kqueue can themselves be waited for. Windows has neither.
        self._fileno: Callable[[], int] | None = getattr(self._selector, "fileno", None)

    async def run(self) -> NoReturn:
        with self._selector:
            while self._fileno:
                await trio.lowlevel.wait_readable(self._fileno())
                await self._read_ready()
            await trio.sleep_forever()

    async def _read_ready(self) -> None:
        for count, (key, _) in enumerate(self._selector.select(0), 1):
            key.data()
            if count % _BATCH == 0:
                await trio.lowlevel.checkpoint()

    async def pump(self, sock: socket.socket, read: Callable[[], bool]) -> None:
        """Call `read` whenever `sock` is readable, until it returns False or raises."""
        if self._fileno is None:
            await trio.lowlevel.wait_readable(sock)
            while read():
                await trio.lowlevel.wait_readable(sock)
            return
        stopped = trio.Event()
        errors: list[Exception] = []

        def on_readable() -> None:
            try:
                if stopped.is_set() or read():
                    return
            except Exception as error:
                errors.append(error)
            self._selector.unregister(sock)
            stopped.set()

        self._selector.register(sock, selectors.EVENT_READ, on_readable)
        try:
            await stopped.wait()
        finally:
            if not stopped.is_set() and self._selector.get_map() is not None:
                self._selector.unregister(sock)
            stopped.set()
        if errors:
            raise errors.pop()
