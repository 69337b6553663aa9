"""Gemini's SSE stream, and its token count."""

import json

from tests.support.wires.steps import End, Json, Wire, encode


def _error(message: str) -> Json:
    return {"error": {"code": 500, "message": message, "status": "INTERNAL"}}


class Generate(Wire):
    #: Gemini puts a signature on the first part after the thinking.
    signature = ""

    def chunk(self, part: Json, usage: Json | None = None, **more: str) -> bytes:
        if self.signature and not part.get("thought"):
            part["thoughtSignature"], self.signature = self.signature, ""
        candidate = {"content": {"parts": [part], "role": "model"}, **more, "index": 0}
        chunk = {
            "candidates": [candidate],
            "usageMetadata": usage or {"promptTokenCount": 1, "totalTokenCount": 1},
            "modelVersion": "scripted",
            "responseId": "engine",
        }
        return b"data: %b\r\n\r\n" % encode(chunk)

    def say(self, text: str) -> bytes:
        return self.chunk({"text": text})

    def think(self, text: str, signature: str) -> bytes:
        self.signature = signature or self.signature
        return self.chunk({"text": text, "thought": True})

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        try:
            arguments = json.loads("".join(fragments) or "{}")
        except ValueError:
            return b""  # calls are sent whole or not at all
        return self.chunk({"functionCall": {"name": name, "args": arguments, "id": id}})

    def end(self, end: End) -> bytes:
        usage = {
            "promptTokenCount": end.input,
            "candidatesTokenCount": end.output,
            "totalTokenCount": end.input + end.output,
        } | ({"cachedContentTokenCount": end.cached} if end.cached else {})
        reason = "MAX_TOKENS" if end.reason == "length" else "STOP"
        return self.chunk({"text": ""}, usage, finishReason=reason)

    def error(self, message: str) -> bytes:
        return json.dumps(_error(message), indent=2).encode() + b"\n"  # bare, with no `data:`


class Count(Wire):
    content_type = "application/json"

    def end(self, end: End) -> bytes:
        return encode({"totalTokens": end.input})

    def error(self, message: str) -> bytes:
        return encode(_error(message))
