"""A Responses request as an engine gets it: translated, or a client's own with its faults mended.

OpenAI's own models take back only thinking that they encrypted, while other engines of this
dialect need its text. The model's name is all there is to tell them apart by.
"""

import re
from typing import Final

from tokenferry.dialects.effort import common_effort
from tokenferry.dialects.responses.request import HOSTED_ITEMS, NAME, SAMPLING, TOOL_ITEMS
from tokenferry.dialects.wire import (
    is_pdf,
    no_such_file,
    objects,
    present,
    refuse_assistant_images,
    safe_name,
    write_sampling,
)
from tokenferry.turn.history import arrange, result_text, split_results
from tokenferry.turn.images import data_url, file_name, image_url
from tokenferry.turn.request import Content, Image, Json, Part, Request, Text, Thinking, ToolCall

_HOSTED: Final = re.compile(r"(?:^|/)(?:gpt-\d|o\d|codex|chatgpt)", re.IGNORECASE)


def write(request: Request) -> Json:
    body = write_sampling(request, SAMPLING)
    system, turns = arrange(request.messages)
    items: list[Json] = []
    for turn in turns:
        if turn.role == "assistant":
            items += _write_assistant(turn.parts, request)
            continue
        results, rest = split_results(turn.parts)
        items += (
            {"type": "function_call_output", "call_id": _id(r.call_id), "output": result_text(r)}
            for r in results
        )
        if rest or not results:
            items.append(_message("user", [_write_part(part) for part in rest]))
    body |= present(instructions=system or None, input=items)
    if (wanted := request.format) and wanted.schema is not None:
        named = {"type": "json_schema", "name": wanted.name, "schema": wanted.schema}
        body["text"] = {"format": named | {"strict": bool(wanted.strict)}}
    elif wanted:
        body["text"] = {"format": {"type": "json_object"}}
    if (wish := request.thinking) and wish.enabled:
        body["reasoning"] = present(effort=common_effort(wish), summary="auto")
    elif wish:
        body["reasoning"] = {"effort": "none"}
    body = _finish(body, request)
    for tool in body.get("tools", ()):  # only in this API is a tool strict unless it says not
        tool.setdefault("strict", False)
    return body


def _id(call_id: str) -> str:
    return call_id if len(call_id) <= 64 else safe_name(call_id)


def _message(role: str, content: list[Json]) -> Json:
    return {"type": "message", "role": role, "content": content}


def _said(text: str) -> Json:
    return _message("assistant", [{"type": "output_text", "text": text, "annotations": []}])


def _write_part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": image_url(part), "detail": "auto"}
    if not is_pdf(part):
        raise no_such_file(part)
    return {"type": "input_file", "filename": file_name(part), "file_data": data_url(part)}


def _write_assistant(parts: list[Part], request: Request) -> list[Json]:
    refuse_assistant_images(parts)
    items: list[Json] = []
    for part in parts:
        match part:
            case Text(text) if text:
                items.append(_said(text))
            case Thinking(text, signature, issuer):
                item = present(
                    type="reasoning",
                    summary=[{"type": "summary_text", "text": text}] if text else [],
                    encrypted_content=signature if signature and issuer == NAME else None,
                )
                items += _reasoning(item, request)
            case ToolCall(id, name, arguments):
                call = {"call_id": _id(id), "name": name, "arguments": arguments}
                items.append({"type": "function_call", **call})
    return items


def _reasoning(item: Json, request: Request) -> list[Json]:
    if _HOSTED.search(request.model):
        if item.get("encrypted_content"):
            return [item]
        request.dropped.append("input.reasoning")
        return []
    if not item.get("content"):  # llama.cpp and vLLM read this, and not the summary
        text = "\n\n".join(part.get("text") or "" for part in objects(item.get("summary")))
        item["content"] = [{"type": "reasoning_text", "text": text}]
    return [item]


def adopt(body: Json, request: Request, continuation: str) -> Json:
    system = [body["instructions"]] if body.get("instructions") else []
    items: list[Json] = []
    answered = False
    for item in body["input"]:
        kind = item.get("type") or "message"
        if kind in HOSTED_ITEMS or kind in TOOL_ITEMS:
            continue
        item.pop("id", None)  # nothing was stored under it, and a lookup would be in another's data
        role = item["role"].lower() if kind == "message" else ""
        answered |= role in ("", "assistant")
        if kind == "reasoning":
            items += _reasoning(item, request)
        elif kind != "message":
            items.append(item)
        elif role == "assistant":
            items.append(item | _message(role, _parts(item, "output_text")))
        else:
            parts = _parts(item, "input_text")
            if role in ("system", "developer") and not answered:  # see `arrange`
                system += (part["text"] for part in parts if part.get("text"))
                if not (parts := [part for part in parts if "text" not in part]):
                    continue
            items.append(item | _message("user", parts))
    if continuation:
        closing = items[-1] if items else {}
        parts = objects(closing.get("content")) if closing.get("role") == "assistant" else []
        if parts and isinstance(parts[-1].get("text"), str):
            parts[-1]["text"] += continuation
        else:
            items.append(_said(continuation))
    if request.thinking is None:
        body.pop("reasoning", None)
    return _finish(body | present(instructions="\n\n".join(system) or None, input=items), request)


def _parts(message: Json, kind: str) -> list[Json]:
    content = message.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else objects(content)
    plain = (None, "text", "input_text", "output_text")
    return [part | {"type": kind} if part.get("type") in plain else part for part in parts]


def _finish(body: Json, request: Request) -> Json:
    # llama.cpp reads its own spellings of the limit here too.
    for name in ("tools", "tool_choice", "parallel_tool_calls", "max_tokens", "n_predict"):
        body.pop(name, None)
    # Ollama ignores `tool_choice` and llama.cpp knows no named one, so only offer what may be used.
    if tools := request.offered_tools():
        body["tools"] = [
            present(
                type="function",
                name=tool.name,
                description=tool.description,
                parameters=tool.schema,
                strict=tool.strict,
            )
            for tool in tools
        ]
        body |= present(tool_choice=request.tool_choice, parallel_tool_calls=request.parallel_calls)
    limit = present(max_output_tokens=request.max_tokens)
    return body | limit | {"model": request.model, "stream": True, "store": False}
