"""Reading large JSON in pieces.

The text is cut just after a value. A piece is made valid JSON by reopening the arrays and objects
that it begins in and closing those that it ends in. msgspec reads and checks that, and what it
gives is joined to the rest. With M for a mark, `{"a":[1,2,3]}` may be read as

    [null,{"a":[1,2,M],M:0},M]   and   [{"<M":[null,3]},M]

The outermost array is ours, so that something is always open.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any, Final

from msgspec import DecodeError

from tokenferry.dialects.large.census import (
    MAX_DEPTH,
    MAX_NON_NUMBERS,
    STEP,
    Census,
    OverLimit,
    step_from,
    structure_of,
)

Decode = Callable[[bytes], Any]

#: Only a string that is a value can be cut in two. Anything else has to fit in this.
_LONGEST_UNCUT: Final = 2**20
#: Nobody can guess it, so no text holds it.
_MARK: Final = secrets.token_hex(12)
_QUOTED_MARK: Final = b'"%b"' % _MARK.encode()
_CONTINUED: Final = f"<{_MARK}"
_REOPEN: Final = {ord("["): b"[", ord("{"): b'{"%b":' % _CONTINUED.encode()}
_CLOSE: Final = {ord("["): b",%b]" % _QUOTED_MARK, ord("{"): b",%b:0}" % _QUOTED_MARK}
_HALF_A_PAIR: Final = re.compile(rb"\\ud[89ab]..", re.IGNORECASE)
_POSITION: Final = re.compile(r"(?<=\(byte )\d+")


def load(text: bytes, decode: Decode, most_non_numbers: int = MAX_NON_NUMBERS) -> Any:
    """What `decode(text)` gives. Also raises `OverLimit`, and `RecursionError` for deep nesting."""
    census, at = Census(most_non_numbers), 0
    outermost: list[Any] = []
    # What is open at `at`, outermost first.
    brackets, containers = b"[", [outermost]
    while True:
        end, step, string_follows = _next_piece(text, at, brackets)
        structure, quotes = structure_of(step)
        census.count(structure, quotes)
        head = b"".join(_REOPEN[each] for each in brackets) + (b"null" if at else b"null,")
        last = end == len(text)
        brackets = b"[" if last else _left_open(brackets + structure)
        tail = _QUOTED_MARK * string_follows + b"".join(_CLOSE[each] for each in brackets[::-1])
        piece = _decode_at(at - len(head), head + text[at:end] + tail, decode)
        left_open = _unmark(piece, len(brackets))
        if string_follows:
            string, end = _load_string(text, end, decode)
            _replace_mark(left_open[-1], string)
        containers, at = _join(containers, left_open), end
        if last:
            if len(outermost) > 1:
                raise DecodeError("JSON is malformed: trailing characters")
            return outermost[0]


def _next_piece(text: bytes, at: int, brackets: bytes) -> tuple[int, bytes, bool]:
    """Where it ends, its bytes as `step_from` gives them, and whether a long string follows it."""
    for size in (STEP, _LONGEST_UNCUT):
        step = step_from(text, at, size)
        if at + len(step) == len(text):
            return len(text), step, False
        parts, start = step.split(b'"'), len(step) + 1
        for index in reversed(range(len(parts))):  # the even ones are outside strings
            start -= len(parts[index]) + 1
            if index % 2 == 0 and (comma := parts[index].rfind(b",")) >= 0 and start + comma:
                return at + start + comma, step[: start + comma], False
        if len(parts) % 2 == 0:
            step = step[: step.rindex(b'"')]
            in_array = _left_open(brackets + structure_of(step)[0]).endswith(b"[")
            if in_array or step.rstrip().endswith(b":"):
                return at + len(step), step, True
    raise OverLimit("a name, a number or a run of spaces longer than 1 MiB")


def _left_open(structure: bytes) -> bytes:
    brackets = structure.replace(b",", b"")
    for _ in range(MAX_DEPTH + 1):
        if (fewer := brackets.replace(b"[]", b"").replace(b"{}", b"")) == brackets:
            if not brackets or brackets.strip(b"[{"):
                raise DecodeError("JSON is malformed: a bracket closes nothing")
            if len(brackets) <= MAX_DEPTH + 1:
                return brackets
        brackets = fewer
    raise RecursionError


def _decode_at(offset: int, piece: bytes, decode: Decode) -> Any:
    try:
        return decode(piece)
    except DecodeError as error:
        said = _POSITION.sub(lambda found: str(int(found[0]) + offset), str(error))
        raise DecodeError(said) from None


def _unmark(piece: Any, depth: int) -> list[Any]:
    """Take out the closing marks. Returns the containers that had them, outermost first."""
    marked = []
    while True:
        marked.append(piece)
        del piece[-1 if type(piece) is list else _MARK]
        if len(marked) == depth:
            return marked
        # The value that was written last is not an object's last if its name came before too.
        values = reversed(piece if type(piece) is list else piece.values())
        piece = next(filter(_is_marked, values))


def _is_marked(value: Any) -> bool:
    return value[-1:] == [_MARK] if type(value) is list else type(value) is dict and _MARK in value


def _replace_mark(container: Any, string: str) -> None:
    if type(container) is list:
        container[-1] = string
    else:
        container[next(name for name in reversed(container) if container[name] == _MARK)] = string


def _join(containers: list[Any], left_open: list[Any]) -> list[Any]:
    """Add a piece to the containers that it began in. Returns those that it ends in."""
    part, still_open = left_open[0], left_open.copy()
    for level, container in enumerate(containers):
        if level < len(left_open) and left_open[level] is part:
            still_open[level] = container
        if type(container) is list:
            inner = part.pop(0)
            container.extend(part)
        else:
            inner = part.pop(_CONTINUED)
            container.update(part)
        part = inner
    return still_open


def _load_string(text: bytes, quote: int, decode: Decode) -> tuple[str, int]:
    """The string that opens at `quote`, and where it has ended."""
    string, at = "", quote + 1
    while True:
        step = step_from(text, at, STEP)
        closing = step.find(b'"')
        if closing < 0 and at + len(step) == len(text):
            raise DecodeError("Input data was truncated")
        end = at + (closing if closing >= 0 else _between_characters(step))
        # CPython grows it in place, where a join would copy it all in one call.
        string += _decode_at(at - 1, b'"%b"' % text[at:end], decode)
        if closing >= 0:
            return string, end + 1
        at = end


def _between_characters(step: bytes) -> int:
    """A place near the end of part of a string that is inside no character, escape or pair."""
    end = len(step)
    for back in (1, 2, 3):
        if step[-back] >= 0xC0:  # the first byte of several
            end = len(step) - back
    if (escape := step.rfind(b"\\", end - 6, end)) >= 0:
        end = escape
    return end - 6 if _HALF_A_PAIR.fullmatch(step, end - 6, end) else end
