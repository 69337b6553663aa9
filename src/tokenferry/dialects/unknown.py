"""What stands in a conversation for the things that the vocabulary lacks."""

from typing import Any, Final

from tokenferry.dialects.wire import dumps, foreign_part, note_fetches
from tokenferry.turn.request import Content, Json, Request, Text

#: Fields that would tell a model nothing: bookkeeping, sealed state and encoded media.
_NOT_WORDS: Final = frozenset(
    "id data images audio_url encrypted_content signature fingerprint cache_control"
    " prompt_cache_breakpoint".split()
)


def as_text(value: object) -> Text:
    """An item's JSON, which a model reads well enough, without what only a server could read."""
    return Text(dumps(_words(value)).decode())


def _words(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _words(v) for k, v in value.items() if k not in _NOT_WORDS and v is not None}
    if isinstance(value, list):
        return list(map(_words, value))
    encoded = isinstance(value, str) and len(value) > 200 and value.startswith("data:")
    return "(left out)" if encoded else value


def unknown_part(request: Request, field: str, part: Json) -> Content:
    """A part of a message whose type is not known. If it has a text, that is carried."""
    if not (isinstance(text := part.get("text"), str) and text):
        return foreign_part(request, field, part)
    note_fetches(request, field, part, ())
    request.hints.append(f"{field}.type")
    return Text(text)
