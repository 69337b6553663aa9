"""Engines for speech and pictures.

`StableDiffusionCpp` follows examples/server/routes_openai.cpp of leejet/stable-diffusion.cpp at
commit 0137f168.
"""

import base64
import io
import json
import struct
import time
import wave
import zlib

from werkzeug.formparser import parse_form_data

from tests.support.personas import Bare


def png(width=8, height=8, shade=0):
    def chunk(name, data):
        return struct.pack(">I4s", len(data), name) + data + zlib.crc32(name + data).to_bytes(4)

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    rows = zlib.compress((b"\0" + bytes([shade]) * width) * height)
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def wav(frames=bytes(32000), rate=16000):
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(frames)
    return out.getvalue()


def form_of(received):
    """The text fields of an upload, and its files."""
    environ = {
        "wsgi.input": io.BytesIO(received.raw),
        "REQUEST_METHOD": "POST",
        "CONTENT_TYPE": received.headers["content-type"],
        "CONTENT_LENGTH": str(len(received.raw)),
    }
    return parse_form_data(environ, lambda *_, **__: io.BytesIO())[1:]


class Routes(Bare):
    """A plain engine with the given routes: by path, a reply or a function that gives one."""

    streams = {}

    def __init__(self, engine, routes):
        super().__init__(engine)
        self.routes = routes

    def reply(self, received):
        if (reply := self.routes.get(received.path)) is None:
            return super().reply(received) if received.method == "GET" else self.no_route(received)
        return reply(received) if callable(reply) else reply


class StableDiffusionCpp(Bare):
    """Its pictures are grey PNGs of the size asked for, whatever the `output_format`."""

    streams = {}

    def reply(self, received):
        match received.method, received.path:
            case "GET", "/v1/models":
                return 200, {
                    "data": [{"id": "sd-cpp-local", "object": "model", "owned_by": "local"}]
                }
            case "POST", "/v1/images/generations":
                return self._generate(received)
            case "POST", "/v1/images/edits":
                return self._edit(received)
        return 404, b""

    def _generate(self, received):
        fields = json.loads(received.raw)
        kinds = {"prompt": str, "n": int, "size": str, "output_format": str}
        if any(type(fields.get(name, kind())) is not kind for name, kind in kinds.items()):
            return 500, {"error": "server_error", "message": "[json.exception.type_error.302]"}
        return self._draw(fields, ("png", "jpeg", "webp"))

    def _edit(self, received):
        if not received.headers["content-type"].startswith("multipart/form-data"):
            return 400, {"error": "Content-Type must be multipart/form-data"}
        fields, files = form_of(received)
        if fields.get("prompt") and not files.keys() & {"image", "image[]"}:
            return 400, {"error": "at least one image[] required"}
        return self._draw(fields, ("png", "jpeg"))

    def _draw(self, fields, formats):
        if not fields.get("prompt"):
            return 400, {"error": "prompt required"}
        if (output_format := fields.get("output_format", "png")) not in formats:
            return 400, {"error": f"invalid output_format, must be one of [{', '.join(formats)}]"}
        try:
            width, height = map(int, fields.get("size", "").split("x"))
        except ValueError:
            width = height = 512
        if width <= 0 or height <= 0:
            return 400, {"error": "invalid params"}
        pictures = (png(width, height, shade) for shade in range(max(int(fields.get("n", 1)), 1)))
        data = [{"b64_json": base64.b64encode(each).decode()} for each in pictures]
        return 200, {"created": int(time.time()), "data": data, "output_format": output_format}
