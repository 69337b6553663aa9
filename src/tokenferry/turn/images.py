"""Images and files as clients send them: URLs, data URLs, and base64 in either alphabet."""

import binascii
import re
from typing import Final

from tokenferry.turn.failure import invalid
from tokenferry.turn.request import File, Image, Text

PDF: Final = "application/pdf"
_MAGIC: Final = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM"),
    "image/tiff": re.compile(rb"II\*\0|MM\0\*"),
    "image/avif": re.compile(rb"....ftypavi", re.DOTALL),
    "image/heic": re.compile(rb"....ftyp(hei|mif1)", re.DOTALL),
}
_ALPHABET: Final = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_TO_STANDARD: Final = bytes.maketrans(b"-_", b"+/")
_DATA_URL: Final = re.compile(r"data:([\w.+/-]{0,100})[^,]{0,200};base64,", re.IGNORECASE)
_SCHEME: Final = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,30}:")


def read_image(source: str, field: str, media_type: str | None = None) -> Image:
    """The bytes decide the type where they can, because clients often mislabel it."""
    if head := _DATA_URL.match(source):
        media_type, source = head[1], source[head.end() :]
    elif source[:5].lower() == "data:":
        raise invalid(field, "is a data URL that is not base64")
    elif _SCHEME.match(source):
        return Image(media_type or "", url=source)

    data = _standard_base64(source, field)
    start = binascii.a2b_base64(data[:24])
    sniffed = next((name for name, magic in _MAGIC.items() if magic.match(start)), None)
    if not (media_type := sniffed or media_type):
        raise invalid(field, f"is not an image of a known type ({', '.join(_MAGIC)})")
    return Image(media_type.lower(), data.decode())


def read_plain_text(source: str, field: str, media_type: str = "") -> str | None:
    """An attached file's text, or None if it is of another kind."""
    if head := _DATA_URL.match(source):
        media_type, source = head[1], source[head.end() :]
    if not media_type.lower().startswith(("text/", "application/json")):
        return None
    data = binascii.a2b_base64(_standard_base64(source, field)) if source else b""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def read_file(source: str, field: str, media_type: str = "", name: str = "") -> Text | File:
    """An attached file. One that holds text becomes text, which every engine takes."""
    if (text := read_plain_text(source, field, media_type)) is not None:
        return Text(f"{name}\n\n{text}" if name else text)
    if head := _DATA_URL.match(source):
        media_type, source = head[1], source[head.end() :]
    data = _standard_base64(source, field).decode()
    if not media_type and data.startswith("JVBERi0"):  # "%PDF-"
        media_type = PDF
    return File(field, media_type.lower(), data, name)


def _standard_base64(source: str, field: str) -> bytes:
    data = source.encode().translate(_TO_STANDARD, b" \t\r\n").rstrip(b"=")
    if not data or len(data) % 4 == 1 or data.translate(None, _ALPHABET):
        raise invalid(field, "is neither a URL nor base64")
    return data + b"=" * (-len(data) % 4)


def file_name(file: File) -> str:
    """OpenAI's API refuses a file without one."""
    return file.name or ("document.pdf" if file.media_type == PDF else "file")


def data_url(file: File) -> str:
    return f"data:{file.media_type or 'application/octet-stream'};base64,{file.data}"


def image_url(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{image.data}"
