"""The routes that describe models."""

from types import ModuleType
from typing import NoReturn

from quart import Blueprint, Response
from quart.wrappers import BaseRequestWebsocket

from tokenferry.dialects import anthropic, gemini
from tokenferry.dialects.ollama import catalog as ollama
from tokenferry.dialects.openai import common as openai
from tokenferry.dialects.wire import parse_body
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.describe import describe
from tokenferry.relay.web.routes.context import (
    RequestContext,
    audience,
    current_context,
    json_response,
)
from tokenferry.relay.web.routes.gemini import VERBS
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import Listing

routes = Blueprint("catalog", __name__)


def _listings() -> list[Listing]:
    context = current_context()
    return context.relay.router.listings(context.caller)


def _listing(context: RequestContext, name: str) -> Listing:
    router = context.relay.router
    listing = router.find(router.named(name, context.caller), context.caller)
    if listing is None:
        raise router.unknown(name, context.caller)
    return listing


def speaks_gemini(source: BaseRequestWebsocket) -> bool:
    """Three APIs share `/v1/models`, so the way the key is sent tells them apart."""
    if source.path.startswith("/v1/models"):
        keyed = "x-goog-api-key" in source.headers or "key" in source.args
        return keyed or source.path.rpartition(":")[2] in VERBS
    return source.path.startswith("/v1beta")


def speaks_anthropic(source: BaseRequestWebsocket) -> bool:
    path = source.path.removeprefix("/v1")
    if path.startswith(("/chat", "/completions", "/embeddings", "/responses")):
        return False
    return path.startswith("/messages") or "anthropic-version" in source.headers


def _api(source: BaseRequestWebsocket) -> ModuleType:
    return gemini if speaks_gemini(source) else anthropic if speaks_anthropic(source) else openai


@routes.get("/models")
@routes.get("/v1/models")
@routes.get("/v1beta/models")
@audience("client")
async def models() -> Response:
    return json_response(_api(current_context().incoming).model_list(_listings()))


@routes.get("/models/<path:name>")
@routes.get("/v1/models/<path:name>")
@routes.get("/v1beta/models/<path:name>")
@audience("client")
async def model(name: str) -> Response:
    context = current_context()
    return json_response(_api(context.incoming).model_entry(_listing(context, name)))


@routes.get("/api/tags")
@audience("client")
async def tags() -> Response:
    return json_response(ollama.tags(_listings()))


@routes.get("/api/ps")
@audience("client")
async def running() -> Response:
    return json_response(ollama.running(_listings()))


@routes.post("/api/show")
@audience("client")
async def show() -> Response:
    context = current_context()
    relay, body = context.relay, parse_body(await context.small_body())
    name = relay.router.named(ollama.read_show(body), context.caller)
    listing, own = _listing(context, name), None
    with Hold(relay.budget) as hold:
        if seat := relay.router.able_seat(name, context.caller, "describe"):
            own = await describe(relay.fleet, seat, hold, verbose=body.get("verbose") is True)
        return json_response(ollama.show(listing, own))


@routes.get("/api/version")
@audience("public")
async def version() -> Response:
    return json_response({"version": ollama.VERSION})


@routes.route("/api/<any(pull, push, create, copy, delete):action>", methods=["POST", "DELETE"])
@routes.route("/api/<any(blobs):action>/<path:digest>", methods=["POST", "HEAD"])
@audience("client")
async def manage(action: str, digest: str = "") -> NoReturn:
    context = current_context()
    # `ollama run` pulls a model that it does not find, so this is the message that its user sees.
    raise Failure(
        Kind.FORBIDDEN,
        f"`{action}` is not possible through a relay: models are managed on each worker's own "
        f"machine; {context.relay.router.available(context.caller)}",
    )
