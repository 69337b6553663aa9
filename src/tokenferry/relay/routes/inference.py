"""The routes that run a model."""

from collections.abc import Callable
from typing import Final

from quart import Blueprint, Response

from tokenferry.dialects import anthropic, ollama, openai, responses
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.writer import StreamWriter
from tokenferry.link.frames import engine_headers
from tokenferry.relay.budget import Hold
from tokenferry.relay.flight.ask import Ask
from tokenferry.relay.flight.flight import Flight
from tokenferry.relay.flight.outlets import Outlet, StreamedReply, WholeReply
from tokenferry.relay.routes.context import Call, audience, current_call
from tokenferry.turn.request import Request

routes = Blueprint("inference", __name__)

#: Each also answers without its `/v1`.
_VERSIONED: Final = {
    "/chat/completions": openai.CHAT,
    "/chat": openai.CHAT,
    "/completions": openai.COMPLETIONS,
    "/embeddings": openai.EMBEDDINGS,
    "/rerank": openai.RERANK,
    "/responses": responses.RESPONSES,
    "/messages": anthropic.MESSAGES,
    "/messages/count_tokens": anthropic.COUNT,
}
PATHS: Final = {
    **_VERSIONED,
    **{f"/v1{path}": dialect for path, dialect in _VERSIONED.items()},
    "/api/chat": ollama.CHAT,
    "/api/generate": ollama.GENERATE,
    "/api/embed": ollama.EMBED,
    "/api/embeddings": ollama.EMBEDDINGS,
}


def _as_it_is(request: Request) -> None:
    pass


async def read_ask(
    call: Call, dialect: Dialect, body: bytes, amend: Callable[[Request], None] = _as_it_is
) -> Ask:
    def complete(request: Request) -> None:
        amend(request)
        request.model = call.relay.router.named(request.model, call.caller)

    ask = await Ask.read(dialect, body, complete)
    headers = call.incoming.headers
    ask.headers = engine_headers(headers.get)
    refusal = headers.get("x-tokenferry-continue", "").strip().lower()
    ask.may_continue = refusal not in ("no", "false", "off", "0", "never")
    return ask


async def answer(dialect: Dialect, amend: Callable[[Request], None] = _as_it_is) -> Response:
    call = current_call()
    call.relay.check_capacity()
    with Hold(call.relay.budget) as hold:
        ask = await read_ask(call, dialect, await call.body(hold), amend)
        outlet: Outlet
        if ask.stream and isinstance(ask.writer, StreamWriter):
            outlet = StreamedReply(call.exchange, ask.writer)
        else:
            outlet = WholeReply(call.exchange, ask.writer)
        await Flight(call.relay, ask, call.caller, outlet, hold).run()
    return Response()  # the exchange has sent the real one


@audience("client")
async def by_path() -> Response:
    return await answer(PATHS[current_call().incoming.path])


for _path in PATHS:
    routes.add_url_rule(_path, view_func=by_path, methods=["POST"])
