"""An OpenAI-compatible engine's stream, read into events."""

from typing import Any, Final

from msgspec import Struct, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.reader import CallQueue, Reader
from tokenferry.dialects.wire import arguments_text, present
from tokenferry.turn.events import Choice, Count, Reason, TextDelta, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json, Request

_REASONS: Final[dict[str, Reason]] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_OURS: Final = frozenset({"id", "object", "created", "model", "choices", "obfuscation"})


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: Json | None = None


class _Text(Struct, gc=False):
    text: str = ""


class _Part(_Text, gc=False):
    thinking: list[_Text] = []


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None  # Mistral sends parts when the model thinks
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: Any = None
    annotations: Any = None
    audio: Any = None


class _Choice(Struct, gc=False):
    index: Count | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM: the stop string that matched
    logprobs: Any = None


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # older vLLM does not wrap an error


_decode: Final = json.Decoder(_Chunk).decode


class ChatReader(Reader):
    dialect = "openai.chat"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._choice = 0
        self._queues = {0: self.calls}
        self._call_key: int | str = 0
        self._unnamed = 0
        self._reasons: dict[int, Reason] = {}
        self._stop_sequence: str | None = None
        self._usage: Usage | None = None
        self._extra: Json = {}

    def read(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self._finish()
            return
        chunk = _decode(payload)
        if chunk.error:
            raise read_error(chunk.error)
        if chunk.message and chunk.choices is None:
            raise read_error(json.decode(payload))
        closing = False
        for choice in chunk.choices or ():
            if (choice.index or 0) != self._choice:
                self._switch(choice.index or 0)
            if choice.logprobs:
                self.ride_along({"choice": {"logprobs": choice.logprobs}})
            if delta := choice.delta or choice.message:
                self._read_delta(delta, whole=choice.delta is None)
            elif choice.text:
                self.emit(TextDelta(choice.text))
            if reason := choice.finish_reason:
                self._read_reason(reason, choice.stop_reason)
                closing = True
        if usage := chunk.usage:
            cached, written = usage.prompt_tokens_details, usage.completion_tokens_details
            self._usage = Usage(
                usage.prompt_tokens or 0,
                usage.completion_tokens or 0,
                (cached and cached.cached_tokens) or 0,
                (written and written.reasoning_tokens) or 0,
            )
        if closing or (usage and self._reasons):
            self._extra |= {k: v for k, v in json.decode(payload).items() if k not in _OURS and v}

    def _read_delta(self, delta: _Delta, *, whole: bool) -> None:
        thinking, content = delta.reasoning_content or delta.reasoning, delta.content
        if isinstance(content, list):
            thinking = thinking or "".join(each.text for part in content for each in part.thinking)
            content = "".join(part.text for part in content)
        self.say(thinking, content or delta.refusal)
        if delta.refusal:
            self._reasons[self._choice] = "content_filter"
        if delta.function_call or delta.annotations or delta.audio:
            rest = present(
                function_call=delta.function_call, annotations=delta.annotations, audio=delta.audio
            )
            self.ride_along({"message": rest})
        for call in delta.tool_calls or ():
            if call.custom:
                raise Failure(Kind.UNSUPPORTED, "custom tool calls need the /v1/responses route")
            function = call.function or _Function()
            if call.index is not None:
                self._call_key = call.index
            elif call.id and not whole and (function.name or call.id in self.calls):
                self._call_key = call.id
            elif whole or function.name:
                self._call_key = self._unnamed = self._unnamed - 1
            arguments = function.arguments
            text = arguments_text(arguments) if isinstance(arguments, dict) else arguments
            self.calls.add(self._call_key, call.id, function.name, text)

    def _read_reason(self, reason: str, stop: object) -> None:
        if reason in ("error", "abort"):
            raise Failure(Kind.ENGINE_ERROR, f"the engine ended the answer with {reason!r}")
        self._reasons.setdefault(self._choice, _REASONS.get(reason, "stop"))
        if isinstance(stop, str) and stop in self.request.stop:
            self._stop_sequence = stop

    def _switch(self, index: int) -> None:
        if index >= self.request.choices:
            raise Failure(Kind.ENGINE_ERROR, "the engine sent more choices than were asked for")
        self._choice = index
        self.calls = self._queues.setdefault(index, CallQueue(self.events))
        self.events.append(Choice(index))

    def closed(self) -> None:
        if len(self._reasons) == self.request.choices:  # only usage or [DONE] is missing
            self._finish()

    def _finish(self) -> None:
        if len(self._queues) < self.request.choices:
            raise Failure(Kind.UNSUPPORTED, "`n` cannot be honoured: the engine ignores it")
        others: list[Reason] = []
        for index in range(1, self.request.choices):
            self._switch(index)
            reason = self._reasons.get(index, "stop")
            self.calls.flush(ended=True, cut=reason == "length")
            others.append("tool_calls" if self.calls and reason == "stop" else reason)
        if others:
            self._switch(0)
        self.finish(
            self._reasons.get(0, "stop"),
            self._usage,
            stop_sequence=self._stop_sequence,
            others=tuple(others),
            extra=self._extra,
        )


class CompletionReader(ChatReader):
    dialect = "openai.completions"
