"""A request to llama.cpp's `/infill`, read and written: a text prompt with a suffix."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from tokenferry.dialects.openai.common import LIMIT_NAMES, MEANINGFUL, SAMPLING, Sampling
from tokenferry.dialects.wire import (
    LooseTokenLimit,
    numbers,
    present,
    shaped,
    sort_unread,
    write_sampling,
)
from tokenferry.turn.events import Count, Label
from tokenferry.turn.failure import invalid
from tokenferry.turn.request import Json, Request

#: The ability of a model that is known to write the text between a prompt and a suffix.
FILLS: Final = "infill"
#: A stream has these for the tokens that it shows, and a whole reply for all of them.
_BY_TOKEN: Final = ("n_probs", "return_tokens")


class _Chunk(Struct):
    text: str
    filename: str = ""


class _Infill(Sampling, kw_only=True):
    input_prefix: str
    input_suffix: str
    #: The part of the cursor's line that is before the cursor.
    prompt: str = ""
    input_extra: list[_Chunk] = []
    model: str = ""
    stream: bool | None = None
    n_predict: LooseTokenLimit | None = None
    max_completion_tokens: LooseTokenLimit | None = None
    max_tokens: LooseTokenLimit | None = None
    n: Literal[1] | None = None
    n_cmpl: Literal[1] | None = None
    n_indent: Count = 0
    response_fields: Annotated[list[Label], Meta(max_length=256)] = []


def read(body: Json) -> Request:
    """Read strictly, because llama-server 9222 finds faults in these fields and then carries on."""
    fields = shaped(body, _Infill)
    limits = (fields.n_predict, fields.max_completion_tokens, fields.max_tokens)
    limit = next((each for each in limits if each is not None), -1)
    stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop or []
    request = Request(
        model=fields.model,
        stream=bool(fields.stream),
        prompt=fields.input_prefix + fields.prompt,
        suffix=fields.input_suffix,
        must_be_raw=True,
        inputs=[chunk.text for chunk in fields.input_extra],  # so that they count as prompt
        max_tokens=limit if limit >= 0 else None,
        stop=[stop for stop in stops if stop],
        sampling=numbers(fields, SAMPLING),
        reply_options={"indent": fields.n_indent, "fields": fields.response_fields},
    )
    sort_unread(request, body | {"input_extra": None}, _Infill, MEANINGFUL.union(_BY_TOKEN))
    request.hints += ["input_extra"] if fields.input_extra else []
    request.hints += ["n_indent"] if fields.n_indent and request.stream else []
    if limit == 0:  # llama.vim has `input_extra` cached this way; other engines are not asked
        request.reply_options["load_only"] = "load"
        request.objections.append(invalid("n_predict", "must be at least 1 for this engine"))
    return request


def write(request: Request) -> Json:
    if request.thinking:
        request.dropped.append("thinking")
    body = write_sampling(request, SAMPLING) | present(
        input_prefix=request.prompt,
        input_suffix=request.suffix,
        stop=request.stop or None,
        json_schema=request.format and (request.format.schema or {"type": "object"}),
        n_probs=None if request.logprobs is None else max(request.logprobs, 1),
    )
    return adopt(body, request, "")


def adopt(body: Json, request: Request, continuation: str) -> Json:
    """The writer applies `response_fields`, since the reader needs what they would leave out."""
    for name in (*LIMIT_NAMES, "response_fields"):
        body.pop(name, None)
    if continuation:
        body["prompt"] = body.get("prompt", "") + continuation
    stream = request.stream or not any(map(body.get, _BY_TOKEN))
    return body | present(model=request.model, n_predict=request.max_tokens, stream=stream)
