"""Go reads a field's name in any case, so `Model` would slip past a check on `model`."""

from typing import Final

from tokenferry.dialects.wire import objects
from tokenferry.turn.request import Json, Request

#: Fields that relay or worker judge or set, in a body or in its messages and their parts.
_JUDGED: Final = frozenset(
    "model messages input prompt system instructions tools n stream store max_tokens n_predict"
    " max_completion_tokens max_output_tokens chat_template chat_template_kwargs mcp_servers"
    " web_search_options previous_response_id conversation background container query documents"
    " role content output type source url image_url file file_id file_url".split()
)
_IN_BODY: Final = ("messages", "input", "system")
_IN_MESSAGE: Final = ("content", "output", "image_url", "source", "file")


def remove_twins(fields: Json, request: Request, holders: tuple[str, ...] = _IN_BODY) -> None:
    """Take out the other spellings of judged fields. Unknown fields stay as they are."""
    for name in [name for name in fields if name not in _JUDGED and name.casefold() in _JUDGED]:
        del fields[name]
        request.dropped.append(name)
    for holder in holders:
        held = fields.get(holder)
        for inner in [held] if isinstance(held, dict) else objects(held):
            remove_twins(inner, request, _IN_MESSAGE)
