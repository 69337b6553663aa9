"""Ollama's native streams."""

import json

from tests.support.wires.steps import End, Json, Wire, encode, scored


class Generate(Wire):
    content_type = "application/x-ndjson"

    def content(self, text: str = "", **more: object) -> Json:
        return {"response": text, **more}

    def line(self, content: Json, **more: object) -> bytes:
        head = {"model": self.model, "created_at": "2025-01-02T03:04:05.123456789Z"}
        return encode(head | content | {"done": False} | more) + b"\n"

    def say(self, text: str) -> bytes:
        return self.line(self.content(text))

    def say_scored(self, text: str, logprob: float) -> bytes:
        return self.line(self.content(text), logprobs=[scored(text, logprob)])

    def think(self, text: str, signature: str) -> bytes:
        return self.line(self.content(thinking=text))

    def end(self, end: End) -> bytes:
        return self.line(
            self.content(),
            done=True,
            done_reason="length" if end.reason == "length" else "stop",
            total_duration=9_000_000,
            load_duration=1_000_000,
            prompt_eval_count=end.input,
            prompt_eval_duration=3_000_000,
            eval_count=end.output,
            eval_duration=5_000_000,
        )

    def error(self, message: str) -> bytes:
        return encode({"error": message}) + b"\n"


class Chat(Generate):
    def content(self, text: str = "", **more: object) -> Json:
        return {"message": {"role": "assistant", "content": text, **more}}

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        try:
            arguments = json.loads("".join(fragments) or "{}")
        except ValueError:
            return b""  # a call cut by the token limit vanishes
        function = {"index": self.calls - 1, "name": name, "arguments": arguments}
        return self.line(self.content(tool_calls=[{"id": id, "function": function}]))
