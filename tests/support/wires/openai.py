"""Chat and text completions as llama-server sends them."""

from tests.support.wires.steps import (
    End,
    Fields,
    Json,
    Say,
    Step,
    Think,
    Wire,
    calls_in,
    data,
    joined,
    scored,
)


def _usage(end: End) -> Json:
    return {
        "completion_tokens": end.output,
        "prompt_tokens": end.input,
        "total_tokens": end.input + end.output,
        "prompt_tokens_details": {"cached_tokens": end.cached},
    }


class Completions(Wire):
    object = "text_completion"

    @property
    def streamed(self) -> bool:
        return self.body.get("stream") is True

    def envelope(self, choices: list[Json], **more: object) -> Json:
        head = {"created": 1700000000, "id": "chatcmpl-engine", "model": self.model}
        tail = {"system_fingerprint": "b1-scripted", "object": self.object}
        return {"choices": choices, **head, **tail, **more}

    def whole(self, steps: list[Step], end: End) -> Json:
        choice = {"finish_reason": end.reason, "index": 0, **self.added_up(steps), **end.choice}
        return self.envelope([choice], usage=_usage(end), object=self.object.removesuffix(".chunk"))

    def added_up(self, steps: list[Step]) -> Json:
        return self.content(joined(steps, Say))

    def content(self, text: str) -> Json:
        return {"text": text, "logprobs": None}

    def chunk(self, content: Json, reason: str | None = None) -> bytes:
        return data(self.envelope([{"finish_reason": reason, "index": 0, **content}]))

    def say(self, text: str) -> bytes:
        return self.chunk(self.content(text))

    def end(self, end: End) -> bytes:
        out = self.chunk(self.content("") | end.choice, end.reason)
        if (self.body.get("stream_options") or {}).get("include_usage"):
            timings = {"cache_n": end.cached, "predicted_n": end.output}
            out += data(self.envelope([], usage=_usage(end), timings=timings))
        return out + b"data: [DONE]\n\n"

    def error(self, message: str) -> bytes:
        return data({"error": {"code": 500, "message": message, "type": "server_error"}})


class Chat(Completions):
    object = "chat.completion.chunk"

    def content(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def added_up(self, steps: list[Step]) -> Json:
        message: Json = {"role": "assistant", "content": joined(steps, Say)}
        if thinking := joined(steps, Think):
            message["reasoning_content"] = thinking
        for id, name, arguments in calls_in(steps):
            call = {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            message.setdefault("tool_calls", []).append(call)
        scores = []
        for step in steps:
            match step:
                case Fields(fields):
                    message |= fields
                case Say(text, float(logprob)) if self.body.get("logprobs"):
                    scores.append(scored(text, logprob) | {"top_logprobs": []})
        return {"message": message} | ({"logprobs": {"content": scores}} if scores else {})

    def start(self) -> bytes:
        return self.chunk({"delta": {"role": "assistant", "content": None}})

    def say_scored(self, text: str, logprob: float) -> bytes:
        scores = [scored(text, logprob) | {"top_logprobs": []}]
        return self.chunk(self.content(text) | {"logprobs": {"content": scores}})

    def fields(self, fields: Json) -> bytes:
        return self.chunk({"delta": fields})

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
