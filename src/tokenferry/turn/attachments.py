"""Images and files that an engine cannot be given.

A client resends its whole history, so to refuse one that an earlier turn or a tool put there would
end the conversation for good. The model is told of the gap instead, and the client too.
"""

from collections.abc import Callable
from typing import TypeVar

from tokenferry.turn.failure import uncarried
from tokenferry.turn.request import File, Image, Part, Request, Role, Text, ToolResult

P = TypeVar("P", bound=Part)
Takes = Callable[[Image | File, Role], bool]


def leave_out(request: Request, takes: Takes) -> bool:
    """Put a note in the place of each attachment that the engine does not take.

    Returns whether there was any. Raises `Failure` for one that the user is asking about now.
    """
    for part in request.question():
        if isinstance(part, Image) and not takes(part, "user"):
            raise uncarried("images", "the model does not support them")
        if isinstance(part, File) and not takes(part, "user"):
            raise uncarried(part.field, "this model's engine takes no such attachment")
    named: list[str] = []
    for message in request.messages:
        message.parts = [_kept(part, message.role, takes, named) for part in message.parts]
    request.dropped += named
    return bool(named)


def _kept(part: P, role: Role, takes: Takes, named: list[str]) -> P | Text:
    if isinstance(part, ToolResult):
        part.parts = [_kept(inner, role, takes, named) for inner in part.parts]
    if not isinstance(part, Image | File) or takes(part, role):
        return part
    named.append(part.field if isinstance(part, File) else "images")
    what = (part.name or part.media_type or "a file") if isinstance(part, File) else "an image"
    return Text(f"[An attachment was left out, because you cannot read it: {what}]")
