"""What the requests for speech and pictures have in common."""

from typing import Final, NamedTuple

from tokenferry.dialects.wire import note_fetches
from tokenferry.turn.failure import invalid
from tokenferry.turn.request import Json, Request

JSON: Final = "application/json"
EVENT_STREAM: Final = "text/event-stream; charset=utf-8"
#: These hold words for the model, even if the words begin with a URL.
_WORDS: Final = ("prompt", "negative_prompt", "input", "instructions")
#: Routing, billing and guards go by these. Engines written in Go would take `Model` for `model`.
_EXACT: Final = ("model", "n", "input", "prompt", "file", "voice")


class Body(NamedTuple):
    """A whole reply."""

    content_type: str
    data: bytes


def check_fields(request: Request, body: Json) -> None:
    """Note the fields that point an engine at a URL or a file."""
    for name, value in body.items():
        if name not in _EXACT and name.casefold() in _EXACT:
            raise invalid(name, f"must be spelt `{name.casefold()}`")
        note_fetches(request, name, {name: value}, _WORDS)
