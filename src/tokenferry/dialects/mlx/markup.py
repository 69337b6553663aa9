"""A model's tagged text, split into thinking, answer and tool calls."""

from enum import Enum, auto
from typing import Final

from tokenferry.dialects.stops import Scanner
from tokenferry.dialects.wire import arguments_text, object_arguments
from tokenferry.turn.request import Request, Text, Thinking, ToolCall

_THINK: Final = "<think>"
_THINK_END: Final = "</think>"
_CALL: Final = "<tool_call>"
_CALL_END: Final = "</tool_call>"

Piece = Text | Thinking | ToolCall


class _Place(Enum):
    START = auto()  # only here does <think> count; later it is a word like any other
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


class Markup:
    def __init__(self, request: Request, prompt: str) -> None:
        self._ends = {
            _Place.START: [],
            _Place.THINKING: [_THINK_END],
            _Place.TEXT: [_CALL] if request.offered_tools() else [],
            _Place.CALL: [_CALL_END],
        }
        self._kept = ""  # the start while it is undecided, or a call until it is whole
        prefill = request.prefill.text if request.prefill else ""
        if request.prompt is not None:
            self._ends[_Place.TEXT] = []
            self._enter(_Place.TEXT)
        elif prefill:
            inside = prefill.lstrip().startswith(_THINK) and _THINK_END not in prefill
            self._enter(_Place.THINKING if inside else _Place.TEXT)
        elif prompt.rstrip().endswith(_THINK):
            self._enter(_Place.THINKING, after_tag=True)
        else:
            self._enter(_Place.START)

    def _enter(self, place: _Place, *, after_tag: bool = False) -> None:
        self._place, self._scanner = place, Scanner(self._ends[place])
        self._after_tag = after_tag  # the space that follows a tag belongs to it

    def feed(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        while text := text.lstrip() if self._after_tag else text:
            self._after_tag = False
            if self._place is _Place.START:
                text = self._decide_start(text)
                continue
            before, tag, text = self._scanner.feed(text)
            if self._place is _Place.CALL:
                self._kept += before
            elif before:
                pieces.append(self._plain(before))
            if tag == _CALL:
                self._enter(_Place.CALL)
            elif tag == _CALL_END:
                call = _read_call(self._kept)
                pieces.append(call or Text(_CALL + self._kept + _CALL_END))
                self._kept = ""
                self._enter(_Place.TEXT, after_tag=call is not None)
            elif tag:
                self._enter(_Place.TEXT, after_tag=True)
        return pieces

    def end(self, *, cut: bool) -> list[Piece]:
        """What was held back. `cut`: by the token limit, so half a call is not the model's word."""
        rest = self._kept + self._scanner.held
        if self._place is not _Place.CALL:
            return [self._plain(rest)] if rest else []
        if call := _read_call(self._kept):
            return [call]
        return [] if cut else [Text(_CALL + rest)]

    def _plain(self, text: str) -> Piece:
        return Thinking(text) if self._place is _Place.THINKING else Text(text)

    def _decide_start(self, text: str) -> str:
        """Return the text that is left for the next place."""
        start, self._kept = self._kept + text, ""
        if start.lstrip().startswith(_THINK):
            self._enter(_Place.THINKING, after_tag=True)
            return start.partition(_THINK)[2]
        if _THINK.startswith(start.lstrip()):
            self._kept = start
            return ""
        self._enter(_Place.TEXT)
        return start


def _read_call(text: str) -> ToolCall | None:
    call = object_arguments(text) or {}
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if not (name and isinstance(name, str)):
        return None
    return ToolCall("", name, arguments_text(arguments))
