"""A chat completion request, read and written."""

from typing import Any, Final

from msgspec import Struct

from tokenferry.dialects.effort import common_effort
from tokenferry.dialects.openai.common import (
    CHECKED,
    MEANINGFUL,
    Generation,
    adopt_generation,
    read_generation,
    write_generation,
)
from tokenferry.dialects.wire import (
    arguments_text,
    dumps,
    foreign_part,
    left_to_the_engine,
    loosely_shaped,
    note_fetches,
    note_objections,
    objects,
    present,
    refuse_assistant_images,
    section,
    shaped,
    sort_unread,
)
from tokenferry.turn.events import Count
from tokenferry.turn.failure import Failure, invalid, uncarried
from tokenferry.turn.history import arrange, pair_results, result_text, split_results, text_of
from tokenferry.turn.images import PDF, data_url, file_name, image_url, read_file, read_image
from tokenferry.turn.request import (
    Content,
    File,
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
_AUDIO_FORMATS: Final = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}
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


class _Allowed(Struct):
    mode: str = "auto"
    tools: list[_Tool] = []


class _Choice(_Tool):
    allowed_tools: _Allowed | None = None


class _Message(Struct):
    role: str
    content: str | list[str | Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: _Function | None = None
    audio: Any = None


class _Url(Struct):
    url: str
    detail: str | None = None


class _Audio(Struct):
    data: str
    format: str = "wav"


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
    input_audio: _Audio | None = None


class _Reasoning(Struct):
    """OpenRouter's and Ollama's spelling."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class _Chat(Generation, kw_only=True):
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | _Choice | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    reasoning: _Reasoning | None = None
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
    for index, raw in enumerate(shaped(tools or [], list[Json], "tools")):
        with left_to_the_engine(request, raw):
            _read_tool(request, raw, f"tools[{index}]")


def _read_tool(request: Request, raw: Json, field: str) -> None:
    try:
        tool = shaped(raw, _Tool, field)
    except Failure:
        request.tools.append(Tool("", "", raw))  # so that the rules for tools still apply
        raise
    if function := tool.function:
        schema = function.parameters or NO_PARAMETERS
        request.tools.append(
            Tool(function.name, function.description or "", schema, function.strict)
        )
        sort_unread(request, raw, _Tool, prefix="tools.")
        sort_unread(request, section(raw, "function"), _Function, prefix="tools.function.")
    elif tool.type == "custom":
        request.native_only.append(field)
    elif tool.type in (None, "function"):
        raise invalid(f"{field}.function", "is missing")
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
    fields, objections = loosely_shaped(body, _Chat, CHECKED)
    if not fields.messages:
        raise invalid("messages", "must hold at least one message")
    request = read_generation(fields)
    note_objections(request, body, objections)
    sort_unread(request, body, _Chat, MEANINGFUL)
    for index, raw in enumerate(fields.messages):
        request.messages.append(_read_message(request, raw, f"messages[{index}]"))
    pair_results(request.messages)
    request.must_continue = bool(fields.continue_final_message)
    if fields.add_generation_prompt is False and not request.must_continue:
        request.native_only.append("add_generation_prompt")
    if set(fields.modalities or ()) - {"text"}:
        request.native_only.append("modalities")
    if fields.logprobs:
        request.logprobs = fields.top_logprobs or 0
    elif fields.top_logprobs:
        request.hints.append("top_logprobs")

    read_tools(request, fields.tools)
    request.parallel_calls = fields.parallel_tool_calls
    _read_choice(request, fields.tool_choice)
    _read_thinking(request, fields)
    if fields.reasoning:
        sort_unread(request, section(body, "reasoning"), _Reasoning, prefix="reasoning.")
    return request


def _read_choice(request: Request, choice: str | _Choice | None) -> None:
    if isinstance(choice, _Choice) and (allowed := choice.allowed_tools):
        names = {tool.function.name for tool in allowed.tools if tool.function}
        request.tools = [tool for tool in request.tools if tool.name in names]
        choice = allowed.mode
    match choice:
        case "none" | "required":
            request.tool_choice = choice
        case _Choice(function=_Function(name=name)):
            request.tool_choice, request.chosen_tool = "required", name
        case _Choice():
            request.native_only.append("tool_choice")
        case str(other) if other != "auto":
            problem = "must be auto, none, required or a named function"
            request.object_to(invalid("tool_choice", problem))


def _read_thinking(request: Request, fields: _Chat) -> None:
    template, wish = fields.chat_template_kwargs or {}, fields.reasoning or _Reasoning()
    if effort := wish.effort or fields.reasoning_effort:
        request.thinking = ThinkingWish(effort != "none", effort)
    elif wish.enabled is not None or wish.max_tokens:
        request.thinking = ThinkingWish(wish.enabled is not False, budget=wish.max_tokens)
    elif isinstance(enabled := template.get("enable_thinking"), bool):
        request.thinking = ThinkingWish(enabled)
    if template.keys() - {"enable_thinking"}:
        request.hints.append("chat_template_kwargs")


def _read_message(request: Request, raw: Json, field: str) -> Message:
    with left_to_the_engine(request, raw):
        message = shaped(raw, _Message, field)
        sort_unread(request, raw, _Message, prefix="messages.")
        return _convert_message(request, message, field)
    return Message("user", [Text(dumps(raw).decode())])  # for its size and its prefix


def _convert_message(request: Request, message: _Message, field: str) -> Message:
    content = _read_content(request, message.content, f"{field}.content")
    content += [Text(message.refusal)] if message.refusal else []
    if message.role.lower() in ("tool", "function"):
        result = ToolResult(message.tool_call_id or "", content, message.name or "")
        return Message("user", [result])
    role = read_role(message.role, f"{field}.role")
    if message.tool_calls and role != "assistant":
        raise invalid(f"{field}.tool_calls", "belongs in an assistant message")
    if message.name:
        request.hints.append("messages.name")
    thinking = message.reasoning_content or message.reasoning
    parts: list[Part] = [Thinking(thinking)] if thinking else []
    parts += content
    if message.audio:
        parts.append(File(f"{field}.audio", name="audio"))
    older = [_Call(function=message.function_call)] if message.function_call else []
    for call in (message.tool_calls or []) + older:
        if function := call.function:
            parts.append(ToolCall(call.id or "", function.name, arguments_text(function.arguments)))
        else:
            request.native_only.append(f"{field}.tool_calls")
    return Message(role, parts)


def _read_content(
    request: Request, content: str | list[str | Json] | None, field: str
) -> list[Content]:
    if not isinstance(content, list):
        return [Text(content)] if content else []
    return [
        Text(item) if isinstance(item, str) else _read_part(request, item, f"{field}[{index}]")
        for index, item in enumerate(content)
    ]


def _read_part(request: Request, raw: Json, field: str) -> Content:
    part = shaped(raw, _Content, field)
    sort_unread(request, raw, _Content)
    note_fetches(request, field, raw, ("refusal", part.type))
    match part:
        case _Content("image_url", image_url=str(url)) if url:
            return read_image(url, field)
        case _Content("image_url", image_url=_Url(url, detail)):
            request.hints += ["image_url.detail"] * (detail not in (None, "auto"))
            return read_image(url, field)
        case _Content("text" | "refusal", text, refusal) if (text, refusal) != (None, None):
            return Text(text or refusal or "")
        case _Content("file", file=_File(data, None, name)) if data:
            return read_file(data, field, name=name or "")
        case _Content("input_audio", input_audio=_Audio(data, kind)) if "://" not in data[:16]:
            return read_file(data, field, f"audio/{kind}")
    return foreign_part(request, field, raw)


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
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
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
        if not all(isinstance(part, Text) for part in rest):
            messages.append({"role": "user", "content": [_write_part(part) for part in rest]})
        elif rest or not results:
            messages.append({"role": "user", "content": text_of(rest)})
    return messages


def _write_part(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": image_url(part)}}
    if not takes_file(part):
        raise uncarried(part.field, "the engine's API has nothing like it")
    if kind := _AUDIO_FORMATS.get(part.media_type):
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": kind}}
    return {"type": "file", "file": {"filename": file_name(part), "file_data": data_url(part)}}


def takes_file(file: File) -> bool:
    return bool(file.data) and (file.media_type == PDF or file.media_type in _AUDIO_FORMATS)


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
    if not request.verbatim and can_mend(body, request):
        request.dropped += (h for h in request.hints if h.startswith(("messages.", "cache_")))
        body["messages"] = write_messages(request)
    elif continuation:
        continue_messages(messages, continuation)
    for message in body["messages"]:  # some templates pass over this role without a word
        if message.get("role") == "developer":
            message["role"] = "system"
    if request.thinking is None and "reasoning_effort" not in request.native_only:
        body.pop("reasoning_effort", None)
        section(body, "reasoning").pop("effort", None)
        section(body, "chat_template_kwargs").pop("enable_thinking", None)
    if body.pop("web_search_options", None) is not None:
        request.dropped.append("web_search_options")
    tools = objects(body.pop("tools", None))
    if kept := [
        t for t in tools if t.get("type") in (None, "function", "custom") or "function" in t
    ]:
        body["tools"] = kept
    elif request.tool_choice != "required":  # OpenAI and vLLM refuse these without tools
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


def can_mend(body: Json, request: Request) -> bool:
    """Whether the messages have a shape that some engines refuse, and can be written afresh."""
    if any(field.startswith(("messages", "function")) for field in request.native_only):
        return False
    if any(isinstance(part, File) and not takes_file(part) for part in request.parts()):
        return False
    for index, message in enumerate(body["messages"]):
        role, content = message["role"], message.get("content")
        if role not in ("user", "assistant", "tool") and (index, role) != (0, "system"):
            return True
        if index and role == body["messages"][index - 1]["role"] != "tool":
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
