"""How a streamed answer is asked for, and what its events say, in each of six dialects."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.survival.answers import TOOLS

_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
}


@dataclass
class CallPiece:
    #: Which call it belongs to. None where a dialect sends each call whole.
    index: int | None
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Reading:
    """What one event says."""

    text: str | None = None
    #: The answer's.
    id: str | None = None
    #: The answer's length, if this is its proper end.
    tokens: int | None = None
    calls: list[CallPiece] = field(default_factory=list)
    reason: str | None = None


def request(dialect: str, model: str, question: str, limit: int, tools: bool) -> tuple[str, dict]:
    """The path and the body."""
    body = {"model": model, "stream": True}
    chat = body | {"messages": [{"role": "user", "content": question}]}
    counted = {"max_tokens": limit, "stream_options": {"include_usage": True}}
    contents = [{"role": "user", "parts": [{"text": question}]}]
    path, body = {
        "chat": ("/v1/chat/completions", chat | counted),
        "completions": ("/v1/completions", body | counted | {"prompt": question}),
        "responses": ("/v1/responses", body | {"input": question, "max_output_tokens": limit}),
        "anthropic": ("/v1/messages", chat | {"max_tokens": limit}),
        "gemini": (
            f"/v1beta/models/{model}:streamGenerateContent?alt=sse",
            {"contents": contents, "generationConfig": {"maxOutputTokens": limit}},
        ),
        "ollama": ("/api/chat", chat | {"options": {"num_predict": limit}}),
    }[dialect]
    return path, body | ({"tools": _tools(dialect)} if tools else {})


def _tools(dialect: str) -> list[dict]:
    functions = [{"name": name, "parameters": _SCHEMA} for name in TOOLS]
    match dialect:
        case "responses":
            return [{"type": "function", **function} for function in functions]
        case "anthropic":
            return [{"name": name, "input_schema": _SCHEMA} for name in TOOLS]
        case "gemini":
            return [{"functionDeclarations": functions}]
    return [{"type": "function", "function": function} for function in functions]


def _whole_call(id: str | None, name: str, arguments: dict) -> CallPiece:
    return CallPiece(None, id or "", name, json.dumps(arguments, ensure_ascii=False))


def _read_openai(event: dict) -> Reading:
    choice = (event.get("choices") or [{}])[0]
    delta, tokens = choice.get("delta", {}), (event.get("usage") or {}).get("completion_tokens")
    calls = [
        CallPiece(call["index"], call.get("id", ""), **call["function"])
        for call in delta.get("tool_calls") or ()
    ]
    text = choice.get("text") or delta.get("content")
    return Reading(text, event.get("id"), tokens, calls, choice.get("finish_reason"))


def _read_responses(event: dict) -> Reading:
    match event:
        case {"type": "response.output_text.delta"}:
            return Reading(event["delta"])
        case {"type": "response.output_item.added", "item": {"type": "function_call"} as item}:
            piece = CallPiece(
                event["output_index"], item["call_id"], item["name"], item["arguments"]
            )
            return Reading(calls=[piece])
        case {"type": "response.function_call_arguments.delta"}:
            return Reading(calls=[CallPiece(event["output_index"], arguments=event["delta"])])
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            return Reading(id=response["id"], tokens=response["usage"]["output_tokens"])
    return Reading(id=event.get("response", {}).get("id"))


def _read_anthropic(event: dict) -> Reading:
    match event:
        case {"type": "message_delta", "delta": delta, "usage": usage}:
            return Reading(tokens=usage["output_tokens"], reason=delta["stop_reason"])
        case {"content_block": {"type": "tool_use", "id": id, "name": name}}:
            return Reading(calls=[CallPiece(event["index"], id, name)])
        case {"delta": {"partial_json": arguments}}:
            return Reading(calls=[CallPiece(event["index"], arguments=arguments)])
    return Reading(event.get("delta", {}).get("text"), event.get("message", {}).get("id"))


def _read_gemini(event: dict) -> Reading:
    candidate = (event.get("candidates") or [{}])[0]
    parts = candidate.get("content", {}).get("parts", ())
    text = "".join(part.get("text", "") for part in parts)
    called = (part["functionCall"] for part in parts if "functionCall" in part)
    calls = [_whole_call(call.get("id"), call["name"], call["args"]) for call in called]
    tokens = event["usageMetadata"]["candidatesTokenCount"] if "finishReason" in candidate else None
    return Reading(text, event.get("responseId"), tokens, calls)


def _read_ollama(event: dict) -> Reading:
    message = event.get("message", {})
    calls = [
        _whole_call(call.get("id"), call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    ]
    return Reading(message.get("content"), None, event.get("eval_count"), calls)


READERS: dict[str, Callable[[dict], Reading]] = {
    "chat": _read_openai,
    "completions": _read_openai,
    "responses": _read_responses,
    "anthropic": _read_anthropic,
    "gemini": _read_gemini,
    "ollama": _read_ollama,
}
#: Where a dialect has a word for an answer that ends in calls. Agents go by it.
CALL_REASONS = {"chat": "tool_calls", "anthropic": "tool_use"}
