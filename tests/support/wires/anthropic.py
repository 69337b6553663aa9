"""Anthropic's Messages, and its token count."""

import json

from tests.support.wires.steps import (
    End,
    Json,
    Say,
    Step,
    Think,
    Wire,
    calls_in,
    encode,
    joined,
    named,
)

REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.input - end.cached,
        "cache_read_input_tokens": end.cached,
        "output_tokens": end.output,
    }


class Messages(Wire):
    index = -1
    open = ""

    @property
    def streamed(self) -> bool:
        return self.body.get("stream") is True

    def message(self, content: list[Json], reason: str | None, usage: Json) -> Json:
        head = {"id": "msg_engine", "type": "message", "role": "assistant", "content": content}
        tail = {"stop_reason": reason, "stop_sequence": None, "usage": usage}
        return head | {"model": self.model} | tail

    def whole(self, steps: list[Step], end: End) -> Json:
        blocks: list[Json] = []
        if thinking := joined(steps, Think):
            signature = "".join(step.signature for step in steps if isinstance(step, Think))
            blocks.append({"type": "thinking", "thinking": thinking, "signature": signature})
        if text := joined(steps, Say):
            blocks.append({"type": "text", "text": text})
        for id, name, arguments in calls_in(steps):
            input = json.loads(arguments or "{}")
            blocks.append({"type": "tool_use", "id": id, "name": name, "input": input})
        return self.message(blocks, REASONS[end.reason], _usage(end))

    def start(self) -> bytes:
        # As on Ollama, the count here is a guess that `message_delta` corrects.
        message = self.message([], None, {"input_tokens": 1, "output_tokens": 0})
        return named("message_start", message=message) + named("ping")

    def close(self) -> bytes:
        was, self.open = self.open, ""
        return named("content_block_stop", index=self.index) if was else b""

    def enter(self, block: Json) -> bytes:
        if self.open == block["type"]:
            return b""
        out = self.close()
        self.index, self.open = self.index + 1, block["type"]
        return out + named("content_block_start", index=self.index, content_block=block)

    def delta(self, type: str, **fields: str) -> bytes:
        return named("content_block_delta", index=self.index, delta={"type": type, **fields})

    def say(self, text: str) -> bytes:
        return self.enter({"type": "text", "text": ""}) + self.delta("text_delta", text=text)

    def think(self, text: str, signature: str) -> bytes:
        out = self.enter({"type": "thinking", "thinking": "", "signature": ""})
        out += self.delta("thinking_delta", thinking=text)
        if signature:
            out += self.delta("signature_delta", signature=signature) + self.close()
        return out

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        out = self.enter({"type": "tool_use", "id": id, "name": name, "input": {}})
        for fragment in ("", *fragments):
            out += self.delta("input_json_delta", partial_json=fragment)
        return out + self.close()

    def end(self, end: End) -> bytes:
        usage = _usage(end)
        delta = {"stop_reason": REASONS[end.reason], "stop_sequence": None}
        return (
            self.close() + named("message_delta", delta=delta, usage=usage) + named("message_stop")
        )

    def error(self, message: str) -> bytes:
        return named("error", error={"type": "api_error", "message": message})


class Count(Wire):
    content_type = "application/json"

    def end(self, end: End) -> bytes:
        return encode({"input_tokens": end.input})

    def error(self, message: str) -> bytes:
        return encode({"type": "error", "error": {"type": "api_error", "message": message}})
