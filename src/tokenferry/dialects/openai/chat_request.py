"""A chat completion request, read and written."""

from typing import Any, Final

from msgspec import Struct

from tokenferry.dialects.effort import common_effort
from tokenferry.dialects.openai.common import (
    MEANINGFUL,
    Generation,
    adopt_generation,
    read_generation,
    write_generation,
)
from tokenferry.dialects.wire import (
    arguments_text,
    keep_native,
    note_fetches,
    objects,
    present,
    refuse_assistant_images,
    section,
    shaped,
    sort_unread,
)
from tokenferry.turn.failure import invalid
from tokenferry.turn.history import arrange, pair_results, result_text, split_results, text_of
from tokenferry.turn.images import image_url, read_image, read_plain_text
from tokenferry.turn.request import (
    Image,
    Json,
    Message,
    Part,
    Request,
    Role,
    Text,
    Thinking,
    ThinkingWish,
    Tool,
    ToolCall,
    ToolResult,
)

ROLES: Final[dict[str, Role]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "tool": "user",
    "assistant": "assistant",
}
NO_PARAMETERS: Final[Json] = {"type": "object", "properties": {}}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    arguments: str | Json | None = None


class _Call(Struct):
    id: str | None = None
    function: _Function | None = None


class _Tool(Struct):
    type: str | None = None
    function: _Function | None = None


class _Message(Struct):
    role: str
    content: str | list[str | Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class _Url(Struct):
    url: str


class _File(Struct):
    file_data: str = ""
    file_id: str | None = None
    filename: str | None = None


class _Content(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | _Url | None = None
    file: _File | None = None
    cache_control: Any = None


class _Chat(Generation, kw_only=True):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | _Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    modalities: list[str] | None = None


def read_role(role: str, field: str, roles: dict[str, Role] = ROLES) -> Role:
    if role.lower() not in roles:
        raise invalid(field, f"must be one of {', '.join(roles)}")
    return roles[role.lower()]


def read_tools(request: Request, tools: object) -> None:
    """Ollama's tools have this shape too."""
    for index, tool in enumerate(shaped(tools or [], list[_Tool], "tools")):
        if function := tool.function:
            schema = function.parameters or NO_PARAMETERS
            request.tools.append(
                Tool(function.name, function.description or "", schema, function.strict)
            )
        elif tool.type == "custom":
            request.native_only.append(f"tools[{index}]")
        elif tool.type in (None, "function"):
            raise invalid(f"tools[{index}].function", "is missing")
        else:
            request.dropped.append(f"tools.{tool.type}")


def write_tools(tools: list[Tool]) -> list[Json]:
    return [
        {
            "type": "function",
            "function": present(
                name=t.name, description=t.description, parameters=t.schema, strict=t.strict
            ),
        }
        for t in tools
    ]


def read(body: Json) -> Request:
    fields = shaped(body, _Chat)
    if not fields.messages:
        raise invalid("messages", "must hold at least one message")
    request = read_generation(fields)
    sort_unread(request, body, _Chat, MEANINGFUL)
    for index, message in enumerate(fields.messages):
        request.messages.append(_read_message(request, message, f"messages[{index}]"))
    pair_results(request.messages)
    request.must_continue = bool(fields.continue_final_message)
    if set(fields.modalities or ()) - {"text"}:
        request.native_only.append("modalities")

    read_tools(request, body.get("tools"))
    request.parallel_calls = fields.parallel_tool_calls
    match fields.tool_choice:
        case "none" | "required" as choice:
            request.tool_choice = choice
        case _Tool(function=_Function(name=name)):
            request.tool_choice, request.chosen_tool = "required", name
        case _Tool():
            request.native_only.append("tool_choice")
        case str(other) if other != "auto":
            raise invalid("tool_choice", "must be auto, none, required or a named function")

    template = fields.chat_template_kwargs or {}
    if effort := fields.reasoning_effort:
        request.thinking = ThinkingWish(effort != "none", effort)
    elif isinstance(enabled := template.get("enable_thinking"), bool):
        request.thinking = ThinkingWish(enabled)
    if template.keys() - {"enable_thinking"}:
        request.hints.append("chat_template_kwargs")
    return request


def _read_message(request: Request, message: _Message, field: str) -> Message:
    content = _read_content(request, message.content or message.refusal, f"{field}.content")
    if message.role == "function" or message.function_call or message.audio:
        request.native_only.append(field)
        return Message("assistant" if message.role == "assistant" else "user", list(content))
    role = read_role(message.role, f"{field}.role")
    if message.role.lower() == "tool":
        return Message(role, [ToolResult(message.tool_call_id or "", content, message.name or "")])
    if message.tool_calls and role != "assistant":
        raise invalid(f"{field}.tool_calls", "belongs in an assistant message")
    if message.name:
        request.hints.append("messages.name")
    thinking = message.reasoning_content or message.reasoning
    parts: list[Part] = [Thinking(thinking)] if thinking else []
    parts += content
    for call in message.tool_calls or ():
        if function := call.function:
            parts.append(ToolCall(call.id or "", function.name, arguments_text(function.arguments)))
        else:
            request.native_only.append(f"{field}.tool_calls")
    return Message(role, parts)


def _read_content(
    request: Request, content: str | list[str | Json] | None, field: str
) -> list[Text | Image]:
    if not isinstance(content, list):
        return [Text(content)] if content else []
    parts: list[Text | Image] = []
    for index, item in enumerate(content):
        where = f"{field}[{index}]"
        part = _Content(text=item) if isinstance(item, str) else shaped(item, _Content, where)
        if part.cache_control:
            request.hints.append("cache_control")
        if isinstance(item, dict):
            note_fetches(request, where, item, ("refusal", part.type))
        if part.type == "image_url" and (url := part.image_url):
            parts.append(read_image(url if isinstance(url, str) else url.url, where))
        elif part.type in ("text", "refusal") and (part.text, part.refusal) != (None, None):
            parts.append(Text(part.text or part.refusal or ""))
        elif part.type == "file" and (text := _read_file(part.file, where)) is not None:
            parts.append(Text(text))
        else:
            keep_native(request, where, item)
    return parts


def _read_file(file: _File | None, field: str) -> str | None:
    if file is None or file.file_id or (text := read_plain_text(file.file_data, field)) is None:
        return None
    return f"{file.filename}\n\n{text}" if file.filename else text


def write(request: Request) -> Json:
    body = write_generation(request) | {"messages": write_messages(request)}
    if request.tools:
        body["tools"] = write_tools(request.tools)
        if request.chosen_tool:
            body["tool_choice"] = {"type": "function", "function": {"name": request.chosen_tool}}
        elif request.tool_choice != "auto":
            body["tool_choice"] = request.tool_choice
        body |= present(parallel_tool_calls=request.parallel_calls)
    if wish := request.thinking:
        body |= present(reasoning_effort=common_effort(wish) if wish.enabled else "none")
    return body


def write_messages(request: Request) -> list[Json]:
    system, turns = arrange(request.messages)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        if turn.role == "assistant":
            messages.append(_write_assistant(turn.parts))
            continue
        results, rest = split_results(turn.parts)
        messages += (
            {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}
            for result in results
        )
        if any(isinstance(part, Image) for part in rest):
            messages.append({"role": "user", "content": [_write_part(part) for part in rest]})
        elif rest or not results:
            messages.append({"role": "user", "content": text_of(rest)})
    return messages


def _write_part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": image_url(part)}}


def _write_assistant(parts: list[Part]) -> Json:
    refuse_assistant_images(parts)
    calls = [
        {"id": p.id, "type": "function", "function": {"name": p.name, "arguments": p.arguments}}
        for p in parts
        if isinstance(p, ToolCall)
    ]
    return present(
        role="assistant",
        content=text_of(parts),
        reasoning_content="".join(p.text for p in parts if isinstance(p, Thinking)) or None,
        tool_calls=calls or None,
    )


def adopt(body: Json, request: Request, continuation: str) -> Json:
    messages: list[Json] = body["messages"]
    if _needs_mending(messages) and not any(f.startswith("messages") for f in request.native_only):
        request.dropped += (h for h in request.hints if h in ("messages.name", "cache_control"))
        body["messages"] = write_messages(request)
    elif continuation:
        continue_messages(messages, continuation)
    if request.thinking is None:
        body.pop("reasoning_effort", None)
        section(body, "chat_template_kwargs").pop("enable_thinking", None)
    if body.pop("web_search_options", None) is not None:
        request.dropped.append("web_search_options")
    tools = objects(body.pop("tools", None))
    if kept := [t for t in tools if section(t, "function") or t.get("type") == "custom"]:
        body["tools"] = kept
    else:  # OpenAI and vLLM refuse these without tools
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)
    return adopt_generation(body, request)


def continue_messages(messages: list[Json], text: str) -> None:
    """Add to a client's own prefill: llama-server refuses two closing assistant messages."""
    last = messages[-1]
    if last["role"] != "assistant" or last.get("tool_calls"):
        messages.append({"role": "assistant", "content": text})
    elif isinstance(content := last.get("content") or "", str):
        last["content"] = content + text
    elif isinstance(content[-1], dict) and isinstance(content[-1].get("text"), str):
        content[-1]["text"] += text
    else:
        content.append({"type": "text", "text": text})


def _needs_mending(messages: list[Json]) -> bool:
    """Whether a local engine would refuse these, or misread them, as they stand."""
    for index, message in enumerate(messages):
        role, content = message["role"], message.get("content")
        if role not in ("user", "assistant", "tool") and (index, role) != (0, "system"):
            return True
        if role == "tool" and not message.get("tool_call_id"):
            return True
        for call in objects(message.get("tool_calls")):
            arguments = section(call, "function").get("arguments")
            if not (call.get("id") and arguments and isinstance(arguments, str)):
                return True
        for part in content if isinstance(content, list) else ():
            if isinstance(part, str) or part.get("type") == "file":
                return True
            url = part.get("image_url") if part.get("type") == "image_url" else None
            if url and (role == "tool" or not _is_plain_url(url)):
                return True
    return False


def _is_plain_url(image: str | Json) -> bool:
    url = image["url"] if isinstance(image, dict) else ""
    if not url.startswith("data:"):
        return "://" in url[:16]
    data = url.find(",")
    padded = (len(url) - data - 1) % 4 == 0
    return padded and url.startswith("data:image/") and all(url.find(c, data) < 0 for c in "-_\n")
