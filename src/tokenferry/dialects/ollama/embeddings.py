"""Both embedding routes, in both directions."""

from typing import Any

from msgspec import Struct, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.ollama.request import fold_keys
from tokenferry.dialects.openai.embeddings import VectorReader, other_fields
from tokenferry.dialects.wire import present, read_inputs, shaped, sort_unread, vector_json
from tokenferry.dialects.writer import Writer, extra_fields
from tokenferry.turn.events import Count, Usage
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request


class _Embed(Struct):
    model: str = ""
    input: str | list[str] | None = None
    dimensions: Count | None = None
    truncate: bool | None = None
    options: Json | None = None


class _One(Struct):
    model: str = ""
    prompt: str | None = None
    options: Json | None = None


def _request(body: Json, fields: _Embed | _One, inputs: str | list[str] | None) -> Request:
    request = Request(operation="embed", model=fields.model)
    read_inputs(request, "input", inputs or [])
    sort_unread(request, body, type(fields))
    request.hints += (f"options.{name}" for name in fields.options or ())
    if not request.inputs:
        request.reply_options["load_only"] = "load"
    return request


def read(body: Json) -> Request:
    fold_keys(body)
    fields = shaped(body, _Embed)
    request = _request(body, fields, fields.input)
    request.dimensions, request.truncate = fields.dimensions or None, fields.truncate
    return request


def read_one(body: Json) -> Request:
    fold_keys(body)
    fields = shaped(body, _One)
    return _request(body, fields, fields.prompt)


def write(request: Request) -> Json:
    return present(
        model=request.model,
        input=request.inputs,
        dimensions=request.dimensions,
        truncate=request.truncate,
    )


def write_one(request: Request) -> Json:
    return {"model": request.model, "prompt": request.inputs[0]}


def adopt(body: Json, request: Request, continuation: str) -> Json:
    return body | {"model": request.model}


class _Reply(Struct):
    embeddings: list[list[float]] = []
    embedding: list[float] = []
    prompt_eval_count: Count | None = None
    error: Any = None


class EmbedReader(VectorReader):
    dialect = "ollama.embed"
    vector_fields = ("embeddings", "embedding")

    def read(self, payload: bytes) -> None:
        reply = json.decode(payload, type=_Reply)
        if reply.error:
            raise read_error(reply.error)
        vectors = [reply.embedding] if reply.embedding else reply.embeddings
        extra = other_fields(payload, ("model", "embeddings", "embedding", "error"))
        self.deliver(vectors, reply.prompt_eval_count, extra)


class OneReader(EmbedReader):
    dialect = "ollama.embeddings"


class EmbedWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        return {
            "total_duration": reply.done.wait_ns + reply.done.write_ns,
            **extra_fields(reply.done.extra),
            "model": self.model,
            "embeddings": [vector_json(vector) for vector in reply.vectors],
            "prompt_eval_count": (reply.done.usage or Usage()).input,
        }


class OneWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        return {"embedding": vector_json(reply.vectors[0]) if reply.vectors else ()}
