"""A client's request as calls to Ollama's native routes, on a host whose owner has no say."""

from typing import Final, NamedTuple

from tokenferry.dialects import ollama
from tokenferry.dialects.dialect import Dialect, EngineSide
from tokenferry.dialects.openai.common import SAMPLING
from tokenferry.link.frames import Start
from tokenferry.relay.workers.uberlama.channel import Unable
from tokenferry.turn.failure import Kind, uncarried
from tokenferry.turn.models import THINKING, Model
from tokenferry.turn.request import Json, Request

#: Those that shape the answer. Any other may claim the host's memory or reload its model.
_OPTIONS: Final = frozenset({*SAMPLING, "num_predict", "num_keep", "stop"})
#: A template is a program, and the others ask for an image of any size.
_REFUSED: Final = ("template", "width", "height", "steps")


class Call(NamedTuple):
    route: EngineSide
    body: Json


def _route(own: Dialect, request: Request, continuing: bool) -> Dialect:
    match request.operation:
        case "embed":
            return own if own is ollama.EMBEDDINGS else ollama.EMBED
        case "generate" if request.prompt is not None:
            return ollama.GENERATE
        case "generate" if not continuing:
            return own if own is ollama.GENERATE else ollama.CHAT
    raise Unable(Kind.UNSUPPORTED, "an uberlama worker cannot serve this kind of request")


def _fit(request: Request, start: Start, model: Model) -> None:
    if request.fetches:
        raise uncarried(request.fetches[0], "nothing is fetched; send the data inline, as base64")
    request.model, request.max_tokens = model.name, start.max_tokens or request.max_tokens
    if request.thinking and THINKING not in model.abilities:
        if request.thinking.enabled:
            request.dropped.append("thinking")
        request.thinking = None
    if request.prefill:  # it depends on the model's template, which cannot be tried from here
        if request.must_continue:
            raise Unable(
                Kind.UNSUPPORTED, "an uberlama worker cannot continue an assistant message"
            )
        request.dropped.append("prefill")
    if start.continuation:
        request.continue_from(start.continuation)


def _spare_the_host(body: Json, request: Request) -> None:
    if field := next(filter(body.get, _REFUSED), None):
        raise uncarried(field, "an uberlama worker's host is not open to it")
    options = body.get("options") or {}
    body["options"] = {name: value for name, value in options.items() if name in _OPTIONS}
    request.dropped += (f"options.{name}" for name in options if name not in _OPTIONS)
    if body.pop("keep_alive", None) is not None:
        request.dropped.append("keep_alive")


def prepare(own: Dialect, fields: Json, request: Request, start: Start, model: Model) -> Call:
    """Notes in `request.dropped` what the engine will not see."""
    dialect = _route(own, request, bool(start.continuation))
    assert dialect.engine is not None
    _fit(request, start, model)
    if dialect is own:
        body = dialect.engine.adopt(fields, request, start.continuation)
    elif request.native_only:
        raise uncarried(request.native_only[0], "Ollama's API has nothing like it")
    else:
        request.dropped += request.hints
        body = dialect.engine.write(request)
    _spare_the_host(body, request)
    return Call(dialect.engine, body)
