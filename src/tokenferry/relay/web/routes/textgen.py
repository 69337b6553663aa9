"""text-generation-webui's classic routes, whose requests name no model."""

from collections.abc import Callable
from typing import Final

import trio
from quart import Blueprint, Response

from tokenferry.dialects import textgen
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.wire import dumps, parse_body
from tokenferry.dialects.writer import StreamWriter
from tokenferry.relay.budget import Hold
from tokenferry.relay.flight.ask import Ask
from tokenferry.relay.flight.outlets import SocketReply
from tokenferry.relay.orders import StopStreams
from tokenferry.relay.routes.context import Call, audience, current_call, json_response
from tokenferry.relay.routes.inference import answer, serve_request
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Request

routes = Blueprint("textgen", __name__, url_prefix="/api/v1")

_WHOLE: Final = {"generate": textgen.GENERATE, "chat": textgen.CHAT, "token-count": textgen.COUNT}
_STREAMED: Final = {"stream": textgen.GENERATE, "chat-stream": textgen.CHAT}
#: Requests that may wait on one socket behind the one that is being answered.
_AHEAD: Final = 16
_IDLE_SECONDS: Final = 600.0


def _model(call: Call) -> str:
    name = call.incoming.args.get("model", "")
    return call.relay.router.named(name, call.caller, optional=True)


def _amend(call: Call, *, stream: bool) -> Callable[[Request], None]:
    def amend(request: Request) -> None:
        request.model, request.stream = _model(call), stream

    return amend


@routes.post('/<any(generate, chat, "token-count"):name>')
@audience("client")
async def whole(name: str) -> Response:
    return await answer(_WHOLE[name], _amend(current_call(), stream=False))


@routes.route("/model", methods=["GET", "POST"])
@audience("client")
async def model() -> Response:
    call = current_call()
    body = parse_body(await call.small_body()) if call.incoming.method == "POST" else None
    listing = body is not None and body.get("action") == "list"
    listings = call.relay.router.listings(call.caller)
    return json_response(textgen.model_reply(body, "" if listing else _model(call), listings))


@routes.post("/stop-stream")
@audience("client")
async def stop_stream() -> Response:
    call = current_call()
    await call.relay.order(StopStreams(call.caller.id))
    return json_response({"results": "success"})


@routes.websocket('/<any(stream, "chat-stream"):name>')
@audience("client")
async def stream(name: str) -> None:
    call = current_call()
    call.relay.check_capacity()
    await call.socket.accept()
    send, receive = trio.open_memory_channel[bytes](_AHEAD)

    async def listen(waiting: Hold) -> None:
        """Keeps reading during an answer, because that is how a hang-up is seen."""
        try:
            while (message := await call.socket.receive()) is not None:
                body = message.encode() if isinstance(message, str) else message
                waiting.grow(len(body))
                send.send_nowait(body)
        except (trio.WouldBlock, Failure):
            await _refuse(call, "too many requests are waiting on this socket")
        nursery.cancel_scope.cancel()

    with Hold(call.relay.budget) as waiting:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, waiting)
            with trio.move_on_after(_IDLE_SECONDS) as idle:
                async for body in receive:
                    idle.deadline = float("inf")
                    waiting.shrink_to(waiting.size - len(body))
                    await _answer(call, _STREAMED[name], body)
                    idle.relative_deadline = _IDLE_SECONDS
            nursery.cancel_scope.cancel()


async def _answer(call: Call, dialect: Dialect, body: bytes) -> None:
    async def read_body(hold: Hold) -> bytes:
        if len(body) > call.relay.settings.max_body:
            raise Failure(Kind.TOO_LARGE, "the request is larger than the relay's limit")
        hold.grow(len(body))
        return body

    def open_outlet(ask: Ask) -> SocketReply:
        assert isinstance(ask.writer, StreamWriter)
        return SocketReply(call.socket, ask.writer)

    try:
        call.caller = call.relay.gate.renew(call.caller)  # the socket may have outlived its key
        await serve_request(call, dialect, read_body, _amend(call, stream=True), open_outlet)
    except Failure as failure:
        await _refuse(call, failure.message)


async def _refuse(call: Call, reason: str) -> None:
    """Clients wait for `stream_end` and know no other way to end."""
    await call.socket.send(
        dumps({"event": "stream_end", "message_num": 0, "error": reason}).decode()
    )
