"""WebSocket messages that are one binary frame, read and written without wsproto.

Nearly all of a link's are. This refuses nothing: any other bytes go to wsproto, which judges them.
"""

import struct
from collections.abc import Iterator
from typing import Final

_FINAL: Final = 0x80
_WHOLE_BINARY: Final = _FINAL | 0x2
_CONTROL: Final = 0x8
_MASKED: Final = 0x80
_MASK_SIZE: Final = 4
#: By the length in a frame's second byte, how many more bytes hold the real one.
_LONGER: Final = {126: 2, 127: 8}


def binary_frame(message: bytes) -> bytes:
    """As a server sends it."""
    if (size := len(message)) < 126:
        return b"%c%c%b" % (_WHOLE_BINARY, size, message)
    if size < 2**16:
        return struct.pack("!BBH", _WHOLE_BINARY, 126, size) + message
    return struct.pack("!BBQ", _WHOLE_BINARY, 127, size) + message


class FrameSorter:
    """Follows a client's frames from their first byte."""

    def __init__(self) -> None:
        self._begun = b""  # of a frame's head
        self._passing = 0  # what is still to come of a frame that is wsproto's
        self._in_fragments = False

    def sort(self, data: bytes) -> Iterator[tuple[bool, bytes]]:
        """In order: True with each plain message, and False with bytes that are for wsproto."""
        data, self._begun, at = self._begun + data, b"", 0
        while left := len(data) - at:
            if not self._passing:
                short = data[at + 1] & ~_MASKED if left > 1 else 0
                if left < (head := 2 + _LONGER.get(short, 0)):
                    self._begun = data[at:]
                    return
                first, masked = data[at], data[at + 1] & _MASKED
                size = int.from_bytes(data[at + 2 : at + head]) if head > 2 else short
                whole = head + (_MASK_SIZE if masked else 0) + size
                plain = first == _WHOLE_BINARY and masked and not self._in_fragments
                if plain and whole <= left and min(size, 126) == short:
                    yield True, _unmasked(data[at + head : at + whole])
                    at += whole
                    continue
                self._passing = whole
                if not first & _CONTROL:
                    self._in_fragments = not first & _FINAL
            passed = data[at : at + self._passing]
            self._passing -= len(passed)
            at += len(passed)
            yield False, passed


def _unmasked(data: bytes) -> bytes:
    """`data` begins with its mask."""
    mask = (data[:_MASK_SIZE] * (len(data) // _MASK_SIZE + 1))[: len(data)]
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))[_MASK_SIZE:]
