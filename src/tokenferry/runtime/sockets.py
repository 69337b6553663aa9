"""A TCP stream that waits only when it must.

Trio's own goes through the scheduler once for each call, and tries each read before it waits. A
pass of the scheduler costs more than the system call that it surrounds.
"""

import socket
from typing import Any, Final, Self

import trio

READ_SIZE: Final = 2**16


class BareStream(trio.abc.Stream):
    """Unlike Trio's, `send_all` is no checkpoint if the socket takes everything at once."""

    def __init__(self, sock: socket.socket) -> None:
        # The socket object, never its descriptor: once closed, that number is another's.
        self.socket = sock

    @classmethod
    def under(cls, stream: trio.SocketStream) -> Self:
        """Shares its socket, so closing either closes both."""
        trio_socket: Any = stream.socket
        return cls(trio_socket._sock)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        while data:
            try:
                data = memoryview(data)[self.socket.send(data) :]
            except BlockingIOError:
                await self.wait_send_all_might_not_block()
            except OSError as error:
                raise trio.BrokenResourceError from error

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._descriptor())

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._descriptor())
            try:
                return self.socket.recv(max_bytes or READ_SIZE)
            except BlockingIOError:
                pass
            except OSError as error:
                raise trio.BrokenResourceError from error

    def _descriptor(self) -> int:
        if (descriptor := self.socket.fileno()) < 0:
            raise trio.ClosedResourceError
        return descriptor

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
