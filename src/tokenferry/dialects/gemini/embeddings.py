"""embedContent and batchEmbedContents."""

from typing import Any

from msgspec import Struct, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.gemini.common import respell
from tokenferry.dialects.openai.embeddings import VectorReader
from tokenferry.dialects.wire import (
    MAX_INPUTS,
    TokenLimit,
    keep_native,
    present,
    section,
    shaped,
    sort_unread,
    vector_json,
)
from tokenferry.dialects.writer import Writer
from tokenferry.turn.events import Count
from tokenferry.turn.failure import Failure, Kind, invalid, uncarried
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request


class _Content(Struct):
    parts: list[Json]


class _One(Struct, rename="camel"):
    content: _Content
    model: str = ""
    output_dimensionality: TokenLimit | None = None


class _Batch(Struct):
    requests: list[Json]
    model: str = ""


def _add(request: Request, entry: Json, field: str) -> None:
    entry = section(entry, "embedContentConfig") | entry  # the newer place for the settings
    entry.pop("embedContentConfig", None)
    fields = shaped(entry, _One, field)
    sort_unread(request, entry, _One)
    if request.inputs and request.dimensions != fields.output_dimensionality:
        raise uncarried(f"{field}.outputDimensionality", "it must be the same for the whole batch")
    request.dimensions = fields.output_dimensionality
    texts = []
    for index, part in enumerate(fields.content.parts):
        if part.keys() == {"text"} and isinstance(part["text"], str):
            texts.append(part["text"])
        else:
            keep_native(request, f"{field}.content.parts[{index}]".lstrip("."), part)
    request.inputs.append("\n".join(texts))


def read_one(body: Json) -> Request:
    respell(body)
    request = Request(operation="embed")
    _add(request, body, "")
    return request


def read_batch(body: Json) -> Request:
    respell(body)
    entries = shaped(body, _Batch).requests
    if not 0 < len(entries) <= MAX_INPUTS:
        raise invalid("requests", f"must have from 1 to {MAX_INPUTS} entries")
    request = Request(operation="embed")
    for index, entry in enumerate(entries):
        _add(request, entry, f"requests[{index}]")
    return request


def write(request: Request) -> Json:
    size = present(outputDimensionality=request.dimensions)
    entries = [{"content": {"parts": [{"text": text}]}, **size} for text in request.inputs]
    return adopt({"requests": entries}, request, "")


def adopt(body: Json, request: Request, continuation: str) -> Json:
    model = {"model": f"models/{request.model}"}
    return {"requests": [entry | model for entry in body["requests"]]}


class _Embedding(Struct):
    values: list[float]


class _Usage(Struct, rename="camel"):
    prompt_token_count: Count | None = None


class _Reply(Struct, rename="camel"):
    embeddings: list[_Embedding] = []
    usage_metadata: _Usage | None = None
    error: Any = None


class BatchReader(VectorReader):
    dialect = "gemini.batch_embed"
    vector_fields = ("embeddings",)

    def read(self, payload: bytes) -> None:
        reply = json.decode(payload, type=_Reply)
        if reply.error:
            raise read_error(reply.error)
        tokens = (reply.usage_metadata or _Usage()).prompt_token_count
        self.deliver([each.values for each in reply.embeddings], tokens)


class BatchWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        return {"embeddings": [{"values": vector_json(vector)} for vector in reply.vectors]}


class OneWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        if not reply.vectors:
            raise Failure(Kind.ENGINE_ERROR, "the worker sent no embedding")
        return {"embedding": {"values": vector_json(reply.vectors[0])}}
