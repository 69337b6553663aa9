"""Events written as chat or text completions."""

from abc import abstractmethod
from typing import ClassVar

from tokenferry.dialects.openai.common import error_body
from tokenferry.dialects.wire import HOLE, dumps, present, section, sse, template
from tokenferry.dialects.writer import StreamWriter, all_extras, extra_fields
from tokenferry.turn.events import (
    ArgumentsDelta,
    CallStart,
    Choice,
    Done,
    Event,
    Extra,
    TextDelta,
    ThinkingDelta,
    Usage,
)
from tokenferry.turn.failure import Failure
from tokenferry.turn.reply import Block, Reply, joined
from tokenferry.turn.request import Json, Request


def _usage(done: Done) -> Json:
    usage = done.usage or Usage()
    native = section(extra_fields(done.extra), "usage")
    return native | {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": section(native, "prompt_tokens_details")
        | {"cached_tokens": usage.cached},
        "completion_tokens_details": section(native, "completion_tokens_details")
        | {"reasoning_tokens": usage.thinking},
    }


def _native(done: Done) -> Json:
    return {k: v for k, v in extra_fields(done.extra).items() if k not in ("usage", "error")}


class _ChoicesWriter(StreamWriter):
    prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        self.choices = request.choices
        self.index = 0
        self._token = b""

    @abstractmethod
    def _piece(self, text: object) -> Json:
        """The part of a streamed choice that holds its text, or nothing if that is None."""

    @abstractmethod
    def _answer(self, blocks: list[Block], extra: Json) -> Json:
        """The part of a whole choice that holds its content."""

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.prefix + self.id,
            "object": kind,
            "created": int(self.created),
            "model": self.model,
            "choices": choices,
        }

    def chunk(self, content: Json, reason: str | None = None, more: Json | None = None) -> bytes:
        choice = {**content, "index": self.index, "finish_reason": reason}
        return sse((more or {}) | self._envelope(self.chunk_object, [choice]))

    def write(self, event: Event) -> bytes:
        if type(event) is not TextDelta:
            return self._write_other(event)
        self._token = self._token or template(self.chunk(self._piece(HOLE)))
        return self._token % dumps(event.text)

    def _write_other(self, event: Event) -> bytes:
        match event:
            case Choice(index):
                self.index, self._token = index, b""
            case Extra():
                fields = extra_fields(event)
                if message := section(fields, "message"):
                    return self.chunk({"delta": message})
                return self.chunk(section(fields, "choice") | self._piece(None))
            case Done():
                return self._finish(event)
        return b""

    def _reasons(self, done: Done) -> list[str]:
        return [done.reason, *done.other_reasons, *["stop"] * self.choices][: self.choices]

    def _finish(self, done: Done) -> bytes:
        out = []
        for self.index, reason in enumerate(self._reasons(done)):  # noqa: B020
            out.append(self.chunk(self._piece(None), reason, _native(done)))
        if self.options.get("usage"):
            envelope = self._envelope(self.chunk_object, [])
            out.append(sse(_native(done) | envelope | {"usage": _usage(done)}))
        return b"".join(out) + b"data: [DONE]\n\n"

    def fail(self, failure: Failure) -> bytes:
        return sse(error_body(failure))

    def whole(self, reply: Reply) -> Json:
        choices = []
        for index, reason in enumerate(self._reasons(reply.done)):
            blocks = reply.choices[index] if index < len(reply.choices) else []
            extra = all_extras(blocks)
            choices.append(
                {"logprobs": None}
                | section(extra, "choice")
                | {"index": index, **self._answer(blocks, extra), "finish_reason": reason}
            )
        envelope = self._envelope(self.whole_object, choices)
        return _native(reply.done) | envelope | {"usage": _usage(reply.done)}


class CompletionWriter(_ChoicesWriter):
    prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def _piece(self, text: object) -> Json:
        return {"text": "" if text is None else text}

    def _answer(self, blocks: list[Block], extra: Json) -> Json:
        return {"text": joined(blocks, "text")}


class ChatWriter(_ChoicesWriter):
    prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        self._calls = [0] * request.choices

    def _piece(self, text: object) -> Json:
        return {"delta": present(content=text)}

    def start(self) -> bytes:
        out = b""
        for self.index in reversed(range(self.choices)):  # noqa: B020
            out = self.chunk({"delta": {"role": "assistant", "content": ""}}) + out
        return out

    def _write_other(self, event: Event) -> bytes:
        match event:
            case ThinkingDelta(text):
                return self.chunk({"delta": {"reasoning_content": text}})
            case CallStart(id, name):
                self._calls[self.index] += 1
                return self._call(id=id, type="function", function={"name": name, "arguments": ""})
            case ArgumentsDelta(text):
                return self._call(function={"arguments": text})
        return super()._write_other(event)

    def _call(self, **fields: object) -> bytes:
        call = {"index": self._calls[self.index] - 1, **fields}
        return self.chunk({"delta": {"tool_calls": [call]}})

    def _answer(self, blocks: list[Block], extra: Json) -> Json:
        calls = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.text}}
            for b in blocks
            if b.kind == "call"
        ]
        text = joined(blocks, "text")
        message = {"role": "assistant", "content": text or (None if calls else "")} | present(
            reasoning_content=joined(blocks, "thinking") or None, tool_calls=calls or None
        )
        return {"message": section(extra, "message") | message}
