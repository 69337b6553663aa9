"""The ways in which a request can be put differently, for an engine that refuses the usual one.

A form maps each change that is in force to its number, or to 1 if it has none. A kind of engine
starts with the changes that it is known to need, and its refusals add more (see `remedies`).
"""

from collections.abc import Mapping
from typing import Final

from tokenferry.dialects.wire import dumps, objects, section
from tokenferry.turn.request import File, Image, Json, Request

Form = Mapping[str, int]

#: Write the client's messages afresh, in the shape that every chat template accepts.
MEND: Final = "mend the messages"
NO_PAST_THINKING: Final = "leave out past thinking"
NO_PREFILL: Final = "leave out a closing assistant message"
#: Say "one of these tools" and offer only the named one.
NARROW_CHOICE: Final = "offer only the chosen tool"
#: Offer only the tools that may be called, and do not insist on a call.
FREE_CHOICE: Final = "do not force a call"
JSON_AS_SCHEMA: Final = "ask for JSON through a schema"
#: `transformers serve` takes its own sampling settings only as a JSON text under this name.
GENERATION_CONFIG: Final = "generation_config"
#: The number of stop sequences that the engine takes. The worker applies the rest.
MOST_STOPS: Final = "most stops"
#: The engine leaves a stop sequence in its text, so the worker looks for all of them too.
FIND_STOPS: Final = "find the stops"
#: The engine parses calls and formats one way in a stream and another way in a whole reply.
PARSES_WHOLE: Final = "no stream for an unstreamed request with tools or a format"
#: In a stream, the engine reports a bad request as if it had failed itself.
REFUSES_WHOLE: Final = "after an error, ask without a stream"
MAX_OUTPUT: Final = "most tokens in an answer"
#: The context, for an engine that wants the prompt and the token limit together to fit in it.
SHARED_CONTEXT: Final = "context for prompt and answer"
#: The token limit that fits this one request.
LIMIT: Final = "token limit"

OTHER_NAMES: Final = {
    "max_tokens": "max_completion_tokens",
    "repeat_penalty": "repetition_penalty",
    "seed": "random_seed",
}
IN_GENERATION_CONFIG: Final = ("top_k", "min_p", "typical_p", "repetition_penalty")
#: Engines are upgraded and hosted APIs change, so a lesson is put to the test again after this.
SECONDS_KEPT: Final = 3600.0
#: For one model. Some lessons hold a client's value, so clients could otherwise add without end.
_MOST_LESSONS: Final = 128


class Lessons:
    """What an engine's refusals have taught about each of its models."""

    def __init__(self) -> None:
        #: By model and change: its number, and when it expires. The oldest is first.
        self._learnt: dict[str, dict[str, tuple[int, float]]] = {}

    def recall(self, model: str, now: float) -> dict[str, int]:
        learnt = self._learnt.get(model, {})
        return {change: number for change, (number, until) in learnt.items() if now < until}

    def remember(self, model: str, changes: Form, now: float) -> None:
        kept = [each for each in self._learnt.get(model, {}).items() if each[0] not in changes]
        kept += ((change, (number, now + SECONDS_KEPT)) for change, number in changes.items())
        self._learnt[model] = dict(kept[-_MOST_LESSONS:])


def respell(field: str) -> str:
    return f"respell {field}"


def drop(field: str, value: object = None) -> str:
    """With a value, it holds for no other, so one client's odd setting costs others nothing."""
    return f"drop {field}" if value is None else f"drop {field} = {value!r:.200}"


def no_thinking(request: Request) -> str:
    return drop("thinking", request.thinking)


def no_attachment(part: Image | File) -> str:
    return drop("images" if isinstance(part, Image) else f"files of {part.media_type or part.name}")


def no_route(route: str, *, with_tools: bool = False) -> str:
    return f"avoid {route}{' for tools' * with_tools}"


def whole_reply(request: Request) -> str:
    """Engines refuse a stream for some requests only, such as those with tools and logprobs."""
    return f"no stream, tools {bool(request.tools)}, logprobs {request.logprobs is not None}"


def reshape(body: Json, request: Request, form: Form) -> None:
    """Make the form's changes to a body for one of OpenAI's or Anthropic's routes."""
    if not form:
        return
    for field, other in OTHER_NAMES.items():
        if field in body and respell(field) in form:
            body.setdefault(other, body.pop(field))
    if GENERATION_CONFIG in form and GENERATION_CONFIG not in body:
        moved = {name: body.pop(name) for name in IN_GENERATION_CONFIG if name in body}
        body |= {GENERATION_CONFIG: dumps(moved).decode()} if moved else {}
    for field in [f for f in body if drop(f) in form or _drops_value(form, f, body[f])]:
        del body[field]
        if field != "stream_options":  # without it, the usage is only an estimate
            usual = (name for name, other in OTHER_NAMES.items() if other == field)
            request.dropped.append(next(usual, field))
    if NO_PAST_THINKING in form:
        for message in objects(body.get("messages")):
            if any([message.pop(name, None) for name in ("reasoning_content", "reasoning")]):  # noqa: C419
                request.dropped.append("messages.reasoning_content")
    if NARROW_CHOICE in form and (
        name := section(section(body, "tool_choice"), "function").get("name")
    ):
        tools = [
            t for t in objects(body.get("tools")) if section(t, "function").get("name") == name
        ]
        body |= {"tools": tools, "tool_choice": "required"} if tools else {}
    if JSON_AS_SCHEMA in form and section(body, "response_format").get("type") == "json_object":
        named = {"name": "response", "schema": {"type": "object"}}
        body["response_format"] = {"type": "json_schema", "json_schema": named}


def _drops_value(form: Form, field: str, value: object) -> bool:
    return isinstance(value, int | float) and drop(field, value) in form
