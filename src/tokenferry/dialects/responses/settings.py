"""The settings that every response repeats, in the shapes that Open Responses requires of them."""

from typing import Any, Final, Literal

from msgspec import UNSET, Struct, UnsetType, ValidationError, convert, to_builtins

from tokenferry.dialects.wire import objects, present, section
from tokenferry.turn.request import Json

_Mode = Literal["auto", "none", "required"]


class _Named(Struct):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | UnsetType = UNSET


class _Allowed(Struct):
    type: Literal["allowed_tools"]
    tools: list[_Named]
    mode: _Mode = "auto"


class _Schema(Struct, tag="json_schema"):
    schema: Json
    name: str = "response"
    description: str | None = None
    strict: bool = False


class _Plain(Struct, tag="text"):
    pass


class _AnyObject(Struct, tag="json_object"):
    pass


class _Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


#: Each setting's shape, and its value where neither client nor engine gives one that fits.
_SETTINGS: Final[dict[str, tuple[Any, object]]] = {
    "instructions": (str, None),
    "previous_response_id": (str, None),
    "store": (bool, False),
    "background": (bool, False),
    "tools": (list, []),
    "tool_choice": (_Mode | dict, "auto"),
    "parallel_tool_calls": (bool, True),
    "max_tool_calls": (int, None),
    "max_output_tokens": (int, None),
    "text": (dict, {"format": {"type": "text"}}),
    "reasoning": (dict, None),
    "temperature": (float, 1),
    "top_p": (float, 1),
    "presence_penalty": (float, 0),
    "frequency_penalty": (float, 0),
    "top_logprobs": (int, 0),
    "truncation": (Literal["auto", "disabled"], "disabled"),
    "service_tier": (str, "default"),
    "metadata": (dict, {}),
    "safety_identifier": (str, None),
    "prompt_cache_key": (str, None),
}
DEFAULTS: Final = {name: default for name, (_, default) in _SETTINGS.items()}


def fitting(fields: Json) -> Json:
    """A client's or an engine's fields, each setting completed, or left out if it cannot fit."""
    fitted = {}
    for name, value in fields.items():
        if name not in _SETTINGS:
            fitted[name] = value
        elif _fit(value, _SETTINGS[name][0]) is not None:
            fitted |= present(**{name: _complete(name, value)})
    return fitted


def _fit(value: object, shape: Any) -> Any:
    """`value` with the defaults of `shape`, or None if it has another shape."""
    try:
        return to_builtins(convert(_without_nulls(value), shape))
    except (ValidationError, OverflowError):
        return None


def _without_nulls(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {name: each for name, each in value.items() if each is not None}


def _complete(name: str, value: Any) -> object:
    match name:
        case "tools":
            return list(filter(None, map(_tool, objects(value))))
        case "tool_choice" if isinstance(value, dict):
            return _fit(value, _Named) or _fit(value, _Allowed)
        case "text":
            form = _fit(section(value, "format"), _Schema | _Plain | _AnyObject)
            verbosity = _fit(value.get("verbosity"), Literal["low", "medium", "high"])
            return present(format=form or {"type": "text"}, verbosity=verbosity)
        case "reasoning":
            efforts = Literal["none", "low", "medium", "high", "xhigh"]
            effort = _fit(value.get("effort"), efforts)
            summary = _fit(value.get("summary"), Literal["auto", "concise", "detailed"])
            return {**value, "effort": effort, "summary": summary}
    return value


def _tool(tool: Json) -> Json | None:
    """Hosted tools are left out, since they are never offered to the model."""
    match tool.get("type", "function"):
        case "function" if function := _fit(tool, _Function):
            return {**tool, **function}
        case "custom":
            return tool
        case "namespace":
            return {"description": "", **tool}
    return None
