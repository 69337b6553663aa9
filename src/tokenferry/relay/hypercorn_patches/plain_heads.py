"""The heads of plain HTTP/1.1 requests and their responses, read and written without h11.

A request is plain if it can be read in one way only. This refuses nothing: whatever is not plain
goes to h11, which judges it as it always has.
"""

import re
from collections.abc import Iterable
from typing import Final, NamedTuple

Headers = list[tuple[bytes, bytes]]

_NAME: Final = rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]++"
_LINES: Final = rb"(?:%b:[ -~]*+\r\n)*+" % _NAME
_REQUEST: Final = re.compile(rb"(POST|GET|DELETE|PATCH) (/[!-~]*+) HTTP/1\.1\r\n(%b)\r\n" % _LINES)
_RESPONSE_LINES: Final = re.compile(rb"(?:%b: [^\x00\n-\r]*+\r\n)*+" % _NAME)
_LONGEST_HEAD: Final = 2**14
_LONGEST_LENGTH: Final = 15
#: Each changes how a message is framed, or what follows it.
_SPECIAL: Final = frozenset([b"transfer-encoding", b"upgrade", b"expect"])


class Head(NamedTuple):
    method: bytes
    target: bytes
    headers: Headers
    #: Of the head itself, and of the body that follows.
    size: int
    body_size: int


def read_head(data: bytes) -> Head | None:
    """None unless `data` begins with the whole head of a plain request."""
    if (found := _REQUEST.match(data, 0, _LONGEST_HEAD)) is None:
        return None
    method, target, lines = found.groups()
    headers = []
    for line in lines.splitlines():
        name, _, value = line.partition(b":")
        headers.append((name.lower(), value.strip()))
    by_name = dict(headers)
    length = by_name.get(b"content-length", b"0")
    if (
        len(by_name) == len(headers)
        and b"host" in by_name
        and _SPECIAL.isdisjoint(by_name)
        and by_name.get(b"connection", b"keep-alive").lower() == b"keep-alive"
        and length.isdigit()
        and len(length) <= _LONGEST_LENGTH
    ):
        return Head(method, target, headers, found.end(), int(length))
    return None


def encoded(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


def write_head(status: int, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Raises `ValueError` for a header that would break the head, or add a line to it."""
    lines = [b"%b: %b\r\n" % (name, value.strip()) for name, value in headers]
    joined = b"".join(lines)
    if not _RESPONSE_LINES.fullmatch(joined) or joined.count(b"\n") != len(lines):
        raise ValueError("a response header is malformed")
    return b"HTTP/1.1 %d \r\n%b\r\n" % (status, joined)
