"""Chat and text completions as llama-server streams them."""

from tests.support.wires.steps import End, Json, Wire, data


class Completions(Wire):
    object = "text_completion"

    def envelope(self, choices: list[Json], **more: Json) -> bytes:
        head = {"created": 1700000000, "id": "chatcmpl-engine", "model": self.model}
        tail = {"system_fingerprint": "b1-scripted", "object": self.object}
        return data({"choices": choices, **head, **tail, **more})

    def content(self, text: str) -> Json:
        return {"text": text, "logprobs": None}

    def chunk(self, content: Json, reason: str | None = None) -> bytes:
        return self.envelope([{"finish_reason": reason, "index": 0, **content}])

    def say(self, text: str) -> bytes:
        return self.chunk(self.content(text))

    def end(self, end: End) -> bytes:
        out = self.chunk(self.content(""), end.reason)
        if (self.body.get("stream_options") or {}).get("include_usage"):
            usage = {
                "completion_tokens": end.output,
                "prompt_tokens": end.input,
                "total_tokens": end.input + end.output,
                "prompt_tokens_details": {"cached_tokens": end.cached},
            }
            timings = {"cache_n": end.cached, "predicted_n": end.output}
            out += self.envelope([], usage=usage, timings=timings)
        return out + b"data: [DONE]\n\n"

    def error(self, message: str) -> bytes:
        return data({"error": {"code": 500, "message": message, "type": "server_error"}})


class Chat(Completions):
    object = "chat.completion.chunk"

    def content(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def start(self) -> bytes:
        return self.chunk({"delta": {"role": "assistant", "content": None}})

    def think(self, text: str, signature: str) -> bytes:
        return self.chunk({"delta": {"reasoning_content": text}})

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        first, *rest = fragments or [""]
        pieces = [{"id": id, "type": "function", "function": {"name": name, "arguments": first}}]
        pieces += ({"function": {"arguments": fragment}} for fragment in rest)
        return b"".join(
            self.chunk({"delta": {"tool_calls": [{"index": self.calls - 1, **piece}]}})
            for piece in pieces
        )
