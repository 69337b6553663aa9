"""The Responses API. Like local engines, it says "completed" even when the limit cut it."""

from tests.support.wires.steps import End, Json, Step, Wire, named


class Responses(Wire):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.sequence = -1
        self.output: list[Json] = []
        self.item: Json = {}
        self.text = ""

    @property
    def streamed(self) -> bool:
        return self.body.get("stream") is True

    def whole(self, steps: list[Step], end: End) -> Json:
        for step in steps:
            self.step(step)
        self.close()
        return self.finished(end)

    def event(self, type: str, **fields: object) -> bytes:
        self.sequence += 1
        return named(f"response.{type}", sequence_number=self.sequence, **fields)

    def inner(self, type: str, **fields: object) -> bytes:
        return self.event(type, item_id=self.item["id"], output_index=len(self.output), **fields)

    def response(self, status: str, **more: object) -> Json:
        head = {"id": "resp_engine", "object": "response", "created_at": 1700000000}
        return head | {"model": self.model, "status": status, "output": self.output, **more}

    def start(self) -> bytes:
        response = self.response("in_progress", error=None, usage=None)
        return b"".join(self.event(type, response=response) for type in ("created", "in_progress"))

    def enter(self, type: str, **fields: object) -> bytes:
        if self.item.get("type") == type:
            return b""
        out = self.close()
        self.item = {"id": f"item_{len(self.output)}", "type": type, **fields}
        out += self.event("output_item.added", output_index=len(self.output), item=self.item)
        if type == "message":
            out += self.inner("content_part.added", content_index=0, part=self.part())
        return out

    def part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}

    def close(self) -> bytes:
        match self.item.get("type"):
            case "message":
                self.item["content"] = [self.part()]
                out = self.inner("output_text.done", content_index=0, text=self.text, logprobs=[])
                out += self.inner("content_part.done", content_index=0, part=self.part())
            case "reasoning":
                self.item["summary"] = [{"type": "summary_text", "text": self.text}]
                out = self.inner("reasoning_summary_text.done", summary_index=0, text=self.text)
            case "function_call":
                self.item["arguments"] = self.text
                out = self.inner("function_call_arguments.done", arguments=self.text)
            case _:
                return b""
        item = self.item | {"status": "completed"}
        out += self.event("output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)
        self.item, self.text = {}, ""
        return out

    def delta(self, type: str, text: str, **fields: object) -> bytes:
        self.text += text
        return self.inner(f"{type}.delta", delta=text, **fields)

    def say(self, text: str) -> bytes:
        out = self.enter("message", role="assistant", status="in_progress", content=[])
        return out + self.delta("output_text", text, content_index=0, logprobs=[])

    def think(self, text: str, signature: str) -> bytes:
        out = self.enter("reasoning", summary=[])
        out += self.delta("reasoning_summary_text", text, summary_index=0)
        if signature:
            self.item["encrypted_content"] = signature
            out += self.close()
        return out

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        out = self.enter("function_call", call_id=id, name=name, arguments="", status="in_progress")
        out += b"".join(self.delta("function_call_arguments", each) for each in fragments)
        return out + self.close()

    def finished(self, end: End) -> Json:
        usage = {
            "input_tokens": end.input,
            "input_tokens_details": {"cached_tokens": end.cached},
            "output_tokens": end.output,
            "total_tokens": end.input + end.output,
        }
        if end.reason == "length" and end.output != self.body.get("max_output_tokens"):
            # The count would not give the cut away, so say it as OpenAI does.
            details = {"reason": "max_output_tokens"}
            return self.response("incomplete", usage=usage, incomplete_details=details)
        return self.response("completed", usage=usage)

    def end(self, end: End) -> bytes:
        out, response = self.close(), self.finished(end)
        return out + self.event(response["status"], response=response)

    def error(self, message: str) -> bytes:
        error = {"code": "server_error", "message": message}
        return self.event("failed", response=self.response("failed", error=error))
