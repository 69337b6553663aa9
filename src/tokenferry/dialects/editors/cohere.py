"""Cohere's `/v2/rerank`, for clients. Engines are asked on the route that they all share."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from tokenferry.dialects.openai.rerank import best_first
from tokenferry.dialects.wire import present, read_inputs, shaped, sort_unread
from tokenferry.dialects.writer import Writer, opaque_json
from tokenferry.turn.failure import Failure
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

_Positive = Annotated[int, Meta(ge=1, le=2**31)]


class _Request(Struct):
    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    model: str = ""
    top_n: _Positive | None = None
    max_tokens_per_doc: _Positive | None = None


def read(body: Json) -> Request:
    fields = shaped(body, _Request)
    request = Request(operation="rerank", model=fields.model)
    read_inputs(request, "documents", fields.documents)
    sort_unread(request, body, _Request, ("relevant_spans",))
    request.reply_options = {
        "ask": present(query=fields.query, max_tokens_per_doc=fields.max_tokens_per_doc),
        "keep": fields.top_n,  # the engine is asked for every score, to tell if they are logits
        "documents": len(fields.documents),
    }
    return request


def error_body(failure: Failure) -> Json:
    return {"message": failure.message}


class CohereWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        """Cohere's scores are from 0 to 1. Some models give logits, and no engine says which."""
        ranked = best_first(opaque_json(reply), self.options["documents"])
        logits = any(not 0 <= score <= 1 for _, score in ranked)
        results = [
            {"index": index, "relevance_score": _sigmoid(score) if logits else score}
            for index, score in ranked[: self.options["keep"]]
        ]
        tokens = {"input_tokens": reply.done.usage.input if reply.done.usage else 0}
        meta = {"api_version": {"version": "2"}, "billed_units": tokens, "tokens": tokens}
        return {"id": self.id, "results": results, "meta": meta}


def _sigmoid(logit: float) -> float:
    """Written so that it cannot overflow."""
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
