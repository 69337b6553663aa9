"""Requests and replies on one uberlama socket.

Its far end takes one request at a time, and sends back each line of a 200 reply. It marks no end,
and says nothing at all about any other status. So a reply ends at the line that Ollama ends it
with, or else at a fence: a second request, whose answer cannot come until the first is over.
"""

import itertools
from typing import Any, Final, NoReturn

import trio
from msgspec import Raw, Struct

from tokenferry.dialects.wire import dumps
from tokenferry.link.frames import ProtocolError
from tokenferry.relay.hypercorn_patches.exchange import SocketExchange
from tokenferry.relay.workers.uberlama.inventory import decoded
from tokenferry.turn.failure import Failure, Kind

SHOW: Final = "/api/show"
#: The far end calls any path that it is told to, /api/pull and /api/delete included.
_STREAMS: Final = {
    "/api/chat": True,
    "/api/generate": True,
    "/api/embed": False,
    "/api/embeddings": False,
    SHOW: False,
}
#: aiohttp closes the socket on a message of this size.
MAX_REQUEST: Final = 4 * 2**20
#: aiohttp gives up on a request after 300 s, so a reply that is not over by now never will be.
_LONGEST_SECONDS: Final = 330.0
#: A fence costs the engine some work, so none is sent while lines keep coming.
_FENCE_AFTER_SECONDS: Final = 0.5
#: A fence's late answer is the only line that belongs to no open request.
_MOST_STRAYS: Final = 16


class Closed(Exception):
    """The socket is of no more use. The message says why."""


class Unable(Failure):
    """The request is sound, and another kind of worker could serve it."""


def too_large() -> Unable:
    return Unable(Kind.TOO_LARGE, "an uberlama worker takes requests of less than 4 MiB")


class _Frame(Struct):
    request_id: str
    #: A line as a string. Before April 2025, that line's object.
    data: Raw


class _Ending(Struct):
    done: bool = False
    error: Any = None


class Channel:
    """For one task's use."""

    def __init__(self, socket: SocketExchange, fence_model: str) -> None:
        self._socket = socket
        self._fence_model = fence_model
        self._ids = map(str, itertools.count())
        self._request: str | None = None
        self._fence: str | None = None
        self._streams = False
        self._deadline = 0.0
        self._strays = 0

    @property
    def busy(self) -> bool:
        return self._request is not None

    async def send(self, path: str, body: object) -> None:
        """Begin a request. Its reply must be read to the end before the next."""
        assert not self.busy
        self._streams, self._fence, self._strays = _STREAMS[path], None, 0
        self._deadline = trio.current_time() + _LONGEST_SECONDS
        self._request = await self._post(path, body)

    async def next(self) -> bytes | None:
        """The reply's next line, or None once it is over, however it ended."""
        while self.busy:
            if (now := trio.current_time()) >= self._deadline:
                raise Closed("a reply never ended")
            frame = None
            with trio.move_on_at(self._deadline if self._fence else now + _FENCE_AFTER_SECONDS):
                frame = await self._receive()
            if frame is None:
                self._fence = self._fence or await self._post(SHOW, {"model": self._fence_model})
            elif frame.request_id == self._fence:
                self._request = None
            elif frame.request_id != self._request:
                self._stray()
            elif line := _line_of(frame):
                if not self._streams or _is_last(line):
                    self._request = None
                return line
        return None

    async def describe(self, model: str) -> bytes | None:
        await self.send(SHOW, {"model": model})
        return await self.next()

    async def drain(self) -> None:
        while await self.next():
            pass

    async def listen(self) -> NoReturn:
        """Notice a close between requests. Cancelling this loses nothing."""
        while True:
            await self._receive()
            self._stray()

    async def _post(self, path: str, body: object) -> str:
        id = next(self._ids)
        message = dumps({"request_id": id, "path": path, "data": body})
        if len(message) >= MAX_REQUEST:
            raise too_large()
        await self._socket.send(message.decode())
        return id

    async def _receive(self) -> _Frame:
        if (message := await self._socket.receive()) is None:
            raise Closed("the connection closed")
        return decoded(message, _Frame, "frame")

    def _stray(self) -> None:
        self._strays += 1
        if self._strays > _MOST_STRAYS:
            raise ProtocolError("lines that nobody asked for")


def _is_last(line: bytes) -> bool:
    try:
        ending = decoded(line, _Ending, "line")
    except ProtocolError:  # the engine's fault, which a dialect's reader reports
        return False
    return ending.done or bool(ending.error)


def _line_of(frame: _Frame) -> bytes:
    data = bytes(frame.data)
    return (decoded(data, str, "frame").encode() if data.startswith(b'"') else data).strip()
