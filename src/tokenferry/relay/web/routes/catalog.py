"""The routes that describe models."""

from types import ModuleType
from typing import NoReturn

from quart import Blueprint, Response
from quart.wrappers import BaseRequestWebsocket

from tokenferry.dialects import anthropic, gemini
from tokenferry.dialects.ollama import catalog as ollama
from tokenferry.dialects.openai import common as openai
from tokenferry.dialects.wire import parse_body
from tokenferry.relay.budget import Hold
from tokenferry.relay.flight.describe import describe
from tokenferry.relay.routes.context import Call, audience, current_call, json_response
from tokenferry.relay.routes.gemini import VERBS
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import Listing

routes = Blueprint("catalog", __name__)


def _listings() -> list[Listing]:
    call = current_call()
    return call.relay.router.listings(call.caller)


def _listing(call: Call, name: str) -> Listing:
    router = call.relay.router
    listing = router.find(router.named(name, call.caller), call.caller)
    if listing is None:
        raise router.unknown(name, call.caller)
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
    return json_response(_api(current_call().incoming).model_list(_listings()))


@routes.get("/models/<path:name>")
@routes.get("/v1/models/<path:name>")
@routes.get("/v1beta/models/<path:name>")
@audience("client")
async def model(name: str) -> Response:
    call = current_call()
    return json_response(_api(call.incoming).model_entry(_listing(call, name)))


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
    call = current_call()
    relay, body = call.relay, parse_body(await call.small_body())
    name = relay.router.named(ollama.read_show(body), call.caller)
    listing, own = _listing(call, name), None
    with Hold(relay.budget) as hold:
        if seat := relay.router.able_seat(name, call.caller, "describe"):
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
    call = current_call()
    # `ollama run` pulls a model that it does not find, so this is the message that its user sees.
    raise Failure(
        Kind.FORBIDDEN,
        f"`{action}` is not possible through a relay: models are managed on each worker's own "
        f"machine; {call.relay.router.available(call.caller)}",
    )
