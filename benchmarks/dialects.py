"""How a client of each API asks, and how it knows text and a finished stream when it sees them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
DialectName = Literal["openai", "messages", "responses", "ollama", "gemini"]


class Dialect(NamedTuple):
    path: str
    #: Takes the model, the prompt and the limit on tokens.
    body: Callable[[str, str, int], Json]
    #: A pattern found only in a stream that finished.
    terminal: bytes
    has_output: Callable[[Json], object]


def _chat(model: str, prompt: str, **more: Any) -> Json:
    messages = [{"role": "user", "content": prompt}]
    return {"model": model, "stream": True, "messages": messages} | more


def _says(message: Json) -> bool:
    fields = ("content", "thinking", "reasoning", "reasoning_content", "tool_calls")
    return any(map(message.get, fields))


DIALECTS = {
    "openai": Dialect(
        "/v1/chat/completions",
        lambda model, prompt, tokens: _chat(model, prompt, max_tokens=tokens),
        rb"data: ?\[DONE\]",
        lambda event: any(_says(each.get("delta") or {}) for each in event.get("choices") or ()),
    ),
    "messages": Dialect(
        "/v1/messages",
        lambda model, prompt, tokens: _chat(model, prompt, max_tokens=tokens),
        rb'"message_stop"',
        lambda event: event.get("type") == "content_block_delta",
    ),
    "responses": Dialect(
        "/v1/responses",
        lambda model, prompt, tokens: {
            "model": model,
            "stream": True,
            "input": prompt,
            "max_output_tokens": tokens,
        },
        rb'"response\.(?:completed|incomplete)"',
        lambda event: event.get("type", "").endswith(".delta"),
    ),
    "ollama": Dialect(
        "/api/chat",
        lambda model, prompt, tokens: _chat(model, prompt, options={"num_predict": tokens}),
        rb'"done": ?true',
        lambda event: _says(event.get("message") or {}),
    ),
    "gemini": Dialect(
        "/v1beta/models/{model}:streamGenerateContent?alt=sse",
        lambda model, prompt, tokens: {
            "contents": [{"role": "user", "parts": [{"text": prompt}]}],
            "generationConfig": {"maxOutputTokens": tokens},
        },
        rb'"finishReason"',
        lambda event: any(
            part.get("text")
            for candidate in event.get("candidates") or ()
            for part in candidate.get("content", {}).get("parts") or ()
        ),
    ),
}
