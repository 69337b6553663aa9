"""Events written as Gemini's replies: whole, as SSE, or as a JSON array that grows."""

import re
from typing import Final

from tokenferry.dialects.extras import Unpacker
from tokenferry.dialects.gemini.common import error_body
from tokenferry.dialects.gemini.reader import REASONS, beside_candidates, unknown
from tokenferry.dialects.wire import HOLE, dumps, object_arguments, present, section, sse, template
from tokenferry.dialects.writer import (
    HeldCall,
    StreamWriter,
    Writer,
    all_extras,
    extra_fields,
    replay,
)
from tokenferry.turn.events import Done, Event, Extra, Signature, TextDelta, ThinkingDelta, Usage
from tokenferry.turn.failure import Failure
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

_BROKEN: Final = re.compile(r"(?!FINISH_REASON_UNSPECIFIED)[A-Z][A-Z_]{0,63}")
_REASONS: Final = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
_COUNTS: Final = (
    "promptTokenCount candidatesTokenCount totalTokenCount cachedContentTokenCount"
    " thoughtsTokenCount".split()
)


def _reason(own: object, done: Done) -> str:
    """The engine's own word for the ending, if it means what `done` does."""
    if isinstance(own, str) and own in REASONS:
        fits = REASONS[own] == done.reason
    else:  # the SDKs read a reason in any letter case
        fits = done.reason == "length" and bool(_BROKEN.fullmatch(str(own)))
    return str(own) if fits else _REASONS.get(done.reason, "STOP")


def _bare(text: str) -> str:
    """A value of an enum without the quotes of JSON, even if the token limit cut it."""
    value = (object_arguments(f'{{"":{text}}}') or {}).get("")
    return value if isinstance(value, str) else text.strip().removeprefix('"')


class ContentWriter(StreamWriter):
    comment = b"\n\n"  # Gemini CLI breaks on SSE comments; white space suits an array too

    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        self._sse = self.options.get("sse", True)
        if not self._sse:
            self.content_type = "application/json; charset=utf-8"
        self._begun = False
        self._token = b""
        self._held = HeldCall()
        self._extras = Unpacker()
        #: A signature and other fields, for the next part.
        self._signature: Json = {}
        self._about: Json = {}
        #: With `text/x.enum`, the answer so far. It is sent when it is whole.
        self._enum: list[str] | None = [] if self.options.get("enum") else None

    def _frame(self, value: Json) -> bytes:
        comma, self._begun = b",\n" if self._begun else b"", True
        return sse(value) if self._sse else comma + dumps(value)

    def _chunk(self, parts: list[Json], candidate: Json | None = None) -> Json:
        # The SDKs leave a whole answer out of a chat's history if any chunk of it has no part.
        content = {"role": "model", "parts": parts or [{"text": ""}]}
        return {
            "candidates": [(candidate or {}) | {"content": content, "index": 0}],
            "modelVersion": self.model,
            "responseId": self.id,
        }

    def _last(self, parts: list[Json], done: Done, candidate: Json) -> Json:
        native, usage = extra_fields(done.extra), done.usage or Usage()
        own = section(native, "candidate")
        candidate = unknown(candidate | own, "finishReason")
        candidate["finishReason"] = _reason(own.get("finishReason"), done)
        counts = unknown(section(native, "usage"), *_COUNTS) | present(
            promptTokenCount=usage.input,
            candidatesTokenCount=max(usage.output - usage.thinking, 0),
            totalTokenCount=usage.input + usage.output,
            cachedContentTokenCount=usage.cached or None,
            thoughtsTokenCount=usage.thinking or None,
        )
        feedback = section(native, "promptFeedback") or None
        chunk = self._chunk(parts, candidate) | beside_candidates(section(native, "chunk"))
        return chunk | present(usageMetadata=counts, promptFeedback=feedback)

    def _signed(self, part: Json) -> Json:
        part, self._signature, self._about = self._about | part | self._signature, {}, {}
        return part

    def _parts(self, event: Event) -> list[Json]:
        parts = []
        if finished := self._held.step(event):
            call, arguments = finished
            fields = {"id": call.id, "name": call.name, "args": arguments}
            parts.append(self._signed({"functionCall": fields}))
        if isinstance(event, Done) and self._enum:
            parts.append(self._signed({"text": _bare("".join(self._enum))}))
        match event:
            case TextDelta(text) if self._enum is not None:
                self._enum.append(text)
            case TextDelta(text):
                parts.append(self._signed({"text": text}))
            # A client that did not ask for thoughts would take them for the answer.
            case ThinkingDelta(text) if self.options.get("thoughts"):
                parts.append(self._signed({"text": text, "thought": True}))
            case ThinkingDelta():
                self._about = {}
            case Extra():
                fields = self._extras.take(event)
                self._about = section(fields, "about")
                if part := section(fields, "part"):
                    parts.append(self._signed(part))
            case Signature() | Done() if self._signature:
                parts.append(self._signed({"text": ""}))
        if isinstance(event, Signature):
            self._signature = {"thoughtSignature": event.data.decode(errors="replace")}
        return parts

    def start(self) -> bytes:
        return b"" if self._sse else b"["

    def write(self, event: Event) -> bytes:
        if type(event) is TextDelta and self._token:
            return self._token % dumps(event.text)
        parts, self._token = self._parts(event), b""
        if isinstance(event, Done):
            return self._end(self._last(parts, event, {}))
        more = section(extra_fields(event), "candidate") if isinstance(event, Extra) else {}
        more = unknown(more, "finishReason")
        out = self._frame(self._chunk(parts, more)) if parts or more else b""
        if isinstance(event, TextDelta) and self._enum is None:  # nothing is held back for now
            self._token = template(self._frame(self._chunk([{"text": HOLE}])))
        return out

    def _end(self, value: Json) -> bytes:
        return self._frame(value) + (b"" if self._sse else b"]")

    def fail(self, failure: Failure) -> bytes:
        return self._end(error_body(failure))

    def whole(self, reply: Reply) -> Json:
        parts = [part for event in (*replay(reply), reply.done) for part in self._parts(event)]
        return self._last(parts, reply.done, section(all_extras(reply.blocks), "candidate"))


class CountWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        return {"totalTokens": (reply.done.usage or Usage()).input}
