"""One structured line per event, on stderr. Prompts and secrets never go in."""

import logging
import traceback
from typing import Literal

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from tokenferry.runtime import console

Level = Literal["debug", "info", "warning", "error"]
Style = Literal["text", "json"]

log: FilteringBoundLogger = structlog.get_logger()


def describe(error: BaseException) -> str:
    """An exception's type and place, without its message, which may quote a prompt."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = (
        f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}" for frame in frames
    )
    return f"{type(error).__name__} at {' > '.join(places)}"


def _text(_logger: object, _method: str, fields: EventDict) -> str:
    head = f"{fields.pop('time')} {fields.pop('level'):<7} {fields.pop('event')}"
    # `repr` escapes whatever could start a line or move a cursor.
    return " ".join([head, *(f"{k}={v!r}" for k, v in fields.items() if v is not None)])


class _Stderr:
    def msg(self, line: str) -> None:
        console.write_error(f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = msg


def _tell_lost(stream: str, lines: int) -> None:
    log.error("output could not be written, and was lost", stream=stream, lines=lines)


def never_block() -> None:
    """For a process that serves: a stalled or full log or terminal loses lines, never answers."""
    console.never_block(_tell_lost)


def configure(level: Level, style: Style) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%Y-%m-%dT%H:%M:%SZ", key="time"),
            structlog.processors.JSONRenderer() if style == "json" else _text,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
