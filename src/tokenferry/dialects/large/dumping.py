"""Writing large JSON in pieces."""

import io
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final

from msgspec import json

from tokenferry.dialects.large.census import STEP

#: Set while a large request or reply is handled. Measuring a value costs more than writing it.
in_steps: Final = ContextVar("in_steps", default=False)

_encode: Final = json.Encoder().encode
_SHORT: Final = frozenset({int, float, bool, type(None)})
_ITEMS_AT_ONCE: Final = 4096


def dump(value: object) -> bytes:
    """The same bytes as `wire.dumps`, for a value that may be as large as a whole body."""
    if not in_steps.get():
        return _encode(value)
    out = io.BytesIO()  # it grows in place
    _write(value, out.write)
    return out.getvalue()


def _write(value: Any, write: Callable[[Any], object]) -> None:
    kind = type(value)
    if kind is dict and value:
        before = b"{"
        for name, inner in value.items():
            write(before + _encode({name: 0})[1:-2])
            _write(inner, write)
            before = b","
        write(b"}")
    elif (kind is list or kind is tuple) and value:
        before = b"["
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = value[start : start + _ITEMS_AT_ONCE]
            if _SHORT.issuperset(map(type, items)):
                write(before + _encode(items)[1:-1])
                before = b","
                continue
            for item in items:
                write(before)
                _write(item, write)
                before = b","
        write(b"]")
    elif kind is str and len(value) > STEP:
        write(b'"')
        for start in range(0, len(value), STEP):
            write(_encode(value[start : start + STEP])[1:-1])
        write(b'"')
    else:
        write(_encode(value))
