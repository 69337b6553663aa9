"""Gemini's routes, which name the model and the operation in the URL."""

from typing import Final

from quart import Blueprint, Response

from tokenferry.dialects import gemini
from tokenferry.relay.web.routes.context import audience, current_context
from tokenferry.relay.web.routes.inference import answer
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Request

routes = Blueprint("gemini", __name__)

_VERBS: Final = {
    "generateContent": gemini.GENERATE,
    "streamGenerateContent": gemini.GENERATE,
    "countTokens": gemini.COUNT,
    "embedContent": gemini.EMBED,
    "batchEmbedContents": gemini.BATCH_EMBED,
}
VERBS: Final = {verb.lower(): dialect for verb, dialect in _VERBS.items()}


@routes.post("/v1/models/<path:target>")
@routes.post("/v1beta/models/<path:target>")
@audience("client")
async def run(target: str) -> Response:
    model, _, verb = target.rpartition(":")  # a model's name may hold colons too
    if verb not in VERBS:
        raise Failure(Kind.NOT_FOUND, f"the URL must end in :VERB, one of {', '.join(_VERBS)}")
    sse = current_context().incoming.args.get("alt", "").lower() == "sse"

    def amend(request: Request) -> None:
        request.model, request.stream = model, verb.startswith("stream")
        request.reply_options["sse"] = sse

    return await answer(VERBS[verb], amend)
