"""Token counts from an engine's own route."""

from typing import ClassVar

from msgspec import convert, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.framing import WholeBody
from tokenferry.dialects.reader import Reader
from tokenferry.turn.events import Count, Usage
from tokenferry.turn.request import Json


class CountReader(Reader):
    framing = WholeBody
    field: ClassVar[str]

    def read(self, payload: bytes) -> None:
        reply = json.decode(payload, type=Json)
        if reply.get("error"):
            raise read_error(reply)
        self.finish("stop", Usage(convert(reply.get(self.field), Count)))
