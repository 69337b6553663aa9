"""An engine's bytes cut into payloads, however the network divided them."""

import codecs
from typing import Final

from tokenferry.turn.failure import Failure, Kind

MAX_PAYLOAD: Final = 64 * 2**20


def _check(size: int) -> None:
    if size > MAX_PAYLOAD:
        raise Failure(Kind.ENGINE_ERROR, "the engine sent a single event of more than 64 MiB")


class Lines:
    """NDJSON. Bytes are split, not text, since U+2028 and U+0085 are legal inside JSON strings."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = False

    def _lines(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        tail = lines.pop() if data and data[-1] not in b"\r\n" else b""
        if lines and self._rest:
            lines[0] = bytes(self._rest + lines[0])
            self._rest.clear()
        if tail:
            self._rest += tail
            _check(len(self._rest))
        return lines

    def feed(self, data: bytes) -> list[bytes]:
        return [line for line in self._lines(data) if line and not line.isspace()]

    def lone_payload(self, data: bytes) -> bytes | None:
        """The payload, if `data` is exactly one and `feed` would make no other use of it."""
        whole = data.find(b"\n") == len(data) - 1 and data[:1] == b"{" and 13 not in data  # no CR
        return data[:-1] if whole and not (self._rest or self._after_cr) else None

    def end(self) -> list[bytes]:
        """What the stream's last bytes held, if they lacked a terminator."""
        return self.feed(b"\n\n\n")


class ServerSentEvents(Lines):
    """Yields each event's data. Every API here repeats the event's name inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []
        self._size = 0
        self._bare = False

    def lone_payload(self, data: bytes) -> bytes | None:
        alone = data.find(b"\n") == len(data) - 2 and not (self._data or self._rest)
        if alone and data[:7] == b"data: {" and data[-3:] == b"}\n\n" and 13 not in data:  # no CR
            return None if self._after_cr else data[6:-2]
        return None

    def feed(self, data: bytes) -> list[bytes]:
        payloads = []
        for line in self._lines(data):
            if not line:
                if self._data:
                    if payload := b"\n".join(self._data).strip():
                        payloads.append(payload)
                    self._data, self._size, self._bare = [], 0, False
            elif line.startswith((b"data:", codecs.BOM_UTF8 + b"data:")):
                self._data.append(line.partition(b":")[2])
                self._size += len(line)
                _check(self._size)
            elif line.startswith(b"error:"):  # older llama.cpp
                payloads.append(b'{"error":%b}' % line[6:])
            elif self._bare or line.startswith(b"{"):  # Gemini breaks off with an unframed error
                self._bare = True
                self._data.append(line)
                self._size += len(line)
                _check(self._size)
        return payloads


class WholeBody(Lines):
    def lone_payload(self, data: bytes) -> None:
        return None

    def feed(self, data: bytes) -> list[bytes]:
        self._rest += data
        _check(len(self._rest) // 8)  # a full batch of embeddings is one body
        return []

    def end(self) -> list[bytes]:
        return [bytes(self._rest)]
