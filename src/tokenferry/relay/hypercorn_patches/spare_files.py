"""Telling a client 503 when the process has no file left to serve it with.

Without a free descriptor a connection cannot even be accepted, and would wait unanswered in the
kernel. So a few are kept in reserve, and are lent to connections only to refuse them.
"""

import contextlib
import re
import socket
import ssl
from collections.abc import Callable
from typing import Final

import trio

_RESERVE: Final = 16
#: How long a client may be silent. Its upload is read to the end, or closing would reset the reply.
_PATIENCE_SECONDS: Final = 5.0
_TARGET: Final = re.compile(rb"[A-Z]+ (/\S{0,2000}) ")
_REFUSAL: Final = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 2\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%b"
)


class _Refused:
    def __init__(self, stream: trio.SocketStream, tls: ssl.SSLContext | None) -> None:
        self.plain = stream
        self.tls = tls
        self.scope = trio.CancelScope()
        self.told = False


class SpareFiles:
    def __init__(self, body_for: Callable[[str], bytes]) -> None:
        """`body_for` gives the error for a path, in its dialect's shape."""
        self._body_for = body_for
        self._reserve: list[socket.socket] = []
        #: Those being refused, oldest first.
        self._refusing: dict[_Refused, None] = {}
        self._closed = False
        self._restock()

    def _restock(self) -> None:
        with contextlib.suppress(OSError):
            while not self._closed and len(self._reserve) + len(self._refusing) < _RESERVE:
                self._reserve.append(socket.socket())

    def close(self) -> None:
        self._closed = True
        while self._reserve:
            self._reserve.pop().close()

    def turn_away(
        self, listener: socket.socket, tls: ssl.SSLContext | None, nursery: trio.Nursery
    ) -> None:
        """Accept one connection, and refuse it. Raises `OSError` if none can be accepted."""
        if self._reserve:
            self._reserve.pop().close()
        elif self._refusing:  # so that silent connections cannot keep others from their answer
            self._close_one(next(iter(self._refusing)))
        try:
            sock = trio.socket.from_stdlib_socket(listener.accept()[0])
            refused = _Refused(trio.SocketStream(sock), tls)
        except OSError:
            self._restock()
            raise
        self._refusing[refused] = None
        nursery.start_soon(self._refuse, refused)

    async def _refuse(self, refused: _Refused) -> None:
        stream: trio.abc.Stream = refused.plain
        if refused.tls:
            stream = trio.SSLStream(stream, refused.tls, server_side=True, https_compatible=True)
        refused.scope.relative_deadline = _PATIENCE_SECONDS
        try:
            with (
                refused.scope,
                contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError),
            ):
                reply = self._reply_to(bytes(await stream.receive_some()))
                await stream.send_all(reply)
                refused.told = True
                async for _ in stream:
                    refused.scope.relative_deadline = _PATIENCE_SECONDS
        finally:
            self._close_one(refused)
            self._restock()

    def _reply_to(self, request: bytes) -> bytes:
        target = _TARGET.match(request)
        error = self._body_for(target[1].decode("latin-1") if target else "/")
        return _REFUSAL % (len(error), error)

    def _close_one(self, refused: _Refused) -> None:
        if refused not in self._refusing:
            return
        del self._refusing[refused]
        refused.scope.cancel()
        if not (refused.told or refused.tls):
            sock: socket.socket = refused.plain.socket._sock  # type: ignore[attr-defined]
            request = b""
            with contextlib.suppress(OSError):
                request = sock.recv(2**16)
            with contextlib.suppress(OSError):
                sock.send(self._reply_to(request))
        refused.plain.socket.close()
