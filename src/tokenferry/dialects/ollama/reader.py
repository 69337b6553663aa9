"""Ollama's NDJSON stream, read into events."""

from typing import Any, Final

from msgspec import Struct, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.framing import Lines
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.wire import arguments_text, object_arguments, present
from tokenferry.turn.events import Count, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json, Request

_OURS: Final = frozenset(
    "model created_at message response thinking done logprobs prompt_eval_count eval_count".split()
)


class _Function(Struct, gc=False):
    name: str
    arguments: str | Json | None = None


class _Call(Struct, gc=False):
    function: _Function
    id: str | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Struct, gc=False):
    message: _Message | None = None
    response: str | None = None
    thinking: str | None = None
    logprobs: Any = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: Count | None = None
    eval_count: Count | None = None
    error: Any = None


_decode: Final = json.Decoder(_Line).decode


class ChatReader(Reader):
    dialect = "ollama.chat"
    framing = Lines

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._count = 0
        #: A forced call arrives as JSON text; see `write_chat`.
        self._forced: list[str] | None = [] if request.tool_choice == "required" else None

    def read(self, payload: bytes) -> None:
        line = _decode(payload)
        if line.error:
            raise read_error(line.error)
        if line.logprobs:
            self.ride_along({"logprobs": line.logprobs})
        if message := line.message:
            if self._forced is not None:
                self._forced.append(message.content or "")
                message.content = None
            self.say(message.thinking, message.content)
            for call in message.tool_calls or ():
                self._call(call.id, call.function.name, call.function.arguments)
        else:
            self.say(line.thinking, line.response)
        if line.done:
            self._finish(line, payload)

    def _call(self, id: str | None, name: str, arguments: object) -> None:
        self._count += 1
        self.calls.add(self._count, id, name, arguments_text(arguments))
        self.calls.flush(ended=True)

    def _finish(self, line: _Line, payload: bytes) -> None:
        cut = line.done_reason == "length"
        if self._forced is not None and not self.calls:
            call = object_arguments("".join(self._forced)) or {}
            if isinstance(name := call.get("name"), str):
                self._call(None, name, call.get("arguments"))
            elif not cut:
                raise Failure(Kind.ENGINE_ERROR, "the model did not make the required tool call")
        counted = present(input=line.prompt_eval_count, output=line.eval_count)
        extra = {k: v for k, v in json.decode(payload).items() if k not in _OURS}
        self.finish("length" if cut else "stop", Usage(**counted) if counted else None, extra=extra)


class GenerateReader(ChatReader):
    dialect = "ollama.generate"
