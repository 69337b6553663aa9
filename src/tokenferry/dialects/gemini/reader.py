"""A Gemini stream, read into events."""

from typing import Any, Final

from msgspec import Raw, Struct, ValidationError, json

from tokenferry.dialects.counting import CountReader
from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.extras import others, packed, small
from tokenferry.dialects.gemini.common import NAME, camel
from tokenferry.dialects.gemini.engine import MAX_STOPS
from tokenferry.dialects.logprobs import from_candidates
from tokenferry.dialects.reader import StoppingReader
from tokenferry.dialects.wire import arguments_text, dumps, loads, objects, present, section
from tokenferry.turn.events import Count, Reason, Signature, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json, Request

#: Any other reason, such as MALFORMED_FUNCTION_CALL, means that the answer is broken. Only a client
#: of this dialect can be told so in an ending.
REASONS: Final[dict[str, Reason]] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    **dict.fromkeys(("CONTINUATION", "TOO_MANY_TOOL_CALLS", "OTHER", "IMAGE_OTHER"), "length"),
    **dict.fromkeys(
        "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY MODEL_ARMOR"
        " IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION ESCALATION PUP_LIMITED_DISABLED".split(),
        "content_filter",
    ),
}


class _Call(Struct, gc=False):
    name: str
    id: str | None = None
    args: Json | None = None


class _Known(Struct, rename="camel", gc=False, forbid_unknown_fields=True):
    """An unknown field is an error, so that only a chunk that has one is searched for it."""


class _Part(_Known, rename="camel", gc=False):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct, gc=False):
    parts: list[Raw] | None = None


class _Candidate(_Known, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None
    logprobs_result: Any = None
    citation_metadata: Any = None
    index: Any = None


class _Usage(Struct, rename="camel", gc=False):
    prompt_token_count: Count = 0
    candidates_token_count: Count = 0
    cached_content_token_count: Count = 0
    thoughts_token_count: Count = 0


class _Chunk(_Known, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: Json | None = None
    error: Any = None
    model_version: Any = None
    response_id: Any = None
    create_time: Any = None


_decode: Final = json.Decoder(_Chunk).decode
_decode_part: Final = json.Decoder(_Part).decode


def unknown(fields: Json, *ours: str) -> Json:
    """The fields but for `ours`, in either of the spellings that Google's SDKs read."""
    return {name: value for name, value in fields.items() if camel(name) not in ours}


def _take_unknown(fields: Json, shape: type[Struct]) -> Json:
    return {name: fields.pop(name) for name in others(fields, shape.__struct_encode_fields__)}


def beside_candidates(fields: Json) -> Json:
    """What a chunk may be given beyond the fields that the writer fills in."""
    return unknown(fields, *_Chunk.__struct_encode_fields__)


class ContentReader(StoppingReader):
    """A signature is sent on before the part that bore it, and the writer puts it back there."""

    dialect = NAME

    def __init__(self, request: Request) -> None:
        super().__init__(request, request.stop[MAX_STOPS:])
        self._count = 0
        self._reason: Reason | None = None
        self._usage: _Usage | None = None
        self._counted = b""  # the last chunk that had a usage
        #: What the vocabulary lacks, by where it stood. A later chunk's value is the better one.
        self._extra: dict[str, Json] = {"chunk": {}, "candidate": {}, "promptFeedback": {}}

    def read(self, payload: bytes) -> None:
        if payload == b"[DONE]":  # from gateways; it is no part of this API, so it ends nothing
            return
        try:
            chunk = _decode(payload)
        except ValidationError:
            chunk = self._read_unknown(json.decode(payload, type=Json))
        if chunk.error:
            raise read_error(chunk.error)
        if chunk.usage_metadata:
            self._usage, self._counted = chunk.usage_metadata, payload
        if chunk.prompt_feedback:
            self._extra["promptFeedback"] = chunk.prompt_feedback
            if chunk.prompt_feedback.get("blockReason"):
                self._reason = "content_filter"
        if chunk.candidates:
            self._read_candidate(chunk.candidates[0])
        if self._reason and chunk.usage_metadata and chunk.usage_metadata.candidates_token_count:
            self.closed()

    def _read_unknown(self, fields: Json) -> _Chunk:
        self._extra["chunk"] |= _take_unknown(fields, _Chunk)
        for candidate in reversed(objects(fields.get("candidates"))):
            self._extra["candidate"] |= _take_unknown(candidate, _Candidate)
        return _decode(dumps(fields))

    def _read_candidate(self, candidate: _Candidate) -> None:
        if isinstance(logprobs := candidate.logprobs_result, dict):
            if self.request.dialect in ("", NAME):
                self.ride_along({"candidate": {"logprobsResult": logprobs}})
            else:
                self.say_logprobs(from_candidates(logprobs))
        for raw in (candidate.content and candidate.content.parts) or ():
            if not self.finished:
                self._read_part(raw)
        if citations := candidate.citation_metadata:
            self.ride_along({"candidate": {"citationMetadata": citations}})
        if (reason := candidate.finish_reason) in (None, "", "FINISH_REASON_UNSPECIFIED"):
            return
        if reason not in REASONS and self.request.dialect != NAME:
            raise Failure(Kind.ENGINE_ERROR, f"the engine ended the answer with {reason!r:.80}")
        self._reason = REASONS.get(reason, "length")
        self._extra["candidate"]["finishReason"] = reason

    def _read_part(self, raw: Raw) -> None:
        try:
            part, more = _decode_part(raw), {}
        except ValidationError:
            more = _take_unknown(fields := json.decode(raw, type=Json), _Part)
            part = _decode_part(dumps(fields))
        if part.thought_signature:
            self.emit(Signature(NAME, part.thought_signature.encode()))
        if more and (part.function_call or part.text):
            self.ride_along({"about": small(more)}, incidental=True)
        elif more:
            for fields in packed({"part": more | present(text=part.text, thought=part.thought)}):
                self.ride_along(fields)
        if call := part.function_call:
            self.release()
            self._count += 1
            self.calls.add(self._count, call.id, call.name, arguments_text(call.args))
            self.calls.flush(ended=True)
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
            self._extra["usage"] = section(loads(self._counted), "usageMetadata")
        self.conclude(
            self._reason, usage, {k: small(each) for k, each in self._extra.items() if each}
        )


class TokenCountReader(CountReader):
    dialect = "gemini.count"
    field = "totalTokens"
