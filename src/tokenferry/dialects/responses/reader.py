"""A Responses stream, read into events."""

from typing import Any, Final

from msgspec import Struct, convert, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.reader import StoppingReader
from tokenferry.dialects.responses.request import NAME
from tokenferry.dialects.wire import present
from tokenferry.turn.events import Count, Reason, Signature, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json, Request


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    phase: str | None = None


class _Details(Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count = 0
    output_tokens: Count = 0
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str | None = None
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    item_id: str | None = None
    summary_index: int = 0
    logprobs: Any = None
    item: Json | None = None
    response: _Response | None = None
    error: Any = None


_decode: Final = json.Decoder(_Event).decode


class ResponseReader(StoppingReader):
    """llama.cpp numbers no items and closes them all at the end, so this goes by kind and id."""

    dialect = NAME

    def __init__(self, request: Request) -> None:
        super().__init__(request, request.stop)
        #: The kinds of item, and the keys of calls, whose content has come as deltas.
        self._streamed: set[object] = set()
        self._keys: dict[str | None, int] = {}
        self._last_call = 0
        self._last_kind: object = None
        self._any_output = False
        self._refused = False

    def read(self, payload: bytes) -> None:
        if payload == b"[DONE]":  # from gateways; it is no part of this API, so it ends nothing
            return
        event = _decode(payload)
        if event.error:
            raise read_error(event.error)
        delta = event.delta if isinstance(event.delta, str) else ""
        match event.type:
            case "response.output_text.delta" | "response.refusal.delta":
                self._refused |= event.type == "response.refusal.delta"
                if event.logprobs:
                    self.ride_along({"logprobs": event.logprobs})
                self._heard("message")
                self.say(None, delta)
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                self._heard("reasoning")
                self.say(delta, None)
            case "response.reasoning_summary_part.added" if event.summary_index:
                self.say("\n\n", None)
            case "response.function_call_arguments.delta" if delta:
                self._heard(key := self._keys.get(event.item_id, self._last_call))
                self.calls.add(key, None, None, delta)
            case "response.output_item.added" if event.item:
                self._open(event.item)
            case "response.output_item.done" if event.item:
                self._close(event.item)
            case "response.completed" | "response.incomplete" | "response.failed" if event.response:
                self._finish(event.response, event.type.removeprefix("response."))
            case "error":
                raise read_error(json.decode(payload))
            case "":
                whole = json.decode(payload, type=_Response)
                self._finish(whole, whole.status)

    def _heard(self, what: object) -> None:
        self._streamed.add(what)
        self._any_output = True

    def _open(self, raw: Json) -> None:
        kind = raw.get("type")
        if kind == "function_call":
            self._begin_call(convert(raw, _Item))
        elif kind == "message":
            phase = convert(raw, _Item).phase
            if phase or self._last_kind == "message":
                self.ride_along({"message": present(phase=phase)})
        self._last_kind = kind

    def _begin_call(self, item: _Item) -> int:
        self.release()
        self._last_call += 1
        self._keys |= {name: self._last_call for name in (item.id, item.call_id) if name}
        self.calls.add(self._last_call, item.call_id, item.name, None)
        return self._last_call

    def _end_call(self, item: _Item) -> None:
        nameless = 0 if item.id or item.call_id else self._last_call
        key = self._keys.get(item.id) or self._keys.get(item.call_id) or nameless
        key = key or self._begin_call(item)
        self.calls.add(key, None, item.name, None if key in self._streamed else item.arguments)
        self._streamed.add(key)

    def _close(self, raw: Json) -> None:
        self._any_output = True
        kind = raw.get("type")
        if kind not in ("function_call", "message", "reasoning"):
            self.ride_along({"item": raw})
            return
        item = convert(raw, _Item)
        parts = item.content or item.summary or []
        texts = [part.text or part.refusal or "" for part in parts]
        if kind == "function_call":
            self._end_call(item)
        elif kind in self._streamed:
            self._streamed.remove(kind)
        elif kind == "reasoning":
            self.say("\n\n".join(texts), None)
        else:
            self._refused |= any(part.refusal for part in parts)
            prefill = self.request.prefill  # llama.cpp repeats it here, though not in deltas
            self.say(None, "".join(texts).removeprefix(prefill.text if prefill else ""))
        if item.encrypted_content:
            self.emit(Signature(NAME, item.encrypted_content.encode()))

    def _finish(self, response: _Response, status: str | None) -> None:
        if response.error:
            raise read_error(response.error)
        if status not in ("completed", "incomplete"):
            raise Failure(Kind.ENGINE_ERROR, f"the engine ended the answer as {status!r}")
        for item in () if self._any_output else response.output or ():
            if not self.finished:
                self._open(item)
                self._close(item)
        usage = None
        if counts := response.usage:
            read, written = counts.input_tokens_details, counts.output_tokens_details
            usage = Usage(
                counts.input_tokens,
                counts.output_tokens,
                (read and read.cached_tokens) or 0,
                (written and written.reasoning_tokens) or 0,
            )
        why = response.incomplete_details and response.incomplete_details.reason
        limit = self.request.max_tokens
        spent = usage and limit and usage.output >= limit  # Ollama and llama.cpp say "completed"
        reason: Reason = "stop"
        if self._refused or why == "content_filter":
            reason = "content_filter"
        elif why or "incomplete" in (status, response.status) or spent:
            reason = "length"
        self.conclude(reason, usage)
