"""What an engine says beyond the vocabulary, on its way to a client of the same dialect."""

from collections.abc import Container
from typing import Final

from tokenferry.dialects.framing import MAX_PAYLOAD
from tokenferry.dialects.wire import dumps, object_arguments
from tokenferry.dialects.writer import extra_fields
from tokenferry.turn.events import Extra
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.reply import Block
from tokenferry.turn.request import Json

#: Below the size at which `Reader.ride_along` divides an extra.
_SMALL: Final = 2**18


def others(fields: Json, ours: Container[str]) -> Json:
    """The fields that are not `ours` to write. A writer must ask again: a worker may lie."""
    return {name: value for name, value in fields.items() if name not in ours}


def small(fields: Json) -> Json:
    """For the extra of a `Done`, which cannot be divided."""
    return {name: value for name, value in fields.items() if len(dumps(value)) <= _SMALL}


def packed(fields: Json) -> list[Json]:
    """Extras for something that must reach the client in one piece, such as a large image."""
    text = dumps(fields)
    return [fields] if len(text) <= _SMALL else [{"packed": text.decode()}, {"unpack": True}]


class Unpacker:
    """Undoes `packed`."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0

    def take(self, extra: Extra | Block) -> Json:
        """The extra's fields, or none if more of them must come first."""
        fields: Json | None = extra_fields(extra)
        if fields and isinstance(piece := fields.get("packed"), str):
            self._pieces.append(piece)
            self._size += len(piece)
            fields = {} if self._size <= MAX_PAYLOAD else None
        elif fields and fields.get("unpack"):
            fields = object_arguments("".join(self._pieces))
            self._pieces, self._size = [], 0
        if fields is None:
            raise Failure(Kind.ENGINE_ERROR, "the worker sent extra fields that cannot be read")
        return fields
