"""The HTTP client on the token path: one POST per connection, parsed by httptools.

No connection is reused. llama-server closes one that it said it would keep, and closing is also the
only way to tell an engine to stop.
"""

import contextlib
import email.utils
import io
import math
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from functools import cache
from typing import Any, Final

import httptools
import trio

from tokenferry.runtime.addresses import Address
from tokenferry.turn.events import MAX_RETRY_AFTER
from tokenferry.turn.failure import Failure, Kind
from tokenferry.worker.engines.poller import READ_SIZE, Poller

_CONNECT_SECONDS: Final = 10.0
_MAX_HEAD: Final = 2**18
_WRITE_SIZE: Final = 2**20


@cache
def engine_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def read_retry_after(header: str) -> int | None:
    """The seconds to wait, which the header gives as a number or as a date."""
    try:
        date = email.utils.parsedate_tz(header)
        seconds = email.utils.mktime_tz(date) - time.time() if date else float(header)
        return min(max(math.ceil(seconds), 1), MAX_RETRY_AFTER)
    except (ValueError, OverflowError):
        return None


class _Parsed:
    """httptools' callbacks."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.content_type = self.retry_after = b""
        self.head_done = False
        self.complete = False

    def on_message_begin(self) -> None:  # again after a 100 Continue
        self.head_done = self.complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"content-type":
            self.content_type = value.lower()
        elif name == b"retry-after":
            self.retry_after = value

    def on_headers_complete(self) -> None:
        self.head_done = True

    def on_message_complete(self) -> None:
        self.complete = True


class Response:
    def __init__(self, stream: trio.abc.Stream, poller: Poller) -> None:
        self._stream = stream
        self._poller = poller
        self._parsed = _Parsed()
        self._parser = httptools.HttpResponseParser(self._parsed)
        #: No more will come. If that is because the connection broke, `broken` is set too.
        self.ended = False
        self.broken = False

    @property
    def status(self) -> int:
        return self._parser.get_status_code()

    @property
    def is_json(self) -> bool:
        return self._parsed.content_type.partition(b";")[0].strip() == b"application/json"

    @property
    def is_event_stream(self) -> bool:
        return self._parsed.content_type.startswith(b"text/event-stream")

    @property
    def retry_after(self) -> int | None:
        return read_retry_after(self._parsed.retry_after.decode("latin-1"))

    async def read_head(self) -> None:
        size = 0
        while not (self._parsed.head_done and self.status >= 200):
            self.ended = False
            data = await self._receive()
            self._parse(data)
            size += len(data)
            if not data:
                raise Failure(Kind.ENGINE_DIED, "the engine closed the connection without a reply")
            if size > _MAX_HEAD:
                raise Failure(Kind.ENGINE_ERROR, "the engine's reply has endless headers")

    async def pump(self, take: Callable[[bytes], bool]) -> None:
        """Hand the body to `take` as it arrives, until it ends or `take` returns False."""
        pieces = self._parsed.pieces

        def hand_over(received: bytes | None) -> bool:
            if received is not None:
                self._parse(received)
            data = b"".join(pieces)
            pieces.clear()
            return (not data or take(data)) and not self.ended

        if not hand_over(None):
            return
        if isinstance(self._stream, trio.SocketStream):
            trio_socket: Any = self._stream.socket
            await self._poller.pump(trio_socket._sock, hand_over)
        else:
            while hand_over(await self._receive()):
                pass

    async def read_small(self, limit: int = READ_SIZE) -> bytes:
        """The body's next bytes: at least `limit` of them, unless it ends first."""
        body = io.BytesIO()  # it gives up its bytes without a copy

        def take(data: bytes) -> bool:
            body.write(data)
            return body.tell() < limit

        await self.pump(take)
        return body.getvalue()

    async def _receive(self) -> bytes:
        try:
            return bytes(await self._stream.receive_some(READ_SIZE))
        except trio.BrokenResourceError:
            return b""

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._parsed.complete:
                raise Failure(Kind.ENGINE_ERROR, "the engine's reply is not valid HTTP") from None
        if self._parsed.complete or not data:
            self.ended, self.broken = True, not self._parsed.complete


async def _open_tcp(address: Address) -> trio.SocketStream:
    if address.host != "127.0.0.1":
        return await trio.open_tcp_stream(address.host, address.port)
    # The usual case has no addresses to race, and the race is a sixth of a small request's work.
    sock = trio.socket.socket()
    try:
        await sock.connect((address.host, address.port))
        return trio.SocketStream(sock)
    except BaseException:
        sock.close()
        raise


async def _connect(address: Address) -> trio.abc.Stream:
    try:
        with trio.fail_after(_CONNECT_SECONDS):
            stream = await _open_tcp(address)
            if not address.secure:
                return stream
            secured = trio.SSLStream(
                stream, engine_tls(), server_hostname=address.host, https_compatible=True
            )
            try:
                await secured.do_handshake()
            except BaseException:
                stream.socket.close()
                raise
            return secured
    except (OSError, trio.TooSlowError, trio.BrokenResourceError):
        # The engine's address is its owner's business, so the client is not told it.
        raise Failure(Kind.ENGINE_UNREACHABLE, "the worker cannot reach its engine") from None


async def _send(stream: trio.abc.Stream, pieces: list[bytes | memoryview]) -> None:
    """A small request is one write. A large one is cut up, since TLS would copy it whole."""
    for piece in [b"".join(pieces)] if sum(map(len, pieces)) <= READ_SIZE else pieces:
        for at in range(0, len(piece), _WRITE_SIZE):
            await stream.send_all(memoryview(piece)[at : at + _WRITE_SIZE])


@contextlib.asynccontextmanager
async def post(
    poller: Poller,
    address: Address,
    path: str,
    headers: Mapping[str, str],
    body: bytes | list[bytes | memoryview],
    content_type: str = "application/json",
) -> AsyncIterator[Response]:
    """Leaving the block closes the connection, which stops the engine."""
    body = body if isinstance(body, list) else [body]
    lines = [
        f"POST {address.path}{path} HTTP/1.1",
        f"Host: {address.authority}",
        f"Content-Type: {content_type}",
        f"Content-Length: {sum(map(len, body))}",
        "Accept-Encoding: identity",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    stream = await _connect(address)
    try:
        with contextlib.suppress(trio.BrokenResourceError):  # it may have refused before the end
            await _send(stream, ["\r\n".join(lines).encode() + b"\r\n\r\n", *body])
        body = b""  # so that a long answer does not keep its prompt in memory twice
        response = Response(stream, poller)
        await response.read_head()
        yield response
    finally:
        plain: Any = getattr(stream, "transport_stream", stream)
        plain.socket.close()
