"""vLLM 0.35.0, from its wheel.

Under `vllm/`: `renderers/{params,online_renderer}.py`, `entrypoints/generate/base/protocol.py`
and `envs.py`. Its Responses and Messages routes are left out.
"""

from tests.support import personas
from tests.support.standins.model import limit_of, prompt_tokens, stops_of, write
from tests.support.wires.steps import Refuse


def _bad(message, param=None, type="BadRequestError"):
    return Refuse(400, {"error": {"message": message, "type": type, "param": param, "code": 400}})


class Vllm(personas.Vllm):
    """Without "tools" in `can`, it was started without the two flags that tools need."""

    def no_route(self, received):
        return 404, {"detail": "Not Found"}

    def route(self, path, body):
        if path == "/tokenize":
            count = prompt_tokens(body)
            return {"count": count, "max_model_len": self.context, "tokens": [7] * count}
        return super().route(path, body)

    def refusal(self, received):
        body = received.body
        return self.refuse_stops(body) or self.refuse_tools(body) or self.refuse_length(body)

    def refuse_stops(self, body):
        if (count := len(stops_of(body))) <= 4:
            return None
        said = f"List should have at most 4 items after validation, not {count}"
        error = {"type": "too_long", "loc": "body.stop", "msg": said}
        return _bad(f"1 validation error:\n  {error}", "body.stop", "Bad Request")

    def refuse_tools(self, body):
        choice = body.get("tool_choice", "auto" if body.get("tools") else "none")
        if "tools" in self.can or choice == "none":
            return None
        if choice == "auto":
            flags = "--enable-auto-tool-choice and --tool-call-parser"
            return _bad(f'"auto" tool choice requires {flags} to be set')
        named = '"required"' if choice == "required" else f'function "{choice["function"]["name"]}"'
        return _bad(f"tool_choice={named} requires --tool-call-parser to be set")

    def refuse_length(self, body):
        """A limit that fits the context, but not beside the prompt, is lowered without a word."""
        name = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        if (limit := limit_of(body) or 0) > self.context:
            return _bad(
                f"{name}={limit} cannot be greater than max_model_len={self.context}. Please"
                f" request fewer output tokens. (parameter={name}, value={limit})",
                name,
            )
        if prompt_tokens(body) > self.context:
            seen = self.context + 1  # the tokenizer stops there
            return _bad(
                f"This model's maximum context length is {self.context} tokens. However, your"
                f" prompt contains at least {seen} input tokens, which exceeds this limit even"
                " without any output tokens. Please reduce the length of the input prompt."
                f" (parameter=input_tokens, value={seen})",
                "input_tokens",
            )
        return None

    def generate(self, received, steps):
        return write(received, steps, name_stop="stop_reason")


class EarlyVllm(Vllm):
    """Releases of early 2026, from public logs. The limit has to fit beside the prompt."""

    def refuse_length(self, body):
        tokens, limit, context = prompt_tokens(body), limit_of(body) or 0, self.context
        if tokens >= context:
            return _bad(
                f"This model's maximum context length is {context} tokens. However, your request"
                f" has {tokens} input tokens. Please reduce the length of the input messages."
            )
        if tokens + limit > context:
            return _bad(
                f"'max_tokens' or 'max_completion_tokens' is too large: {limit}. This model's"
                f" maximum context length is {context} tokens and your request has {tokens} input"
                f" tokens ({limit} > {context} - {tokens})."
            )
        return None
