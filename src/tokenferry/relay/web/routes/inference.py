"""The routes that run a model."""

from collections.abc import Awaitable, Callable
from typing import Final

from quart import Blueprint, Response

from tokenferry.dialects import anthropic, ollama, openai, responses
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.writer import StreamWriter
from tokenferry.link.frames import engine_headers
from tokenferry.pipeline.request import ClientRequest
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.handler import RequestHandler
from tokenferry.relay.requests.replies import ClientReply, StreamedReply, WholeReply
from tokenferry.relay.web.routes.context import RequestContext, audience, current_context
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


def _says(context: RequestContext, header: str) -> bool | None:
    word = context.incoming.headers.get(header, "").strip().lower()
    if word and word not in _WORDS:
        raise invalid(header, "must be yes or no")
    return _WORDS.get(word)


async def serve_request(
    context: RequestContext,
    dialect: Dialect,
    read_body: Callable[[Hold], Awaitable[bytes]],
    amend: Callable[[Request], None],
    open_outlet: Callable[[ClientRequest], ClientReply],
) -> None:
    """One request's whole way, from its limits to its record. Raises what it could not send."""
    relay, caller = context.relay, context.caller

    def complete(request: Request) -> None:
        amend(request)
        request.model = relay.router.named(request.model, caller)

    flight, outcome = None, "hung_up"
    try:
        relay.check_capacity()
        with Hold(relay.budget) as hold, relay.meter.allowance(caller) as allowance:
            await allowance.enter()
            ask = await ClientRequest.read(dialect, await read_body(hold), complete)
            ask.headers = engine_headers(context.incoming.headers.get)
            ask.may_continue = _says(context, "x-tokenferry-continue") is not False
            ask.untrusted_tools = bool(_says(context, "x-tokenferry-untrusted-tools"))
            await allowance.fit(ask, relay.settings.max_output_tokens)
            flight = RequestHandler(relay, ask, allowance, open_outlet(ask), hold)
            await flight.run()
    except Failure as failure:
        outcome = failure.kind.value
        raise
    finally:
        if flight is None:
            relay.books.refused(caller, dialect.name, outcome)


async def answer(dialect: Dialect, amend: Callable[[Request], None] = _as_it_is) -> Response:
    context = current_context()

    def open_outlet(ask: ClientRequest) -> ClientReply:
        if ask.stream and isinstance(ask.writer, StreamWriter):
            return StreamedReply(context.exchange, ask.writer)
        return WholeReply(context.exchange, ask.writer)

    await serve_request(context, dialect, context.body, amend, open_outlet)
    return Response()  # the exchange has sent the real one


@audience("client")
async def by_path() -> Response:
    return await answer(PATHS[current_context().incoming.path])


for _path in PATHS:
    routes.add_url_rule(_path, view_func=by_path, methods=["POST"])
