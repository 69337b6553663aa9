"""Reranking. llama.cpp, vLLM and hosted APIs share one shape, so bodies pass through."""

from typing import Any

import msgspec
from msgspec import Struct, json

from tokenferry.dialects.framing import WholeBody
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.wire import keep_native, read_inputs, shaped
from tokenferry.dialects.writer import Writer
from tokenferry.turn.events import Count, Opaque, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request


class _Request(Struct):
    query: str | Json
    documents: list[str | Json]
    model: str = ""


def read(body: Json) -> Request:
    fields = shaped(body, _Request)
    request = Request(operation="rerank", model=fields.model)
    read_inputs(request, "documents", fields.documents)
    if isinstance(fields.query, dict):
        keep_native(request, "query", fields.query)
    return request


def write(request: Request) -> Json:
    raise Failure(Kind.UNSUPPORTED, "no other API can be turned into a rerank request")


def adopt(body: Json, request: Request, continuation: str) -> Json:
    return body | {"model": request.model}


class _Usage(Struct):
    total_tokens: Count = 0


class _Reply(Struct):
    results: list[Any]
    usage: _Usage | None = None


class RerankReader(Reader):
    dialect = "openai.rerank"
    framing = WholeBody

    def read(self, payload: bytes) -> None:
        usage = json.decode(payload, type=_Reply).usage
        self.events.append(Opaque(payload))
        self.finish("stop", Usage(usage.total_tokens) if usage else None)


class RerankWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        try:
            fields = json.decode(b"".join(reply.opaque), type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise Failure(Kind.ENGINE_ERROR, "the worker's reply is not a JSON object") from None
        return {**fields, "model": self.model}
