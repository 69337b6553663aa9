"""One conversation that uses every feature, as a client of each dialect would send it."""

from tests.dialects.kit import CHAT, GEMINI, MESSAGES, OLLAMA, RESPONSES

JPEG = "/9j/++++"
JPEG_URL_SAFE = "_9j_----"
DATA_URL = f"data:image/jpeg;base64,{JPEG_URL_SAFE}"
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
FUNCTIONS = [{"name": name, "description": "Does it.", "parameters": SCHEMA} for name in "fg"]
_SOURCE = {"type": "base64", "media_type": "image/png", "data": JPEG_URL_SAFE}
_BLOB = {"inline_data": {"mime_type": "image/jpeg", "data": JPEG_URL_SAFE}}
_IMAGE_PART = {"type": "image_url", "image_url": {"url": DATA_URL}}


def _text(text: str, kind: str = "text") -> dict:
    return {"type": kind, "text": text}


FULL = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [_IMAGE_PART, _text("Look.")]},
            {
                "role": "assistant",
                "reasoning_content": "plan",
                "tool_calls": [
                    {"id": "a", "function": {"name": "f", "arguments": '{"x":1}'}},
                    {"id": "b", "function": {"name": "g", "arguments": '{"x":2}'}},
                ],
            },
            {"role": "tool", "tool_call_id": "b", "content": [_text("two"), _IMAGE_PART]},
            {"role": "tool", "tool_call_id": "a", "content": "one"},
        ],
        "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}},
        "reasoning_effort": "low",
        "max_completion_tokens": 4000,
        "temperature": 0.25,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_image", "image_url": DATA_URL},
                    _text("Look.", "input_text"),
                ],
            },
            {"type": "reasoning", "id": "rs_1", "summary": [_text("plan", "summary_text")]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x":1}'},
            {"type": "function_call", "call_id": "b", "name": "g", "arguments": '{"x":2}'},
            {
                "type": "function_call_output",
                "call_id": "b",
                "output": [
                    _text("two", "input_text"),
                    {"type": "input_image", "image_url": DATA_URL},
                ],
            },
            {"type": "function_call_output", "call_id": "a", "output": "one"},
        ],
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
        "text": {"format": {"type": "json_schema", "name": "r", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 4000,
        "temperature": 0.25,
    },
    MESSAGES: {
        "system": [_text("Be brief.")],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": _SOURCE}, _text("Look.")]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "plan", "signature": "SEALED"},
                    {"type": "redacted_thinking", "data": "SEALED"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
                    {"type": "tool_use", "id": "b", "name": "g", "input": {"x": 2}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "b",
                        "content": [_text("two"), {"type": "image", "source": _SOURCE}],
                    },
                    {"type": "tool_result", "tool_use_id": "a", "content": "one"},
                ],
            },
        ],
        "tools": [{"name": n, "description": "Does it.", "input_schema": SCHEMA} for n in "fg"],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "max_tokens": 4000,
        "temperature": 0.25,
    },
    GEMINI: {
        "system_instruction": {"parts": {"text": "Be brief."}},
        "contents": [
            {"parts": [_BLOB, {"text": "Look."}]},
            {"role": "model", "parts": [{"text": "plan", "thought": True}]},
            {
                "role": "model",
                "parts": [
                    {"functionCall": {"name": "f", "args": {"x": 1}}, "thoughtSignature": "SEALED"},
                    {"function_call": {"name": "g", "args": {"x": 2}}},
                ],
            },
            {
                "role": "user",
                "parts": [
                    {
                        "functionResponse": {
                            "name": "g",
                            "response": {"output": "two"},
                            "parts": [_BLOB],
                        }
                    },
                    {"function_response": {"name": "f", "response": {"output": "one"}}},
                ],
            },
        ],
        "tools": [{"function_declarations": FUNCTIONS}],
        "generationConfig": {
            "responseMimeType": "application/json",
            "response_json_schema": SCHEMA,
            "thinkingConfig": {"thinking_budget": 2000},
            "maxOutputTokens": 4000,
            "temperature": 0.25,
        },
    },
    OLLAMA: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Look.", "images": [JPEG_URL_SAFE]},
            {
                "role": "assistant",
                "thinking": "plan",
                "tool_calls": [
                    {"function": {"name": "f", "arguments": {"x": 1}}},
                    {"function": {"name": "g", "arguments": {"x": 2}}},
                ],
            },
            {"role": "tool", "tool_name": "g", "content": "two", "images": [JPEG_URL_SAFE]},
            {"role": "tool", "content": "one"},
        ],
        "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
        "format": SCHEMA,
        "think": True,
        "options": {"num_predict": 4000, "temperature": 0.25},
    },
}
