"""A client's Messages request, read."""

from typing import Any, Final, Literal

from msgspec import Struct

from tokenferry.dialects.anthropic.common import NAME
from tokenferry.dialects.openai.chat_request import NO_PARAMETERS, read_role
from tokenferry.dialects.wire import (
    Stops,
    TokenLimit,
    arguments_text,
    foreign_part,
    numbers,
    remove,
    shaped,
    sort_unread,
)
from tokenferry.turn.events import Count
from tokenferry.turn.failure import invalid, uncarried
from tokenferry.turn.history import pair_results
from tokenferry.turn.images import read_file, read_image
from tokenferry.turn.request import (
    Content,
    Format,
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

SAMPLING: Final = {name: name for name in ("temperature", "top_p", "top_k")}
#: Claude Code's first system block differs in every request, which would void a prefix cache.
BILLING_HEADER: Final = "x-anthropic-billing-header:"
#: How the types end of the blocks that hosted tools left in the history.
HOSTED_BLOCKS: Final = ("_tool_use", "_tool_result")
#: These run things in, or choose how to spend, the account of whoever owns the engine's key.
_OWNERS: Final = (
    "mcp_servers container diagnostics fallbacks fallback_credit_token billing_policy"
    " user_profile_id workspace_id".split()
)
#: The client runs these, but their definitions are built into Claude.
_BUILT_IN: Final = ("bash_", "text_editor_", "computer_", "memory_")

_ROLES: Final[dict[str, Role]] = {"user": "user", "assistant": "assistant", "system": "system"}


class _Source(Struct):
    type: str = "base64"
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: Any = None


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    source: str | _Source | None = None
    title: str | None = None
    context: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: Any = None
    is_error: bool | None = None
    cache_control: Any = None
    citations: Any = None


class _Message(Struct):
    role: str
    content: Any


class _Tool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: Count | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(Struct):
    messages: list[_Message]
    model: str = ""
    system: Any = None
    max_tokens: TokenLimit | None = None
    stream: bool | None = None
    stop_sequences: Stops | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # the spelling of the beta


def is_hosted(tool: Json) -> bool:
    kind = tool.get("type") or "custom"
    return kind != "custom" and not kind.startswith(_BUILT_IN)


def read(body: Json) -> Request:
    fields = shaped(body, _Request)
    if not fields.messages:
        raise invalid("messages", "must hold at least one message")
    for name in ("thread", "resumption"):
        if body.get(name):
            raise uncarried(name, "this relay stores no conversations; resend all the messages")
    request = Request(
        model=fields.model,
        stream=bool(fields.stream),
        max_tokens=fields.max_tokens,
        stop=[stop for stop in fields.stop_sequences or () if stop],
        sampling=numbers(fields, SAMPLING),
    )
    remove(request, body, _OWNERS)
    sort_unread(request, body, _Request)

    system = _read_content(request, fields.system, "system", "system")
    if system := [p for p in system if not (type(p) is Text and p.text.startswith(BILLING_HEADER))]:
        request.messages.append(Message("system", system))
    for index, message in enumerate(fields.messages):
        role = read_role(message.role, f"messages[{index}].role", _ROLES)
        body["messages"][index]["role"] = role
        parts = _read_content(request, message.content, f"messages[{index}].content", role)
        request.messages.append(Message(role, parts))
    pair_results(request.messages)
    request.must_continue = request.prefill is not None

    _read_tools(request, fields)
    output = fields.output_config or _Output()
    if wanted := output.format or fields.output_format:
        request.format = Format(wanted.schema)
    if wish := fields.thinking:
        request.thinking = ThinkingWish(wish.type != "disabled", output.effort, wish.budget_tokens)
    elif output.effort:
        request.hints.append("output_config.effort")
    return request


def read_count(body: Json) -> Request:
    request = read(body)
    request.operation, request.stream, request.must_continue = "count", False, False
    return request


def _read_tools(request: Request, fields: _Request) -> None:
    for index, raw in enumerate(fields.tools or ()):
        tool = shaped(raw, _Tool, f"tools[{index}]")
        if is_hosted(raw):
            request.dropped.append(f"tools.{tool.type}")
        elif tool.type and tool.type != "custom":
            request.native_only.append(f"tools[{index}]")
        elif not tool.name:
            raise invalid(f"tools[{index}].name", "is missing")
        else:
            schema = tool.input_schema or NO_PARAMETERS
            request.tools.append(Tool(tool.name, tool.description or "", schema, tool.strict))
            sort_unread(request, raw, _Tool, prefix="tools.")
    if choice := fields.tool_choice:
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "is missing")
        request.tool_choice = choice.type if choice.type in ("auto", "none") else "required"
        request.chosen_tool = choice.name if choice.type == "tool" else None
        if choice.disable_parallel_tool_use:
            request.parallel_calls = False


def _blocks(content: object, field: str) -> list[Json]:
    """The body's own blocks, not copies, so that an image can be put right where it lies."""
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list):
        raise invalid(field, "must be a string or a list of blocks")
    return content


def _read_content(request: Request, content: object, field: str, role: Role) -> list[Part]:
    parts: list[Part] = []
    for index, raw in enumerate(_blocks(content, field)):
        where = f"{field}[{index}]"
        block = _read_block(request, raw, where)
        match block.type, role:
            case "thinking", "assistant":
                parts.append(Thinking(block.thinking, block.signature or "", NAME))
            case "tool_use", "assistant":
                if not block.name:
                    raise invalid(f"{where}.name", "is missing")
                parts.append(ToolCall(block.id, block.name, arguments_text(block.input)))
            case "tool_result", "user":
                inner = _read_nested(request, block.content, f"{where}.content")
                parts.append(ToolResult(block.tool_use_id, inner, is_error=bool(block.is_error)))
            case "thinking" | "tool_use" | "tool_result", _:
                raise invalid(where, f"is a {block.type} block, which a {role} message cannot hold")
            case "redacted_thinking", _:
                request.hints.append("messages.redacted_thinking")
            case kind, _ if kind.endswith(HOSTED_BLOCKS):
                request.dropped.append(f"messages.{kind}")
            case _:
                parts += _read_plain(request, block, raw, where)
    return parts


def _read_block(request: Request, raw: Json, field: str) -> _Block:
    block = shaped(raw, _Block, field)
    request.hints += (name for name in ("cache_control", "citations") if getattr(block, name))
    return block


def _read_nested(request: Request, content: object, field: str) -> list[Content]:
    parts: list[Content] = []
    for index, raw in enumerate(_blocks(content, field)):
        where = f"{field}[{index}]"
        parts += _read_plain(request, _read_block(request, raw, where), raw, where)
    return parts


def _read_plain(request: Request, block: _Block, raw: Json, field: str) -> list[Content]:
    heading = [Text(text) for text in (block.title, block.context) if text]
    match block.type, block.source:
        case "text", _:
            return [Text(block.text)]
        case "image", _Source(type="base64" | "url") as source:
            given = source.url if source.type == "url" else source.data
            image = read_image(given or "", f"{field}.source", source.media_type)
            raw["source"] = image_source(image)  # so that an engine gets exactly what was checked
            return [image]
        case "document", _Source(type="text", data=str(text)):
            return [*heading, Text(text)]
        case "document", _Source(type="base64", data=str(data), media_type=kind):
            file = read_file(data, field, kind or "", block.title or "")
            return [Text(block.context), file] if block.context else [file]
        case "document", _Source(type="content", content=content):
            return [*heading, *_read_nested(request, content, f"{field}.source.content")]
        case "search_result", str(origin):
            found = _read_nested(request, block.content, f"{field}.content")
            return [*heading, Text(f"Source: {origin}"), *found]
        case "tool_reference", _:  # how Claude Code's tool search answers
            return [Text(f"The tool {block.tool_name} is available.")]
        case "compaction", _ if isinstance(block.content, str):
            return [Text(block.content)]
    return [foreign_part(request, field, raw)]


def image_source(image: Image) -> Json:
    if image.url:
        return {"type": "url", "url": image.url}
    return {"type": "base64", "media_type": image.media_type, "data": image.data}
