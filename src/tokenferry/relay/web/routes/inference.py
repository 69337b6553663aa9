"""The routes that run a model."""

import time
from collections.abc import Awaitable, Callable
from typing import Final

from quart import Blueprint, Response

from tokenferry.dialects import anthropic, gemini, ollama, openai, responses
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.writer import RawWriter, StreamWriter
from tokenferry.pipeline.operation import COUNT, EMBED, GENERATE, RERANK, Operation
from tokenferry.pipeline.request import ClientRequest
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.replies import ClientReply, RawReply, StreamedReply, WholeReply
from tokenferry.relay.settings import MIB
from tokenferry.relay.web.routes.admission import name_in_path
from tokenferry.relay.web.routes.context import Context, already_sent, audience
from tokenferry.runtime.bodies import in_thread, is_light, run_aside, turn_for
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.measure import Measure, measure
from tokenferry.turn.request import Request

routes = Blueprint("inference", __name__)

Route = tuple[Operation, Dialect]
#: Adds what the route says and the body does not, such as a model in the URL.
Amend = Callable[[Request], None]
#: Each also answers without its `/v1`.
_VERSIONED: Final = {
    "/chat/completions": (GENERATE, openai.CHAT),
    "/chat": (GENERATE, openai.CHAT),
    "/completions": (GENERATE, openai.COMPLETIONS),
    "/embeddings": (EMBED, openai.EMBEDDINGS),
    "/rerank": (RERANK, openai.RERANK),
    "/responses": (GENERATE, responses.RESPONSES),
    "/messages": (GENERATE, anthropic.MESSAGES),
    "/messages/count_tokens": (COUNT, anthropic.COUNT),
}
PATHS: Final = {
    **_VERSIONED,
    **{f"/v1{path}": route for path, route in _VERSIONED.items()},
    "/api/chat": (GENERATE, ollama.CHAT),
    "/api/generate": (GENERATE, ollama.GENERATE),
    "/api/embed": (EMBED, ollama.EMBED),
    "/api/embeddings": (EMBED, ollama.EMBEDDINGS),
}
#: Gemini names the model and the operation in the URL.
_VERBS: Final = {
    "generateContent": (GENERATE, gemini.GENERATE),
    "streamGenerateContent": (GENERATE, gemini.GENERATE),
    "countTokens": (COUNT, gemini.COUNT),
    "embedContent": (EMBED, gemini.EMBED),
    "batchEmbedContents": (EMBED, gemini.BATCH_EMBED),
}
VERBS: Final = {verb.lower(): route for verb, route in _VERBS.items()}


async def serve_request(
    context: Context,
    route: Route,
    read_body: Callable[[Hold], Awaitable[bytes]],
    amend: Amend,
    open_reply: Callable[[ClientRequest], ClientReply],
) -> None:
    operation, dialect = route
    relay, caller, header = context.relay, context.caller, context.incoming.headers.get

    def parse(body: bytes) -> tuple[Request, Measure]:
        parsed = operation.read(dialect, body, header("content-type", ""))
        return parsed, measure(parsed)

    def keep(body: bytes, parsed: Request, size: Measure) -> ClientRequest:
        amend(parsed)
        parsed.model = relay.router.named(parsed.model, caller)
        return ClientRequest(operation, dialect, body, parsed, size, header, time.time())

    async def read(hold: Hold) -> ClientRequest:
        body = await read_body(hold)
        if is_light(body):
            return keep(body, *parse(body))
        weight = await run_aside(len(body), operation.weigh, body)
        if weight > relay.budget.limit:
            needs = f"reading the request would take {weight / MIB:.0f} MiB of memory"
            raise Failure(Kind.TOO_LARGE, f"{needs}, which is more than the relay allows")
        async with turn_for(weight):
            held = hold.size
            hold.grow(max(weight - held, 0))
            request = keep(body, *await in_thread(parse, body))
            hold.shrink_to(held)  # only the body's own bytes are kept
            return request

    await relay.requests.serve(caller, dialect.name, relay.check_capacity, read, open_reply)


async def answer(context: Context, route: Route, amend: Amend = lambda _: None) -> Response:
    def open_reply(request: ClientRequest) -> ClientReply:
        if request.stream and isinstance(request.writer, StreamWriter):
            return StreamedReply(context.exchange, request.writer)
        if isinstance(request.writer, RawWriter):
            return RawReply(context.exchange, request.writer)
        return WholeReply(request, context.exchange)

    await serve_request(context, route, context.body, amend, open_reply)
    return already_sent()


@routes.post("/v1/models/<path:target>")
@routes.post("/v1beta/models/<path:target>")
@audience("client")
async def by_verb(context: Context, target: str) -> Response:
    model, _, verb = target.rpartition(":")  # a model's name may hold colons too
    if verb not in VERBS:
        raise Failure(Kind.NOT_FOUND, f"the URL must end in :VERB, one of {', '.join(_VERBS)}")
    model = name_in_path(model, context.relay.router.keys())
    sse = context.incoming.args.get("alt", "").lower() == "sse"

    def amend(request: Request) -> None:
        request.model, request.stream = model, verb.startswith("stream")
        request.reply_options["sse"] = sse

    return await answer(context, VERBS[verb], amend)


@audience("client")
async def by_path(context: Context) -> Response:
    return await answer(context, PATHS[context.incoming.path])


for _path in PATHS:
    routes.add_url_rule(_path, view_func=by_path, methods=["POST"])
