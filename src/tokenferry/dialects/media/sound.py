"""What a recording's first bytes say about it."""

import math
import re
import struct
from typing import Final, NamedTuple

#: Enough to tell any container below.
HEAD: Final = 12
_MOST_CHUNKS: Final = 64
#: Integers, floats, A-law, mu-law, and the extensible form of those.
_UNCOMPRESSED: Final = (1, 3, 6, 7, 0xFFFE)


class Container(NamedTuple):
    #: As `response_format` spells it.
    name: str
    media_type: str
    magic: bytes
    #: A low rate for speech, in bits a second, so that an estimate from it is seldom too short.
    low_rate: int


_LOWEST_RATE: Final = 12_000
_CONTAINERS: Final = (
    Container("wav", "audio/wav", rb"(RIFF|RF64)....WAVE", _LOWEST_RATE),
    Container("flac", "audio/flac", rb"fLaC", 64_000),
    Container("opus", "audio/ogg", rb"OggS", _LOWEST_RATE),
    Container("webm", "audio/webm", rb"\x1a\x45\xdf\xa3", _LOWEST_RATE),
    Container("aac", "audio/mp4", rb"....ftyp", 24_000),
    Container("aiff", "audio/aiff", rb"FORM....AIF", 64_000),
    Container("aac", "audio/aac", rb"\xff[\xf0\xf1\xf8\xf9]", 24_000),
    Container("mp3", "audio/mpeg", rb"ID3|\xff[\xe0-\xff]", 32_000),
)
_PCM: Final = Container("pcm", "audio/pcm", b"", 384_000)


def container_of(data: bytes | memoryview, asked: str | None = None) -> Container | None:
    """`asked` is the format that was asked for. Bare samples have no mark of their own."""
    head = bytes(data[:HEAD])
    if asked == _PCM.name and head.startswith(b"\xff"):  # a sample, which looks like an MP3 frame
        return _PCM
    found = (each for each in _CONTAINERS if re.match(each.magic, head, re.DOTALL))
    return next(found, _PCM if asked == _PCM.name else None)


def seconds_of(data: memoryview) -> int:
    """Rounded up. It is exact for an uncompressed WAV, and otherwise meant to be too high."""
    container = container_of(data)
    exact = _wav_seconds(data) if container and container.name == "wav" else None
    estimate = 8 * len(data) / (container.low_rate if container else _LOWEST_RATE)
    return max(math.ceil(estimate if exact is None else exact), 1)


def _wav_seconds(data: memoryview) -> float | None:
    at, bytes_per_second = HEAD, 0
    try:
        for _ in range(_MOST_CHUNKS):
            name, size = struct.unpack_from("<4sI", data, at)
            at += 8
            if name == b"fmt ":
                # The header states a byte rate too, but decoders go by these.
                coding, channels, rate, bits = struct.unpack_from("<HHI6xH", data, at)
                bytes_per_second = channels * rate * bits // 8 * (coding in _UNCOMPRESSED)
            elif name == b"data" and bytes_per_second:
                rest = len(data) - at  # a recorder that streams leaves the size at 0, or at 4 GiB
                return float(min(size or rest, rest) / bytes_per_second)
            at += size + size % 2
    except struct.error:
        pass
    return None
