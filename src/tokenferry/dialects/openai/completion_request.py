"""A text completion request, read and written."""

from typing import Any

from tokenferry.dialects.openai.common import (
    MEANINGFUL,
    Generation,
    adopt_generation,
    read_generation,
    write_generation,
)
from tokenferry.dialects.wire import keep_native, present, shaped, sort_unread
from tokenferry.turn.events import MAX_CHOICES
from tokenferry.turn.failure import invalid
from tokenferry.turn.request import Json, Request


class _Completion(Generation, kw_only=True):
    prompt: str | list[Any]
    suffix: str | None = None
    best_of: int | None = None


def read(body: Json) -> Request:
    fields = shaped(body, _Completion)
    request = read_generation(fields)
    sort_unread(request, body, _Completion, MEANINGFUL)
    if fields.best_of not in (None, 1):  # older SDKs send the default
        request.native_only.append("best_of")
    prompt = fields.prompt
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        prompt = prompt[0]
    if isinstance(prompt, list):
        if not prompt:
            raise invalid("prompt", "must not be an empty list")
        keep_native(
            request, "prompt (a batch, or token ids)", [p for p in prompt if type(p) is dict]
        )
        request.choices *= 1 if isinstance(prompt[0], int) else len(prompt)
        if request.choices > MAX_CHOICES:
            raise invalid("prompt", f"asks for more than {MAX_CHOICES} completions at once")
        prompt = "".join(each for each in prompt if isinstance(each, str))
    request.prompt, request.suffix = prompt, fields.suffix or ""
    return request


def write(request: Request) -> Json:
    return write_generation(request) | present(prompt=request.prompt, suffix=request.suffix or None)


def adopt(body: Json, request: Request, continuation: str) -> Json:
    if continuation:
        body["prompt"] = request.prompt
    return adopt_generation(body, request)
