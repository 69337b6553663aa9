"""A Gemini stream, read into events."""

from typing import Any, Final

from msgspec import Raw, Struct, json

from tokenferry.dialects.counting import CountReader
from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.gemini.common import NAME
from tokenferry.dialects.gemini.engine import MAX_STOPS
from tokenferry.dialects.reader import StoppingReader
from tokenferry.dialects.wire import arguments_text, present
from tokenferry.turn.events import Count, Reason, Signature, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json, Request

#: Any other reason, such as MALFORMED_FUNCTION_CALL, means that the answer is broken.
REASONS: Final[dict[str, Reason]] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(
        "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY MODEL_ARMOR"
        " IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION".split(),
        "content_filter",
    ),
}


class _Call(Struct, gc=False):
    name: str
    id: str | None = None
    args: Json | None = None


class _Part(Struct, rename="camel", gc=False):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct, gc=False):
    parts: list[Raw] | None = None


class _Candidate(Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None
    logprobs_result: Any = None
    citation_metadata: Any = None


class _Usage(Struct, rename="camel", gc=False):
    prompt_token_count: Count = 0
    candidates_token_count: Count = 0
    cached_content_token_count: Count = 0
    thoughts_token_count: Count = 0


class _Chunk(Struct, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: Json | None = None
    error: Any = None


_decode: Final = json.Decoder(_Chunk).decode
_decode_part: Final = json.Decoder(_Part).decode


class ContentReader(StoppingReader):
    """A signature is sent on before the part that bore it, and the writer puts it back there."""

    dialect = NAME

    def __init__(self, request: Request) -> None:
        super().__init__(request, request.stop[MAX_STOPS:])
        self._count = 0
        self._reason: Reason | None = None
        self._usage: _Usage | None = None
        self._extra: Json = {}

    def read(self, payload: bytes) -> None:
        if payload == b"[DONE]":  # from gateways; it is no part of this API, so it ends nothing
            return
        chunk = _decode(payload)
        if chunk.error:
            raise read_error(chunk.error)
        self._usage = chunk.usage_metadata or self._usage
        if chunk.prompt_feedback and chunk.prompt_feedback.get("blockReason"):
            self._reason, self._extra = "content_filter", {"promptFeedback": chunk.prompt_feedback}
        if chunk.candidates:
            self._read_candidate(chunk.candidates[0], payload)
        if self._reason and chunk.usage_metadata and chunk.usage_metadata.candidates_token_count:
            self.closed()

    def _read_candidate(self, candidate: _Candidate, payload: bytes) -> None:
        for raw in (candidate.content and candidate.content.parts) or ():
            if not self.finished:
                self._read_part(raw)
        logprobs, citations = candidate.logprobs_result, candidate.citation_metadata
        if logprobs or citations:
            fields = present(logprobsResult=logprobs, citationMetadata=citations)
            self.ride_along({"candidate": fields})
        if (reason := candidate.finish_reason) in (None, "", "FINISH_REASON_UNSPECIFIED"):
            return
        if reason not in REASONS:
            raise Failure(Kind.ENGINE_ERROR, f"the engine ended the answer with {reason!r:.80}")
        self._reason = REASONS[reason]
        sent = ("content", "logprobsResult", "citationMetadata")
        fields = json.decode(payload)["candidates"][0]
        self._extra["candidate"] = {k: v for k, v in fields.items() if k not in sent}

    def _read_part(self, raw: Raw) -> None:
        part = _decode_part(raw)
        if part.thought_signature:
            self.emit(Signature(NAME, part.thought_signature.encode()))
        if call := part.function_call:
            self.release()
            self._count += 1
            self.calls.add(self._count, call.id, call.name, arguments_text(call.args))
            self.calls.flush(ended=True)
        elif part.text is None:
            fields = json.decode(raw)
            fields.pop("thoughtSignature", None)
            self.ride_along({"part": fields} if fields else {})
        elif part.thought:
            self.say(part.text, None)
        else:
            self.say(None, part.text)

    def closed(self) -> None:
        """No event follows the finish reason, though the usage may."""
        if self._reason is None:
            return
        usage = None
        if counts := self._usage:
            thoughts = counts.thoughts_token_count
            output = min(counts.candidates_token_count + thoughts, 2**31)
            cached = counts.cached_content_token_count
            usage = Usage(counts.prompt_token_count, output, cached, thoughts)
        self.conclude(self._reason, usage, self._extra)


class TokenCountReader(CountReader):
    dialect = "gemini.count"
    field = "totalTokens"
