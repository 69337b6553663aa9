"""ASGI's `receive` and `send` for one plain request, in the place of hypercorn's stream and h11.

Each `send` changes its state before it waits, so it may be cancelled at any point.
"""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, Final, Protocol
from urllib.parse import unquote

from hypercorn.config import Config
from trio.lowlevel import ParkingLot

from tokenferry.relay.hypercorn_patches.plain_heads import Head, Headers, write_head

#: Pieces of a body that wait for the app. Beyond them the socket is not read.
_MOST_PIECES: Final = 4
_NO_BODY: Final = (204, 304)
_CHUNKED: Final = (b"Transfer-Encoding", b"chunked")
_FAILED: Final = [(b"content-length", b"0"), (b"connection", b"close")]


class Carrier(Protocol):
    """The connection that a request came on."""

    config: Config

    async def send(self, data: bytes) -> None: ...

    def request_ended(self, *, reusable: bool) -> None: ...


@functools.lru_cache(1)
def _servers_headers(config: Config, second: int) -> Headers:
    """They hold the date, which is slow to write."""
    return config.response_headers("h11")


def scope_for(
    head: Head, scheme: str, root_path: str, client: object, server: object
) -> dict[str, Any]:
    path, _, query = head.target.partition(b"?")
    return {
        "type": "http",
        "http_version": "1.1",
        "asgi": {"spec_version": "2.1", "version": "3.0"},
        "method": head.method.decode(),
        "scheme": scheme,
        "path": unquote(path.decode()),
        "raw_path": path,
        "query_string": query,
        "root_path": root_path,
        "headers": head.headers,
        "client": client,
        "server": server,
        "state": {},
        "extensions": {},
    }


class PlainRequest:
    def __init__(self, carrier: Carrier, body_size: int) -> None:
        self._carrier = carrier
        self.body_size = body_size
        #: Bytes of the request's body that have yet to arrive.
        self.missing = body_size
        self._pieces: list[bytes] = []
        self._body_read = self._started = self._closes = self._silent = False
        #: Bytes of the response's body that are still owed. None if it is chunked.
        self._owed: int | None = None
        #: The whole response has been sent, or never will be.
        self.ended = False
        self._arrived, self._taken = ParkingLot(), ParkingLot()

    def feed(self, data: bytes) -> bytes:
        """Take what belongs to the body, and return the rest."""
        piece, rest = data[: self.missing], data[self.missing :]
        if piece:
            self.missing -= len(piece)
            self._pieces.append(piece)
            self._arrived.unpark_all()
        return rest

    async def wait_for_room(self) -> None:
        while len(self._pieces) >= _MOST_PIECES and not self.ended:
            await self._taken.park()

    def take_body(self) -> bytes:
        """All that has arrived since the last call."""
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._body_read = not self.missing
        self._taken.unpark_all()
        return body

    async def receive(self) -> dict[str, Any]:
        """A hang-up is not reported, since it cancels the app."""
        while not self.ended:
            if self._pieces or not (self.missing or self._body_read):
                body = self.take_body()
                return {"type": "http.request", "body": body, "more_body": not self._body_read}
            await self._arrived.park()
        return {"type": "http.disconnect"}

    async def send(self, message: dict[str, Any]) -> None:
        kind = message["type"]
        if kind == "http.response.start" and not self._started:
            await self._carrier.send(self._head(message["status"], message.get("headers", ())))
        elif kind == "http.response.body" and self._started and not self.ended:
            more = message.get("more_body", False)
            await self._carrier.send(self._frame(message.get("body", b""), more=more))
            if not more:
                self._end(reusable=not (self._closes or self.missing))
        else:
            raise RuntimeError(f"{kind} is out of turn")

    def _head(self, status: int, given: Any) -> bytes:
        headers = [*given, *_servers_headers(self._carrier.config, int(time.time()))]
        by_name = {name.lower(): value for name, value in headers}
        self._closes = b"close" in by_name.get(b"connection", b"").lower()
        self._silent = status in _NO_BODY
        if b"transfer-encoding" in by_name:
            self._owed = None
        elif b"content-length" in by_name:
            self._owed = int(by_name[b"content-length"])
        elif not self._silent:
            headers.append(_CHUNKED)
        head = write_head(status, headers)
        self._started = True
        return head

    def _frame(self, data: bytes, *, more: bool) -> bytes:
        if self._silent:
            return b""
        if self._owed is None:
            chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            return chunk if more else chunk + b"0\r\n\r\n"
        self._owed -= len(data)
        if self._owed < 0 or (self._owed and not more):
            raise RuntimeError("the response's body is not of its announced length")
        return data

    def _end(self, *, reusable: bool) -> None:
        self.ended = True
        self._arrived.unpark_all()
        self._taken.unpark_all()
        self._carrier.request_ended(reusable=reusable)

    async def run(self, app: Callable[..., Awaitable[None]], *arguments: object) -> None:
        """A response that the app leaves unfinished closes the connection."""
        try:
            await app(*arguments)
        except Exception:
            await self._carrier.config.log.exception("Error in ASGI Framework")
        if not self._started:
            await self._carrier.send(self._head(500, _FAILED))
        if not self.ended:
            self._end(reusable=False)
