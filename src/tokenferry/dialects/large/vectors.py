"""A reply of embeddings, read as it arrives."""

import re
from collections.abc import Container
from typing import Final

from msgspec import DecodeError, json

from tokenferry.dialects.framing import MAX_PAYLOAD, WholeBody
from tokenferry.dialects.large.census import STEP
from tokenferry.dialects.wire import pack_vector
from tokenferry.turn.failure import Failure, Kind

#: A string, which may not have ended yet; the start of an array of numbers; or a bracket.
_TOKEN: Final = re.compile(rb'"(?:[^"\\]++|\\.)*+(")?|(\[)\s*+(?=[-\d]|\Z)|[\[\]{}]', re.DOTALL)
_numbers: Final = json.Decoder(list[float]).decode


class VectorBody(WholeBody):
    """Once a body is large, each vector is packed as it comes, and `[its index]` takes its place.

    What is left to parse at the end is then small, and still has the reply's own shape.
    """

    def __init__(self, fields: Container[object]) -> None:
        """Any array of numbers under one of the reply's `fields` is taken for a vector."""
        super().__init__()
        #: None if the body was small, and so holds its own vectors.
        self.packed: list[bytes] | None = None
        self._fields = fields
        self._shape = bytearray()
        self._depth = self._received = 0
        self._in_field = False
        #: An unfinished token is looked at again when it has doubled, to keep the work linear.
        self._look_at = STEP

    def feed(self, data: bytes) -> list[bytes]:
        self._received += len(data)
        if self._received > 8 * MAX_PAYLOAD:
            raise Failure(Kind.ENGINE_ERROR, "the engine sent a reply of more than 512 MiB")
        self._rest += data
        if len(self._rest) > self._look_at:
            self._pack()
        return []

    def end(self) -> list[bytes]:
        if self.packed is not None:
            self._pack()
        return [bytes(self._shape + self._rest)]

    def _pack(self) -> None:
        text, at = bytes(self._rest), 0
        self.packed = packed = self.packed or []
        while token := _TOKEN.search(text, at):
            start, end = token.span()
            kept = token[0]
            if kept[:1] == b'"':
                if not token[1]:
                    break
                if self._depth == 1:
                    self._in_field = _name(kept) in self._fields
            elif token[2] and self._in_field:
                if (closing := text.find(b"]", end)) < 0:
                    break
                if (vector := _vector(text[start : closing + 1])) is None:
                    self._depth += 1
                else:
                    kept, end = b"[%d]" % len(packed), closing + 1
                    packed.append(vector)
            else:
                self._depth += -1 if kept in b"]}" else 1
            self._shape += text[at:start] + kept
            at = end
        del self._rest[:at]
        self._look_at = 2 * len(self._rest)


def _name(string: bytes) -> object:
    try:
        return json.decode(string)
    except (DecodeError, UnicodeDecodeError):  # the reader will say so
        return None


def _vector(array: bytes) -> bytes | None:
    try:
        values = _numbers(array)
    except (DecodeError, UnicodeDecodeError):
        return None
    return pack_vector(values)
