"""A form with one file, which may be too large to hold."""

from collections.abc import Callable
from typing import Final

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.http import parse_options_header
from werkzeug.sansio import multipart

from tokenferry.dialects.media.multipart import is_form
from tokenferry.turn.failure import Failure, Kind, invalid

_STEP: Final = 2**14
_MOST_PARTS: Final = 16
_LONGEST_FIELD: Final = 1024
#: How far a cut must be from a boundary's end. See `_feed_decoder`.
_MARGIN: Final = 4


class FileForm:
    """Feed it the body and then `b""`. The part named `file` goes to `write`."""

    def __init__(self, content_type: str, write: Callable[[bytes], object]) -> None:
        boundary = parse_options_header(content_type[:1024])[1].get("boundary")
        if not (is_form(content_type) and boundary):
            message = "send the file in a multipart/form-data body, as `curl -F` does"
            raise Failure(Kind.BAD_REQUEST, message)
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._write = write
        self._mark = b"--" + boundary.encode()
        self._decoder = multipart.MultipartDecoder(
            boundary.encode(), 4 * _STEP, max_parts=_MOST_PARTS
        )
        self._held = self._value = b""
        self._name = ""

    def feed(self, piece: bytes) -> None:
        try:
            self._feed_decoder(self._held + piece, last=not piece)
        except (ValueError, RequestEntityTooLarge):
            message = "the upload is cut off, or is not valid multipart/form-data"
            raise Failure(Kind.BAD_REQUEST, message) from None

    def _feed_decoder(self, data: bytes, *, last: bool) -> None:
        """Never cuts at a boundary: werkzeug 3.1.9 adds a CR to a value if fed it and one `-`."""
        start = 0
        while len(data) - start > _STEP + _MARGIN:
            end = start + _STEP
            if (found := data.find(self._mark, end - len(self._mark) - _MARGIN, end)) >= 0:
                end = found + len(self._mark) + _MARGIN
            self._decode(data[start:end])
            start = end
        self._held = data[start:]
        if last:
            self._decode(self._held)
            self._decode(None)

    def _decode(self, data: bytes | None) -> None:
        self._decoder.receive_data(data)
        while True:
            match self._decoder.next_event():
                case multipart.NeedData() | multipart.Epilogue():
                    return
                case multipart.Field() | multipart.File() as part:
                    self._begin(part)
                case multipart.Data(value) if self._name == "file":
                    self._write(value)
                case multipart.Data(value):
                    self._value += value
                    if len(self._value) > _LONGEST_FIELD:
                        raise invalid(self._name, f"is longer than {_LONGEST_FIELD} bytes")
                    self.fields[self._name] = self._value.decode(errors="replace")

    def _begin(self, part: multipart.Field | multipart.File) -> None:
        self._name, self._value = (part.name or "")[:64], b""
        if self._name == "file":
            if self.filename is not None:
                raise invalid("file", "is given twice")
            if not isinstance(part, multipart.File):
                raise invalid("file", "must be a file, as in `curl -F file=@requests.jsonl`")
            self.filename = part.filename
