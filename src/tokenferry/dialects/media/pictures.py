"""Drawing and editing pictures.

On the link a picture is an `Extra` with its size and its other fields, and then its own bytes.
"""

import binascii
from collections.abc import Iterator
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Struct

from tokenferry.dialects.large.dumping import dump
from tokenferry.dialects.media.common import EVENT_STREAM, JSON, Body, check_fields
from tokenferry.dialects.media.multipart import Upload, listed
from tokenferry.dialects.wire import dumps, shaped
from tokenferry.dialects.writer import Writer, extra_fields
from tokenferry.turn.events import Event, Extra, Opaque
from tokenferry.turn.failure import Failure, Kind, invalid, uncarried
from tokenferry.turn.images import image_type, read_image
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

#: A whole number of base64's groups, either way.
_STEP: Final = 3 * 2**18
_PICTURE_FIELDS: Final = ("url", "b64_json")


class _Request(Struct):
    prompt: Annotated[str, Meta(max_length=2**16)] = ""
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=16)] | None = None
    response_format: Literal["url", "b64_json"] | None = None
    output_format: str | None = None
    stream: bool | None = None


def read(body: Json) -> Request:
    fields = shaped(body, _Request)
    if not fields.prompt.strip():
        raise invalid("prompt", "is missing or empty")
    if fields.output_format == "svg":
        raise uncarried("output_format", "an SVG can hold a script, so none is passed on")
    request = Request(operation="draw", model=fields.model or "", units=fields.n or 1)
    request.reply_options["as_url"] = fields.response_format == "url" and not fields.stream
    request.reply_options["event"] = fields.stream and "image_generation.completed"
    check_fields(request, body)
    return request


def read_edit(body: Json) -> Request:
    request = read(body)
    given = listed(body.get("image")) + listed(body.get("image[]"))
    if not (body.get("images") or any(isinstance(each, Upload) for each in given)):
        raise invalid("image", "is missing, or is not an uploaded file")
    if request.reply_options["event"]:
        request.reply_options["event"] = "image_edit.completed"
    return request


def decode(source: str) -> bytes:
    """A picture that an engine gave as base64, or as a data URL."""
    try:
        text = read_image(source, "picture").data
    except Failure:
        raise not_a_picture() from None
    return b"".join(binascii.a2b_base64(text[at : at + _STEP]) for at in range(0, len(text), _STEP))


def not_a_picture() -> Failure:
    return Failure(Kind.ENGINE_ERROR, "the engine's reply is not a picture of a known type")


def events_of(dialect: str, entry: Json, picture: bytes) -> list[Event]:
    """`entry` is one of the `data` in an engine's reply."""
    if not image_type(picture):
        raise not_a_picture()
    fields = _without_pictures(entry)
    return [Extra(dialect, dumps({"size": len(picture), "fields": fields})), Opaque(picture)]


def _without_pictures(entry: Json) -> Json:
    return {name: value for name, value in entry.items() if name not in _PICTURE_FIELDS}


class _Heading(Struct):
    size: Annotated[int, Meta(ge=1)]
    fields: Json


class PictureWriter(Writer):
    """A stream is sent whole as well: it holds one event for each finished picture."""

    def whole(self, reply: Reply) -> Body:
        about, entries = extra_fields(reply.done.extra), list(self._entries(reply))
        if not entries:
            raise not_a_picture()
        if event := self.options["event"]:
            shared = {"created_at": about.pop("created", int(self.created)), **about, "type": event}
            lines = (
                b"event: %b\ndata: %b\n\n" % (event.encode(), dump(shared | e)) for e in entries
            )
            return Body(EVENT_STREAM, b"".join(lines))
        return Body(JSON, dump({"created": int(self.created), **about, "data": entries}))

    def _entries(self, reply: Reply) -> Iterator[Json]:
        rest = memoryview(b"".join(reply.opaque))
        for block in reply.blocks:
            try:
                heading = msgspec.convert(extra_fields(block), _Heading)
            except msgspec.ValidationError:
                raise not_a_picture() from None
            picture, rest = rest[: heading.size], rest[heading.size :]
            if len(picture) < heading.size or not (media_type := image_type(picture)):
                raise not_a_picture()
            as_url = self.options["as_url"]
            pieces = [b'"data:%b;base64,' % media_type.encode() if as_url else b'"']
            for at in range(0, len(picture), _STEP):
                pieces.append(binascii.b2a_base64(picture[at : at + _STEP], newline=False))
            text = msgspec.Raw(b"".join([*pieces, b'"']))
            yield _without_pictures(heading.fields) | {"url" if as_url else "b64_json": text}
