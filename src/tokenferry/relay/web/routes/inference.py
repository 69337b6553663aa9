"""The routes that run a model."""

from collections.abc import Awaitable, Callable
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
from tokenferry.turn.failure import Failure, invalid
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
_WORDS: Final = dict.fromkeys(("yes", "true", "on", "1"), True) | dict.fromkeys(
    ("no", "false", "off", "0"), False
)


def _as_it_is(request: Request) -> None:
    pass


def _says(call: Call, header: str) -> bool | None:
    word = call.incoming.headers.get(header, "").strip().lower()
    if word and word not in _WORDS:
        raise invalid(header, "must be yes or no")
    return _WORDS.get(word)


async def serve_request(
    call: Call,
    dialect: Dialect,
    read_body: Callable[[Hold], Awaitable[bytes]],
    amend: Callable[[Request], None],
    open_outlet: Callable[[Ask], Outlet],
) -> None:
    """One request's whole way, from its limits to its record. Raises what it could not send."""
    relay, caller = call.relay, call.caller

    def complete(request: Request) -> None:
        amend(request)
        request.model = relay.router.named(request.model, caller)

    flight, outcome = None, "hung_up"
    try:
        relay.check_capacity()
        with Hold(relay.budget) as hold, relay.meter.allowance(caller) as allowance:
            await allowance.enter()
            ask = await Ask.read(dialect, await read_body(hold), complete)
            ask.headers = engine_headers(call.incoming.headers.get)
            ask.may_continue = _says(call, "x-tokenferry-continue") is not False
            ask.untrusted_tools = bool(_says(call, "x-tokenferry-untrusted-tools"))
            await allowance.fit(ask, relay.settings.max_output_tokens)
            flight = Flight(relay, ask, allowance, open_outlet(ask), hold)
            await flight.run()
    except Failure as failure:
        outcome = failure.kind.value
        raise
    finally:
        if flight is None:
            relay.books.refused(caller, dialect.name, outcome)


async def answer(dialect: Dialect, amend: Callable[[Request], None] = _as_it_is) -> Response:
    call = current_call()

    def open_outlet(ask: Ask) -> Outlet:
        if ask.stream and isinstance(ask.writer, StreamWriter):
            return StreamedReply(call.exchange, ask.writer)
        return WholeReply(call.exchange, ask.writer)

    await serve_request(call, dialect, call.body, amend, open_outlet)
    return Response()  # the exchange has sent the real one


@audience("client")
async def by_path() -> Response:
    return await answer(PATHS[current_call().incoming.path])


for _path in PATHS:
    routes.add_url_rule(_path, view_func=by_path, methods=["POST"])
