"""An MLX runner's stream. It is only text, so thinking and calls are tags in it."""

from tests.support.wires.steps import End, Wire, encode


class Newest(Wire):
    content_type = "application/jsonl"
    thinking = False

    def line(self, text: str, end: End | None = None) -> bytes:
        counts = {"PromptEvalCount": end.input if end else 0, "EvalCount": end.output if end else 0}
        reason = int(end is not None and end.reason == "length")
        line = {"Content": text, "Done": end is not None, "DoneReason": reason, "Error": None}
        return encode(line | counts) + b"\n"

    def say(self, text: str) -> bytes:
        was, self.thinking = self.thinking, False
        return self.line("</think>" * was + text)

    def think(self, text: str, signature: str) -> bytes:
        was, self.thinking = self.thinking, True
        return self.line(text if was else f"<think>{text}")

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        pieces = [f'<tool_call>{{"name": "{name}", "arguments": ', *(fragments or ["{}"])]
        return b"".join(map(self.say, [*pieces, "}</tool_call>"]))

    def end(self, end: End) -> bytes:
        return self.line("", end)

    def error(self, message: str) -> bytes:
        return encode({"Error": {"StatusCode": 500, "Status": "", "error": message}}) + b"\n"


class Early(Newest):
    """It omits zeros, never says `done`, and has no way to report an error."""

    def line(self, text: str, end: End | None = None) -> bytes:
        line: dict[str, object] = {"content": text}
        if end:
            line |= {"prompt_eval_count": end.input, "eval_count": end.output}
            line |= {"done_reason": int(end.reason == "length"), "eval_duration": 5_000_000}
        return encode({name: value for name, value in line.items() if value}) + b"\n"

    def error(self, message: str) -> bytes:
        return b""
