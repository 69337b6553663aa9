"""Chat and generate requests, read and written."""

from typing import Any, Final

from msgspec import Struct, structs

from tokenferry.dialects.effort import common_effort
from tokenferry.dialects.ollama.schema import Inliner
from tokenferry.dialects.openai.chat_request import (
    continue_messages,
    read_role,
    read_tools,
    write_tools,
)
from tokenferry.dialects.openai.common import SAMPLING
from tokenferry.dialects.wire import (
    LooseTokenLimit,
    Stops,
    arguments_text,
    no_such_file,
    numbers,
    objects,
    present,
    replayed_arguments,
    section,
    shaped,
    sort_unread,
    write_sampling,
)
from tokenferry.turn.failure import Failure, Kind, invalid, uncarried
from tokenferry.turn.history import arrange, pair_results, result_text, split_results, text_of
from tokenferry.turn.images import read_image
from tokenferry.turn.request import (
    Content,
    File,
    Format,
    Image,
    Json,
    Message,
    Part,
    Request,
    Text,
    Thinking,
    ThinkingWish,
    ToolCall,
    ToolResult,
)

_MEANINGFUL: Final = frozenset(
    {"template", "context", "logprobs", "top_logprobs", "width", "height", "steps"}
)


class _Options(Struct):
    num_predict: LooseTokenLimit | None = None
    stop: str | Stops | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None


class _Common(Struct, kw_only=True):
    model: str = ""
    stream: bool | None = None
    options: Json | None = None
    format: str | Json | None = None
    think: bool | str | None = None


class _Function(Struct):
    name: str
    arguments: str | Json | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Chat(_Common, kw_only=True):
    messages: list[_Message] | None = None
    tools: Any = None


class _Generate(_Common, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None


def fold_keys(body: Json) -> None:
    """Go reads field names in any case, so `Model` must not slip past a check on `model`."""
    for name in [name for name in body if name != name.casefold()]:
        body[name.casefold()] = body.pop(name)


def is_load_only(request: Request) -> bool:
    """With nothing to answer, Ollama's routes only load or unload the model."""
    return "load_only" in request.reply_options


def _read_common(body: Json, fields: _Common) -> Request:
    options = shaped(fields.options or {}, _Options, "options")
    stops = [options.stop] if isinstance(options.stop, str) else options.stop or []
    request = Request(
        model=fields.model,
        stream=fields.stream is not False,
        max_tokens=max(options.num_predict or 0, 0) or None,
        stop=[stop for stop in stops if stop],
        sampling=numbers(options, SAMPLING),
    )
    sort_unread(request, body, type(fields), _MEANINGFUL)
    sort_unread(request, fields.options or {}, _Options, prefix="options.")
    if isinstance(fields.format, dict):
        request.format = Format(fields.format)
    elif fields.format and fields.format.lower() == "json":
        request.format = Format()
    elif fields.format:
        raise invalid("format", 'must be "json" or a JSON schema')
    if isinstance(fields.think, bool):
        request.thinking = ThinkingWish(fields.think)
    elif fields.think:
        request.thinking = ThinkingWish(fields.think != "none", fields.think)
    return request


def _note_load_only(request: Request, body: Json) -> None:
    unload = body.get("keep_alive") in (0, "0", "0s", "0m")
    request.reply_options["load_only"] = "unload" if unload else "load"


def _read_content(text: str | None, images: list[str] | None, field: str) -> list[Content]:
    parts: list[Content] = [
        read_image(image, f"{field}images[{index}]") for index, image in enumerate(images or ())
    ]
    return [*parts, Text(text)] if text else parts


def read_chat(body: Json) -> Request:
    fold_keys(body)
    for raw in objects(body.get("messages")):
        fold_keys(raw)
    fields = shaped(body, _Chat)
    request = _read_common(body, fields)
    for index, message in enumerate(fields.messages or ()):
        role = read_role(message.role, f"messages[{index}].role")
        content = _read_content(message.content, message.images, f"messages[{index}].")
        parts: list[Part] = [Thinking(message.thinking)] if message.thinking else []
        if message.role.lower() == "tool":
            parts.append(ToolResult(message.tool_call_id or "", content, message.tool_name or ""))
        else:
            parts += content
        parts += (
            ToolCall(call.id or "", call.function.name, arguments_text(call.function.arguments))
            for call in message.tool_calls or ()
        )
        request.messages.append(Message(role, parts))
    pair_results(request.messages)
    read_tools(request, fields.tools)
    if not request.messages:
        _note_load_only(request, body)
    return request


def read_generate(body: Json) -> Request:
    fold_keys(body)
    fields = shaped(body, _Generate)
    request = _read_common(body, fields)
    if fields.raw or fields.suffix:
        request.prompt, request.suffix = fields.prompt or "", fields.suffix or ""
        request.must_be_raw = True
        request.native_only += (name for name in ("images", "system") if body.get(name))
    else:
        if fields.system:
            request.messages.append(Message("system", [Text(fields.system)]))
        request.messages.append(Message("user", [*_read_content(fields.prompt, fields.images, "")]))
    if not fields.prompt:
        _note_load_only(request, body)
    return request


def _write_common(request: Request) -> Json:
    options = write_sampling(request, SAMPLING) | present(stop=request.stop or None)
    # Left to itself, Ollama cuts a long prompt, and slides its window over a long answer, silently.
    body: Json = {"options": options, "truncate": False, "shift": False}
    if request.format:
        body["format"] = request.format.schema or "json"
    if wish := request.thinking:
        body["think"] = wish.enabled and (common_effort(wish) or True)
    return _adopt_common(body, request)


def _adopt_common(body: Json, request: Request) -> Json:
    options = section(body, "options") | present(
        num_predict=request.max_tokens, stop=request.stop or None
    )
    if request.thinking is None:
        body.pop("think", None)
    if body.pop("_debug_render_only", None):  # it would show the owner's system prompt
        request.dropped.append("_debug_render_only")
    return body | {"model": request.model, "stream": True, "options": options}


def _write_content(role: str, parts: list[Part] | list[Content]) -> Json:
    if file := next((part for part in parts if isinstance(part, File)), None):
        raise no_such_file(file)
    images = [part for part in parts if isinstance(part, Image)]
    if any(image.url for image in images):
        raise uncarried("image URL", "Ollama takes images only as base64")
    return present(role=role, content=text_of(parts), images=[i.data for i in images] or None)


def _write_messages(request: Request) -> list[Json]:
    system, turns = arrange(request.messages)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        if turn.role == "assistant":
            calls = [
                {
                    "id": p.id,
                    "function": {"name": p.name, "arguments": replayed_arguments(p.arguments)},
                }
                for p in turn.parts
                if isinstance(p, ToolCall)
            ]
            thinking = "".join(part.text for part in turn.parts if isinstance(part, Thinking))
            more = present(thinking=thinking or None, tool_calls=calls or None)
            messages.append(_write_content("assistant", turn.parts) | more)
            continue
        results, rest = split_results(turn.parts)
        messages += (
            {
                "role": "tool",
                "content": result_text(r),
                "tool_name": r.name,
                "tool_call_id": r.call_id,
            }
            for r in results
        )
        if rest or not results:
            messages.append(_write_content("user", rest))
    return messages


def write_chat(request: Request) -> Json:
    body = _write_common(request) | {"messages": _write_messages(request)}
    if tools := request.offered_tools():
        plain = Inliner().plain
        body["tools"] = write_tools([structs.replace(t, schema=plain(t.schema)) for t in tools])
    if request.tool_choice == "required":
        if request.format:
            raise uncarried("tool_choice", "Ollama cannot force a call under an answer's format")
        body["format"] = _forced_call_schema(request)
    return body


def _forced_call_schema(request: Request) -> Json:
    """Ollama ignores `tool_choice`, but it can hold an answer to the shape of a call."""
    shapes = []
    shared: Json = {}
    for tool in request.offered_tools():
        schema = dict(tool.schema)
        for key in ("$defs", "definitions"):  # references start from the document's root
            if isinstance(definitions := schema.pop(key, None), dict):
                held = shared.setdefault(key, {})
                if any(held.get(name, each) != each for name, each in definitions.items()):
                    raise uncarried("tool_choice", f"two tools' schemas clash in `{key}`")
                held |= definitions
        properties = {"name": {"const": tool.name}, "arguments": schema}
        shapes.append({"type": "object", "properties": properties, "required": list(properties)})
    return {"anyOf": shapes, **shared}


def write_generate(request: Request) -> Json:
    # Filling in the middle is the template's work, so it is not raw.
    mode = {"suffix": request.suffix} if request.suffix else {"raw": True}
    if not request.prompt:
        raise uncarried("prompt", "Ollama takes an empty prompt as an order to load the model")
    return _write_common(request) | {"prompt": request.prompt, **mode}


def adopt_chat(body: Json, request: Request, continuation: str) -> Json:
    body["messages"] = messages = objects(body.get("messages"))
    if not messages or _needs_mending(messages):
        body["messages"] = _write_messages(request)
    elif continuation:
        continue_messages(messages, continuation)
    if request.dropped:  # Ollama would offer a hosted tool as a function without a name
        body["tools"] = [tool for tool in objects(body.get("tools")) if section(tool, "function")]
    return _adopt_common(body, request)


def _needs_mending(messages: list[Json]) -> bool:
    """Whether Ollama would refuse these, or leave some out, as they stand."""
    return any(
        message["role"].lower() == "developer"
        or not all(map(_is_plain_base64, message.get("images") or ()))
        or any(
            isinstance(call["function"].get("arguments"), str)
            for call in objects(message.get("tool_calls"))
        )
        for message in messages
    )


def _is_plain_base64(image: str) -> bool:
    return len(image) % 4 == 0 and not any(mark in image for mark in ":-_ ")


def adopt_generate(body: Json, request: Request, continuation: str) -> Json:
    if continuation:
        if request.prompt is None:
            raise Failure(Kind.DECLINED, "/api/generate cannot continue an answer unless it is raw")
        body["prompt"] = request.prompt
    if body.get("images") and request.messages:
        body["images"] = _write_content("user", request.messages[-1].parts).get("images")
    return _adopt_common(body, request)
