"""One request or WebSocket under Quart, with its handler in charge of all reading and writing.

Quart-Trio's own classes buffer a body before anyone has checked a key, run a streamed reply after
its handler has returned, drop a WebSocket's last messages, and cancel hypercorn's cleanup at the
end of a response. Here a handler reads when it chooses and streams before it returns, so leaving
its scope is the only cleanup there is.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Final

import trio
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.protocol.ws_stream import WSStream
from quart import Response
from quart_trio.asgi import TrioASGIHTTPConnection, TrioASGIWebsocketConnection

from tokenferry.relay.hypercorn_patches.connection import current_connection
from tokenferry.relay.hypercorn_patches.plain_request import PlainRequest
from tokenferry.relay.hypercorn_patches.quick_dispatch import QuickQuart, QuickRequest

SCOPE_KEY: Final = "tokenferry.exchange"
#: Closing with a body unread resets the connection, and an SDK then shows that, not our error.
_LINGER_SECONDS: Final = 10.0
#: A last piece up to this size goes out with the end of the body, in a send that is not cancelled.
_SMALL: Final = 8192
#: A body is copied several times on its way to the socket, so a large one goes in pieces.
_PIECE: Final = 2**18
#: One read may hold thousands of a WebSocket's messages. After so many, other tasks get a turn.
_MESSAGES_PER_TURN: Final = 16
_RAISED: Final = "tokenferry.raised"
_UNBUFFERED: Final = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def _encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


class HttpExchange(TrioASGIHTTPConnection):
    app: QuickQuart
    scope: Any

    async def __call__(self, receive: Any, send: Any) -> None:
        self._receive, self._send = receive, send
        self.connection = current_connection.get()
        #: Sent with the response, whether the handler streams it or returns it.
        self.headers: dict[str, str] = {}
        self.started = False
        self._ended = False
        self._body_read = False
        self._multiplexed = (version := self.scope["http_version"]) >= "2"
        #: Middleware that wraps `send` must be given every byte, so nothing may go around it.
        stream = getattr(send, "__self__", None)
        self._direct = self.connection.plain and type(stream) in (HTTPStream, PlainRequest)
        untouched = type(stream) is PlainRequest and receive == stream.receive
        self._plain: PlainRequest | None = stream if untouched else None
        # Under TLS, HTTP/2, HTTP/1.0 and HEAD, the bytes on the socket are not a chunk's.
        self._chunked = self._direct and version == "1.1" and self.scope["method"] != "HEAD"
        self.scope[SCOPE_KEY] = self
        try:
            if self._plain:  # a hang-up cancels it through the connection's nursery
                await self._serve()
            else:
                async with trio.open_nursery() as self.nursery:
                    await self._serve()
                    self.nursery.cancel_scope.cancel()
        finally:
            del self.scope[SCOPE_KEY]

    async def _serve(self) -> None:
        rule = self.app.quick_rules.get(self.scope["path"])
        if rule and self._plain and self.scope["method"] == "POST":
            response = await self.app.handle_request(QuickRequest(self.scope, rule))
        else:
            response = await self.app.handle_request(self._create_request_from_scope(self._send))
        if not self.started:
            assert isinstance(response, Response)
            headers = {name.lower(): value for name, value in response.headers.items()}
            await self.respond(response.status_code, headers, await response.get_data(False))
        elif not self._ended:  # the handler broke off, so the stream must not end well
            # Under HTTP/1.0 a close is a good end, and only a reset is not.
            old = self.scope["http_version"] == "1.0"
            (self.connection.cut_off if old else self.connection.abort)()

    def body_nowait(self, most: int) -> bytes | None:
        """The body, if it is known to be all here and no larger than `most`."""
        if self._plain is None or self._plain.missing or self._plain.body_size > most:
            return None
        self._body_read = True
        return self._plain.take_body()

    async def body(self) -> AsyncIterator[bytes]:
        while not self._body_read:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.nursery.cancel_scope.cancel()
                await trio.sleep_forever()
            self._body_read = not message.get("more_body")
            if self._body_read and self._multiplexed:
                self.nursery.start_soon(self._watch_for_reset)
            if message.get("body"):
                yield message["body"]

    async def _watch_for_reset(self) -> None:
        """An HTTP/2 stream can end while its connection lives on."""
        await self._receive()
        self.nursery.cancel_scope.cancel()

    async def start(self, status: int, headers: Mapping[str, str], *, more_at_once: bool) -> None:
        """With `more_at_once`, the head waits for the next write, which saves a system call."""
        self.started = True
        self.connection.cork = more_at_once and self._chunked
        pairs = _encoded((self.headers | dict(headers)).items())
        await self._send_whole({"type": "http.response.start", "status": status, "headers": pairs})

    async def _send_whole(self, message: dict[str, Any]) -> None:
        """hypercorn's state breaks if the start or the end of a response is cut in two."""
        if self._plain:
            await self._send(message)
            return
        with trio.CancelScope(shield=True):
            await self._send_in_time(message)

    async def start_stream(self, kind: str, *, more_at_once: bool) -> None:
        await self.start(200, {"content-type": kind} | _UNBUFFERED, more_at_once=more_at_once)

    async def write(self, data: bytes) -> None:
        """Also sends whatever `write_through` left over."""
        await self.connection.flush()
        if data:
            await self._send_body(data)

    def write_through(self, data: bytes) -> bool | None:
        """Send a piece of a streamed body from any task, without waiting.

        Returns None if this reply cannot be written so, and False if the socket took only a part,
        in which case the handler must `write` next. Call it only while the handler is not writing.
        """
        if not (self._chunked and self.started):
            return None
        # An empty chunk would end the body.
        return self.connection.write_nowait(b"%x\r\n%b\r\n" % (len(data), data) if data else b"")

    async def end(self, data: bytes = b"") -> None:
        await self.connection.flush()
        if not self._body_read:
            await self.write(data)
            data = b""
            with trio.move_on_after(_LINGER_SECONDS) as linger:
                async for _ in self.body():
                    pass
            if linger.cancelled_caught:
                self.connection.abort()
        if len(data) > _SMALL or self._multiplexed:
            await self.write(data)
        elif data and self.scope["method"] != "HEAD":
            self.connection.cork = self._direct
            await self._send_body(data)
        self._ended = True
        await self._send_whole({"type": "http.response.body", "body": b"", "more_body": False})

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        length = {} if status in (204, 304) else {"content-length": str(len(body))}
        await self.start(status, {**headers, **length}, more_at_once=bool(body))
        sent = 0
        while len(body) - sent > _PIECE:
            await self.write(body[sent : sent + _PIECE])
            await trio.lowlevel.checkpoint()  # a socket that keeps up never makes this task wait
            sent += _PIECE
        await self.end(body[sent:])

    async def _send_body(self, data: bytes) -> None:
        await self._send_in_time({"type": "http.response.body", "body": data, "more_body": True})

    async def _send_in_time(self, message: dict[str, Any]) -> None:
        if not self._multiplexed:
            await self._send(message)
            return
        # Under HTTP/2 a client stalls by withholding window, which the socket never shows.
        with trio.move_on_after(self.connection.stall_seconds) as patience:
            await self._send(message)
        if patience.cancelled_caught:
            self.connection.cut_off()


class _Shortcut:
    """Stands before hypercorn's queue of a WebSocket's messages."""

    def __init__(
        self, take: Callable[[bytes | str], None], queue: trio.MemoryReceiveChannel[Any], enqueue: Any
    ) -> None:
        self._take, self._queue, self._enqueue = take, queue, enqueue
        self._taken = 0

    async def put(self, event: dict[str, Any]) -> None:
        # A task that waits on the queue has had every earlier message.
        if event.get("bytes") is None or not self._queue.statistics().tasks_waiting_receive:
            await self._enqueue(event)
            return
        try:
            self._take(event["bytes"])
        except Exception as error:
            await self._enqueue({"type": _RAISED, "error": error})
        self._taken += 1
        if self._taken % _MESSAGES_PER_TURN == 0:
            await trio.lowlevel.checkpoint()


class SocketExchange(TrioASGIWebsocketConnection):
    """Messages come straight from hypercorn's queue, which is bounded, and in order to the last."""

    scope: Any

    async def __call__(self, receive: Any, send: Any) -> None:
        self._receive, self._send = receive, send
        self.connection = current_connection.get()
        self.scope[SCOPE_KEY] = self
        try:
            response = await self.app.handle_websocket(self._create_websocket_from_scope(send))
            if not self._accepted:
                assert isinstance(response, Response)
                await self._refuse(response)
            else:
                await self.close()
        finally:
            del self.scope[SCOPE_KEY]
            self.connection.abort()  # hypercorn would wait for a peer that may never close

    async def accept(self) -> None:
        self._accepted = True
        with trio.CancelScope(shield=True):
            await self._send({"type": "websocket.accept"})

    async def receive(self) -> bytes | str | None:
        """None once the socket has closed."""
        while (event := await self._receive())["type"] == "websocket.connect":
            pass
        if event["type"] == _RAISED:
            raise event.pop("error")
        if event["type"] != "websocket.receive":
            self._closed = True
            return None
        binary = "bytes" in event and event["bytes"] is not None  # middleware may leave it out
        message: bytes | str = event["bytes" if binary else "text"]
        return message

    async def hand_over_messages(self, take: Callable[[bytes | str], None]) -> None:
        """Call `take` with each message, until the socket closes or `take` raises.

        While this task is waiting, the connection's reader calls it without waking this one.
        """
        stream, queue = (getattr(each, "__self__", None) for each in (self._send, self._receive))
        if type(stream) is WSStream and isinstance(queue, trio.MemoryReceiveChannel):
            enqueue = stream.app_put
            stream.app_put = _Shortcut(take, queue, enqueue).put
            try:
                return await self._take_each(take)
            finally:
                stream.app_put = enqueue
        await self._take_each(take)

    async def _take_each(self, take: Callable[[bytes | str], None]) -> None:
        while (message := await self.receive()) is not None:
            take(message)

    async def send(self, data: bytes | str) -> None:
        kind = "text" if isinstance(data, str) else "bytes"
        await self._send({"type": "websocket.send", kind: data})

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with trio.move_on_after(1):  # unread bytes at the close would reset our last message away
            await self._send({"type": "websocket.close", "code": 1000})
            while await self.receive() is not None:
                pass

    async def _refuse(self, response: Response) -> None:
        head = {"status": response.status_code, "headers": _encoded(response.headers.items())}
        body = await response.get_data()
        await self._send({"type": "websocket.http.response.start", **head})
        await self._send({"type": "websocket.http.response.body", "body": body})
