"""A client's generateContent or countTokens request, read."""

from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from tokenferry.dialects.gemini.common import NAME, respell
from tokenferry.dialects.gemini.schema import json_schema
from tokenferry.dialects.openai.chat_request import NO_PARAMETERS
from tokenferry.dialects.unknown import as_text
from tokenferry.dialects.wire import (
    LimitOrZero,
    Stops,
    arguments_text,
    dumps,
    foreign_part,
    left_to_the_engine,
    limit_tokens,
    loosely_shaped,
    note_fetches,
    note_objections,
    numbers,
    objects,
    read_as,
    remove,
    section,
    shaped,
    sort_unread,
)
from tokenferry.turn.events import Count
from tokenferry.turn.failure import Failure, invalid, uncarried
from tokenferry.turn.history import fuse, pair_results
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

SAMPLING: Final = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
ROLES: Final[dict[str, Role]] = {
    "": "user",
    "user": "user",
    "function": "user",
    "tool": "user",
    "model": "assistant",
    "assistant": "assistant",
    "system": "system",
}
_MEANINGFUL: Final = frozenset("responseFormat speechConfig imageConfig translationConfig".split())
#: What routing and the guards read, which therefore cannot be left for an engine to judge.
_CHECKED: Final = ("contents", "tools", "generationConfig", "maxOutputTokens", "candidateCount")
#: Parts that other APIs lack, and that hold only words.
_WORDY: Final = frozenset({"executableCode", "codeExecutionResult", "audioTranscription"})
_ENUM: Final = "text/x.enum"
#: Fields that describe a part, and are not its content.
_ABOUT: Final = frozenset({"thought", "thoughtSignature", "partMetadata", "mediaResolution"})


class _Blob(Struct, rename="camel"):
    mime_type: str = ""
    data: str = ""
    file_uri: str = ""


class _Call(Struct):
    name: str
    id: str = ""
    args: Json | None = None


class _Response(Struct):
    name: str = ""
    id: str = ""
    response: Any = None
    parts: list[Json] = []


class _Part(Struct, rename="camel"):
    text: str | None = None
    thought: bool = False
    inline_data: _Blob | None = None
    file_data: _Blob | None = None
    function_call: _Call | None = None
    function_response: _Response | None = None
    thought_signature: str = ""


class _Content(Struct):
    role: str = ""
    parts: list[Json] = []


class _Declaration(Struct, rename="camel"):
    name: str
    description: str = ""
    parameters: Json | None = None
    parameters_json_schema: Json | None = None


class _Calling(Struct, rename="camel"):
    mode: str = "AUTO"
    allowed_function_names: list[str] = []


class _ToolConfig(Struct, rename="camel"):
    function_calling_config: _Calling | None = None


class _Thinking(Struct, rename="camel"):
    include_thoughts: bool = False
    thinking_budget: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    thinking_level: str = ""


class _Config(Struct, rename="camel"):
    max_output_tokens: LimitOrZero | None = None
    stop_sequences: Stops = []
    candidate_count: int = 1
    temperature: float | None = None
    topP: float | None = None
    topK: int | None = None
    seed: int | None = None
    presencePenalty: float | None = None
    frequencyPenalty: float | None = None
    response_mime_type: str = ""
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    response_modalities: list[str] = []
    thinking_config: _Thinking | None = None
    response_logprobs: bool = False
    logprobs: Count | None = None


class _Request(Struct, rename="camel"):
    contents: list[Json]
    model: str = ""
    system_instruction: _Content | None = None
    tools: list[Json] = []
    tool_config: _ToolConfig | None = None
    generation_config: Json | None = None


def read(body: Json) -> Request:
    respell(body)
    if body.get("cachedContent"):
        raise uncarried("cachedContent", "this relay stores nothing; resend the contents")
    if isinstance(instruction := body.get("systemInstruction"), str):
        body["systemInstruction"] = {"parts": [{"text": instruction}]}
    fields, objections = loosely_shaped(body, _Request, _CHECKED)
    if not fields.contents:
        raise invalid("contents", "must hold at least one turn")
    request = Request()
    note_objections(request, body, objections)
    remove(request, body, ("store",))
    sort_unread(request, body, _Request)
    if system := fields.system_instruction:
        parts = _read_parts(request, system.parts, "systemInstruction", "system")
        request.messages.append(Message("system", parts))
    for index, raw in enumerate(fields.contents):
        message = _read_turn(request, raw, f"contents[{index}]")
        if request.messages and request.messages[-1].role == message.role == "assistant":
            request.messages[-1].parts += message.parts  # the SDKs keep an answer chunk by chunk
        else:
            request.messages.append(message)
    for message in request.messages:
        if message.role == "assistant":
            message.parts = fuse(message.parts)
    pair_results(request.messages)
    _read_tools(request, fields)
    _read_config(request, fields.generation_config or {})
    return request


def read_count(body: Json) -> Request:
    respell(body)
    if inner := section(body, "generateContentRequest"):
        body.clear()
        body |= inner
    request = read(body)
    request.operation = "count"
    return request


def _read_config(request: Request, raw: Json) -> None:
    config, objections = loosely_shaped(raw, _Config, _CHECKED, "generationConfig")
    note_objections(request, raw, objections, "generationConfig")
    sort_unread(request, raw, _Config, _MEANINGFUL, "generationConfig.")
    if config.candidate_count > 1:
        raise uncarried("generationConfig.candidateCount", "a stream holds only one candidate")
    limit_tokens(request, config.max_output_tokens, "generationConfig.maxOutputTokens")
    if config.response_logprobs:
        request.logprobs = config.logprobs or 0
    elif config.logprobs:
        request.hints.append("generationConfig.logprobs")
    request.stop = [stop for stop in config.stop_sequences if stop]
    request.sampling = numbers(config, SAMPLING)
    if any(modality.upper() != "TEXT" for modality in config.response_modalities):
        request.native_only.append("generationConfig.responseModalities")
    schema = config.response_json_schema
    if schema is None and config.response_schema is not None:
        schema = json_schema(config.response_schema)
    if config.response_mime_type == _ENUM and schema:
        request.reply_options["enum"] = True  # other engines write it as JSON, in quotes
    elif config.response_mime_type not in ("", "text/plain", "application/json"):
        request.native_only.append("generationConfig.responseMimeType")
    if schema is not None or config.response_mime_type == "application/json":
        request.format = Format(schema)
    if wish := config.thinking_config:
        request.reply_options["thoughts"] = wish.include_thoughts
        budget, level = wish.thinking_budget, wish.thinking_level.lower()
        effort = level if level and not level.endswith("unspecified") else None
        if wish.include_thoughts or effort or budget is not None:
            request.thinking = ThinkingWish(budget != 0, effort, max(budget or 0, 0) or None)


def _read_tools(request: Request, fields: _Request) -> None:
    for index, tool in enumerate(fields.tools):
        request.dropped += (f"tools.{name}" for name in tool if name != "functionDeclarations")
        where = f"tools[{index}].functionDeclarations"
        with left_to_the_engine(request, declarations := tool.get("functionDeclarations", [])):
            _read_declarations(request, declarations, where)
    calling = (fields.tool_config and fields.tool_config.function_calling_config) or _Calling()
    if allowed := set(calling.allowed_function_names):
        request.tools = [tool for tool in request.tools if tool.name in allowed]
    match calling.mode.upper():
        case "NONE":
            request.tool_choice = "none"
        case "ANY":
            request.tool_choice = "required"
            request.chosen_tool = allowed.pop() if len(allowed) == 1 else None
        case mode if mode not in ("AUTO", "VALIDATED", "MODE_UNSPECIFIED"):
            field = "toolConfig.functionCallingConfig.mode"
            request.object_to(invalid(field, "must be AUTO, ANY or NONE"))


def _read_declarations(request: Request, declarations: Any, field: str) -> None:
    try:
        for index, raw in enumerate(shaped(declarations, list[Json], field)):
            each = read_as(request, raw, _Declaration, f"{field}[{index}]", "tools.")
            schema = each.parameters_json_schema or json_schema(each.parameters or {})
            request.tools.append(Tool(each.name, each.description, schema or NO_PARAMETERS))
    except Failure:
        request.tools.append(Tool("", "", {"": declarations}))  # so the rules for tools still apply
        raise


def _read_turn(request: Request, raw: Json, field: str) -> Message:
    with left_to_the_engine(request, raw):
        content = read_as(request, raw, _Content, field, "contents.")
        if (role := ROLES.get(content.role.lower())) is None:
            raise invalid(f"{field}.role", "must be user or model")
        return Message(role, _read_parts(request, content.parts, field, role))
    return Message("user", [as_text(raw)])  # for its size and its prefix


def _read_parts(request: Request, raw_parts: list[Json], field: str, role: Role) -> list[Part]:
    parts: list[Part] = []
    for index, raw in enumerate(raw_parts):
        with left_to_the_engine(request, raw):
            parts += _read_any(request, raw, f"{field}.parts[{index}]", role)
    return parts


def _read_any(request: Request, raw: Json, field: str, role: Role) -> list[Part]:
    part = _read_part(request, raw, field)
    parts: list[Part] = []
    if role == "assistant" and (part.thought or part.thought_signature):
        text = (part.text or "") if part.thought else ""
        parts.append(Thinking(text, part.thought_signature, NAME))
        if part.thought and part.text is not None:
            return parts
    if call := part.function_call:
        if role != "assistant":
            raise invalid(field, "is a functionCall, which belongs in a turn of the model")
        return [*parts, ToolCall(call.id, call.name, arguments_text(call.args))]
    if response := part.function_response:
        if role != "user":
            raise invalid(field, "is a functionResponse, which belongs in a turn of the user")
        return [_read_response(request, response, f"{field}.functionResponse")]
    return [*parts, *_read_plain(request, part, raw, field)]


def _read_part(request: Request, raw: Json, field: str) -> _Part:
    part = read_as(request, raw, _Part, field, "parts.")
    if part.thought_signature:
        request.hints.append("parts.thoughtSignature")
    held = (part.text, part.inline_data, part.file_data, part.function_call, part.function_response)
    if sum(content is not None for content in held) > 1:
        raise invalid(field, "holds more than one kind of content")
    return part


def _read_response(request: Request, response: _Response, field: str) -> ToolResult:
    result = ToolResult(response.id, [], response.name)
    value = response.response
    if isinstance(value, dict) and len(value) == 1 and value.keys() & {"output", "result", "error"}:
        result.is_error = bool(value.get("error"))
        [inner] = value.values()
        value = inner if isinstance(inner, str) and inner else value
    if value is not None:
        result.parts.append(Text(value if isinstance(value, str) else dumps(value).decode()))
    for index, raw in enumerate(objects(response.parts)):
        where = f"{field}.parts[{index}]"
        result.parts += _read_plain(request, _read_part(request, raw, where), raw, where)
    return result


def _read_plain(request: Request, part: _Part, raw: Json, field: str) -> list[Content]:
    if part.text is not None:
        return [Text(part.text)] if part.text else []
    if blob := part.inline_data:
        if blob.mime_type.lower().startswith("image/") or not blob.mime_type:
            return [read_image(blob.data, f"{field}.inlineData", blob.mime_type)]
        return [read_file(blob.data, f"{field}.inlineData", blob.mime_type)]
    if (file := part.file_data) and file.file_uri and file.mime_type.startswith("image/"):
        return [Image(file.mime_type, url=file.file_uri)]
    if raw.keys() & _WORDY and not part.file_data:
        note_fetches(request, field, raw, ())
        return [as_text({name: raw[name] for name in raw if name in _WORDY})]
    return [foreign_part(request, field, raw)] if raw.keys() - _ABOUT else []
