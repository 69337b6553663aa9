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
#: Python's `mimetypes` and browsers have other names for it, which the APIs do not know.
_WAV: Final = re.compile(r"audio/(x-|vnd\.)?wave?(;|$)", re.IGNORECASE)
_STEP: Final = 2**17
_NOT_BASE64: Final = "is neither a URL nor base64"
_SCHEME: Final = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,30}:")


def image_type(data: bytes | memoryview) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(data)), None)


def read_image(source: str, field: str, media_type: str | None = None) -> Image:
    """The bytes decide the type where they can, because clients often mislabel it."""
    if head := _DATA_URL.match(source):
        media_type = head[1]
    elif source[:5].lower() == "data:":
        raise invalid(field, "is a data URL that is not base64")
    elif _SCHEME.match(source):
        return Image(media_type or "", url=source)

    data = _standard_base64(source, head.end() if head else 0, field)
    sniffed = image_type(binascii.a2b_base64(data[:24]))
    if not (media_type := sniffed or media_type):
        raise invalid(field, f"is not an image of a known type ({', '.join(_MAGIC)})")
    return Image(media_type.lower(), data)


def read_plain_text(source: str, field: str, media_type: str = "") -> str | None:
    """An attached file's text, or None if it is of another kind."""
    if head := _DATA_URL.match(source):
        media_type = head[1]
    if not media_type.lower().startswith(("text/", "application/json")):
        return None
    start = head.end() if head else 0
    data = binascii.a2b_base64(
        _standard_base64(source, start, field) if start < len(source) else ""
    )
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def read_file(source: str, field: str, media_type: str = "", name: str = "") -> Text | File:
    """An attached file. One that holds text becomes text, which every engine takes."""
    if (text := read_plain_text(source, field, media_type)) is not None:
        return Text(f"{name}\n\n{text}" if name else text)
    if head := _DATA_URL.match(source):
        media_type = head[1]
    data = _standard_base64(source, head.end() if head else 0, field)
    if not media_type and data.startswith("JVBERi0"):  # "%PDF-"
        media_type = PDF
    return File(field, "audio/wav" if _WAV.match(media_type) else media_type.lower(), data, name)


def _standard_base64(source: str, start: int, field: str) -> str:
    """Of `source[start:]`. It goes in steps, since one long call would stall every stream."""
    data, padded = "", False
    for at in range(start, len(source), _STEP):
        step = source[at : at + _STEP].encode().translate(_TO_STANDARD, b" \t\r\n")
        digits = step.rstrip(b"=")
        if digits and (padded or digits.translate(None, _ALPHABET)):
            raise invalid(field, _NOT_BASE64)
        padded |= len(digits) < len(step)
        if at + _STEP >= len(source):
            digits += b"=" * (-(len(data) + len(digits)) % 4)
        data += digits.decode()  # CPython grows it in place
    if not data or data.endswith("==="):
        raise invalid(field, _NOT_BASE64)
    return data


def file_name(file: File) -> str:
    """OpenAI's API refuses a file without one."""
    return file.name or ("document.pdf" if file.media_type == PDF else "file")


def data_url(file: File) -> str:
    return f"data:{file.media_type or 'application/octet-stream'};base64,{file.data}"


def image_url(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{image.data}"
