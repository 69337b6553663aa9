"""Events written as Ollama's chat or generate replies."""

from abc import abstractmethod
from datetime import UTC, datetime
from typing import Final

from tokenferry.dialects.wire import HOLE, dumps, ndjson, present, section, template
from tokenferry.dialects.writer import (
    HeldCall,
    StreamWriter,
    all_extras,
    extra_fields,
    finished_arguments,
    merge_extra,
)
from tokenferry.turn.events import Done, Event, Extra, TextDelta, ThinkingDelta, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.reply import Block, Reply, joined
from tokenferry.turn.request import Json, Request

_BREAKS: Final = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]


def error_body(failure: Failure) -> Json:
    # Of a 401, the CLI prints only `status`, and without one blames the server.
    unknown = failure.kind is Kind.UNAUTHENTICATED
    return present(error=failure.message, status=failure.message if unknown else None)


def timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _escape_breaks(lines: bytes) -> bytes:
    """Ollama's Python client ends a line at these too, though JSON allows them in a string."""
    if lines.isascii():
        return lines
    for raw, escaped in _BREAKS:
        lines = lines.replace(raw, escaped)
    return lines


def _with_extra(extra: Json, line: Json) -> Json:
    message = section(line, "message")
    return extra | line | present(message=section(extra, "message") | message if message else None)


class _Writer(StreamWriter):
    content_type = "application/x-ndjson"

    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        self._head = {"model": self.model, "created_at": timestamp(created)}
        self._token = template(self._line(HOLE))
        self._held = HeldCall()
        self._calls = 0
        self._for_last: Json = {}

    @abstractmethod
    def _content(self, text: object, thinking: str | None, calls: list[Json] | None) -> Json: ...

    def _line(
        self, text: object = "", thinking: str | None = None, call: Json | None = None
    ) -> bytes:
        content = self._content(text, thinking, [call] if call else None)
        return ndjson(self._head | content | {"done": False})

    def _call(self, call: Block, arguments: Json) -> Json:
        self._calls += 1
        function = {"index": self._calls - 1, "name": call.name, "arguments": arguments}
        return {"id": call.id, "function": function}

    def write(self, event: Event) -> bytes:
        return _escape_breaks(self._lines(event))

    def _lines(self, event: Event) -> bytes:
        finished = self._held.step(event)
        out = self._line(call=self._call(*finished)) if finished else b""
        match event:
            case TextDelta(text):
                return out + self._token % dumps(text)
            case ThinkingDelta(text):
                return out + self._line(thinking=text)
            case Extra():
                fields = extra_fields(event)
                merge_extra(self._for_last, section(fields, "last"))
                if "last" not in fields:
                    line = self._head | self._content("", None, None) | {"done": False}
                    return out + ndjson(_with_extra(fields, line))
            case Done():
                return out + ndjson(self._last(event, self._content("", None, None)))
        return out

    def _last(self, done: Done, content: Json) -> Json:
        usage = Usage() if self.options.get("load_only") else done.usage or Usage()
        native = extra_fields(done.extra) | self._for_last
        own = native.get("done_reason")
        reason = "length" if done.reason == "length" else own if isinstance(own, str) else "stop"
        reason = self.options.get("load_only") or reason
        # Clients divide by the durations, so an engine that gives none still needs some.
        durations = {"prompt_eval_duration": done.wait_ns or 1, "eval_duration": done.write_ns or 1}
        return (
            {"total_duration": done.wait_ns + done.write_ns, "load_duration": 0, **durations}
            | native
            | self._head
            | content
            | {"done": True, "done_reason": reason}
            | {"prompt_eval_count": usage.input, "eval_count": usage.output}
        )

    def fail(self, failure: Failure) -> bytes:
        return _escape_breaks(ndjson(error_body(failure)))

    def keep_alive(self) -> bytes:
        return self._line()  # NDJSON has no comments, and Ollama's Go client fails on blank lines

    def whole(self, reply: Reply) -> Json:
        blocks = reply.blocks
        calls = [
            self._call(block, arguments)
            for block in blocks
            if block.kind == "call"
            and (arguments := finished_arguments(block, reply.done)) is not None
        ]
        text, thinking = joined(blocks, "text"), joined(blocks, "thinking")
        content = self._content(text, thinking or None, calls or None)
        extra = all_extras(blocks)
        self._for_last = section(extra, "last")
        extra.pop("last", None)
        return _with_extra(extra, self._last(reply.done, content))


class ChatWriter(_Writer):
    def _content(self, text: object, thinking: str | None, calls: list[Json] | None) -> Json:
        return {
            "message": present(role="assistant", content=text, thinking=thinking, tool_calls=calls)
        }


class GenerateWriter(_Writer):
    def _content(self, text: object, thinking: str | None, calls: list[Json] | None) -> Json:
        return present(response=text, thinking=thinking)
