"""Reranking. llama.cpp, vLLM and hosted APIs share one shape, so bodies pass through."""

from typing import Any

from msgspec import Struct, convert

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.framing import WholeBody
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.wire import dumps, keep_native, loads, objects, read_inputs, shaped
from tokenferry.dialects.writer import Writer, opaque_json
from tokenferry.turn.events import Count, Opaque, Usage
from tokenferry.turn.failure import Failure, Kind, invalid
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request


class _Request(Struct):
    query: str | Json | list[Any]
    documents: list[Any] | Json | str | None = None
    #: Text Embeddings Inference's name for them. Its clients expect a bare array in reply.
    texts: list[Any] | None = None
    model: str = ""


def read(body: Json) -> Request:
    fields = shaped(body, _Request)
    if fields.documents is None and fields.texts is None:
        raise invalid("documents", "is missing")
    request = Request(operation="rerank", model=fields.model)
    request.reply_options["bare"] = fields.documents is None
    given = [each for each in (fields.documents, fields.texts) if each is not None]
    documents = [x for each in given for x in (each if isinstance(each, list) else [each])]
    read_inputs(request, "documents", documents)
    if not isinstance(fields.query, str):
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
        reply = loads(payload)
        if isinstance(reply, dict) and reply.get("error"):
            raise read_error(reply)
        if isinstance(reply, list):  # SGLang's, among others
            reply = {"results": [{"relevance_score": x.get("score")} | x for x in objects(reply)]}
        usage = convert(reply, _Reply).usage
        self.events.append(Opaque(dumps(reply)))
        self.finish("stop", Usage(usage.total_tokens) if usage else None)


class RerankWriter(Writer):
    def whole(self, reply: Reply) -> Json | list[Json]:
        if not isinstance(fields := opaque_json(reply), dict):
            raise Failure(Kind.ENGINE_ERROR, "the worker's reply is not a JSON object")
        if self.options.get("bare"):
            results = objects(fields.get("results"))
            return [{"score": x.pop("relevance_score", None)} | x for x in results]
        return {**fields, "model": self.model}
