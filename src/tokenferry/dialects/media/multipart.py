"""Forms with files, read and written without copying the files.

A form is read into a dict, as JSON is. A value is text or an `Upload`, or a list of those if its
name is repeated.
"""

import codecs
import re
import secrets
from collections.abc import Iterator
from typing import Final

from msgspec import Struct
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from tokenferry.dialects.large.dumping import dump
from tokenferry.dialects.wire import parse_body, parsed_size
from tokenferry.turn.failure import Failure, Kind, invalid
from tokenferry.turn.request import Json

Pieces = list[bytes | memoryview]
_STEP: Final = 2**14
#: All that is not a value: boundaries, the parts' headers, a preamble. It is slow to parse.
_MOST_FRAMING: Final = 2**15
_MOST_TEXT: Final = 4 * 2**20
#: The longest header that a `Start` frame carries.
_LONGEST_TYPE: Final = 1024
_NAME: Final = re.compile(r"[\w.\[\]-]{1,64}", re.ASCII)
_MEDIA_TYPE: Final = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,64}", re.ASCII)
_UNQUOTABLE: Final = re.compile(r'["\x00-\x1f\x7f]')


class Upload(Struct):
    filename: str
    media_type: str
    data: memoryview  # of the request's body


def is_form(content_type: str) -> bool:
    return content_type[:19].lower() == "multipart/form-data"


def weigh(body: bytes) -> int:
    """The memory that a body takes once it is read, whether it is a form or JSON."""
    opening = body[:1024].removeprefix(codecs.BOM_UTF8).lstrip()[:1]
    return parsed_size(body) if opening in b'{["' else len(body)


def parse_or_json(body: bytes, content_type: str) -> Json:
    return parse(body, content_type) if is_form(content_type) else parse_body(body)


def parse(body: bytes, content_type: str) -> Json:
    if not is_form(content_type):
        message = "send the file in a multipart/form-data body, as `curl -F` does, and not as JSON"
        raise Failure(Kind.BAD_REQUEST, message)
    boundary = len(content_type) <= _LONGEST_TYPE and parse_options_header(content_type)[1]
    if not (boundary and boundary.get("boundary")):
        raise _broken("its Content-Type names no boundary")
    values: dict[str, list[str | Upload]] = {}
    text = 0
    try:
        for part, data in _parts(body, boundary["boundary"].encode()):
            if not _NAME.fullmatch(part.name or ""):
                raise _broken("a part has no name, or one that is not a plain word")
            text += len(data) * isinstance(part, multipart.Field)
            if text > _MOST_TEXT:
                raise Failure(Kind.TOO_LARGE, "the upload has over 4 MiB that is not in a file")
            values.setdefault(part.name, []).append(_value(part, data))
    except (ValueError, RequestEntityTooLarge):
        raise _broken("it is cut off, or is not valid multipart/form-data") from None
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}


def _broken(how: str) -> Failure:
    return Failure(Kind.BAD_REQUEST, f"the upload is broken: {how}")


def _value(part: multipart.Field | multipart.File, data: memoryview) -> str | Upload:
    if isinstance(part, multipart.Field):
        try:
            return str(data, "utf-8")
        except UnicodeDecodeError:
            raise invalid(part.name, "is not UTF-8 text, and has no file name") from None
    if not data:
        raise invalid(part.name, "is an empty file")
    return Upload(part.filename, part.headers.get("content-type", ""), data)


def _parts(
    body: bytes, boundary: bytes
) -> Iterator[tuple[multipart.Field | multipart.File, memoryview]]:
    """The decoder's copies are only measured, to find each value in `body` itself."""
    decoder, view = (
        multipart.MultipartDecoder(boundary, _MOST_FRAMING + 2 * _STEP),
        memoryview(body),
    )
    fed = start = size = carried = 0
    while True:
        match decoder.next_event():
            case multipart.NeedData():
                end = _next_cut(body, fed, b"--" + boundary)
                decoder.receive_data(body[fed:end] or None)
                fed = end
            case multipart.Field() | multipart.File() as part:
                start, size = fed - len(decoder.buffer), 0
                start += 2 if body.startswith(b"\r\n", start) else 1  # the blank line
                if start - carried > _MOST_FRAMING:
                    raise _broken("it has too many parts, or their headers are too long")
            case multipart.Data(data, more_data):
                size, carried = size + len(data), carried + len(data)
                if not more_data:
                    yield part, view[start : start + size]
            case multipart.Epilogue():
                return


def _next_cut(body: bytes, start: int, mark: bytes) -> int:
    """Past any boundary nearby: werkzeug 3.1.9 adds a CR to a value if it is fed `mark` and `-`."""
    end = start + _STEP
    found = body.find(mark, end - len(mark) - 4, end)
    return min(end if found < 0 else found + len(mark) + 4, len(body))


def encode(fields: Json) -> tuple[str, Pieces]:
    """A content type and a body: a form if there is a file, and otherwise JSON."""
    pairs = [(name, each) for name, value in fields.items() for each in listed(value)]
    if not any(isinstance(value, Upload) for _, value in pairs):
        return "application/json", [dump(fields)]
    boundary = secrets.token_hex(16)
    pieces: Pieces = []
    for name, value in pairs:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, Upload):
            pieces += f"{head}{_file_headers(value)}\r\n\r\n".encode(), value.data, b"\r\n"
        else:
            pieces.append(f"{head}\r\n\r\n{value}\r\n".encode())
    return f"multipart/form-data; boundary={boundary}", [*pieces, f"--{boundary}--\r\n".encode()]


def _file_headers(upload: Upload) -> str:
    """Some engines save a file under its name, so that loses its folders. It cannot end a line."""
    name = re.split(r"[/\\]", upload.filename)[-1][-200:].lstrip(".") or "file"
    name = _UNQUOTABLE.sub(lambda found: f"%{ord(found[0]):02X}", name)
    media_type = _MEDIA_TYPE.match(upload.media_type) or ["application/octet-stream"]
    return f'; filename="{name}"\r\nContent-Type: {media_type[0]}'


def listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
