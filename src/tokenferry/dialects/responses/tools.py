"""Custom tools and namespaces flattened into the plain functions that every engine knows."""

from typing import Any, Final

from msgspec import Struct

from tokenferry.dialects.openai.chat_request import NO_PARAMETERS
from tokenferry.dialects.wire import dumps, object_arguments, safe_name, shaped
from tokenferry.turn.failure import invalid
from tokenferry.turn.request import Json, Request, Tool

#: A namespace's description is repeated in each of its tools, so it must be short.
_MAX_PREAMBLE: Final = 1000
_MAX_TOOLS: Final = 4096
_ONE_STRING: Final[Json] = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as is."}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: list[Json] = []


class Original(Struct, frozen=True):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    """Gives out the same names for the same request, on the relay and on any worker."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._flat: dict[tuple[str | None, str], str] = {}
        self._taken: set[str] = set()
        #: By flat name, the tools that must be turned back when the model calls them.
        self.originals: dict[str, Original] = {}

    def offer(self, lists: list[tuple[str, Any]]) -> None:
        """`lists`: every list of tools in the request, each with its field's name."""
        found: list[tuple[_Tool, _Tool | None]] = []
        for field, tools in lists:
            for index, tool in enumerate(shaped(tools or [], list[_Tool], field)):
                if tool.type == "namespace":
                    inner = shaped(tool.tools, list[_Tool], f"{field}[{index}].tools")
                    found += ((each, tool) for each in inner)
                else:
                    found.append((tool, None))
        if len(found) > _MAX_TOOLS:
            raise invalid("tools", f"has more than {_MAX_TOOLS} entries")
        self._taken.update(tool.name for tool, space in found if space is None)
        offered: dict[str, Tool] = {}
        for tool, space in found:
            if tool.type not in ("function", "custom"):
                self._request.dropped.append(f"tools.{tool.type}")
                continue
            if not tool.name:
                raise invalid("tools", f"holds a {tool.type} tool without a name")
            namespace, custom = space.name if space else None, tool.type == "custom"
            name = self.flat(tool.name, namespace)
            if namespace or custom:
                self.originals[name] = Original(tool.name, namespace, custom)
            offered[name] = self._function(name, tool, space)
        self._request.tools = list(offered.values())

    def _function(self, name: str, tool: _Tool, space: _Tool | None) -> Tool:
        lines = [(space.description or "")[:_MAX_PREAMBLE] if space else "", tool.description]
        if tool.type == "custom" and (grammar := tool.format) and grammar.definition:
            lines.append(f"`input` must match this {grammar.syntax} grammar:\n{grammar.definition}")
            self._request.dropped.append("tools.format")  # the model is told, but not held to it
        schema = _ONE_STRING if tool.type == "custom" else tool.parameters or NO_PARAMETERS
        return Tool(name, "\n\n".join(filter(None, lines)), schema, tool.strict)

    def flat(self, name: str, namespace: str | None) -> str:
        if not namespace:
            return name
        if len(namespace) > 256:
            raise invalid("namespace", "is longer than 256 characters")
        if (namespace, name) not in self._flat:
            joined = f"{namespace.removesuffix('__')}__{name}"
            flat = safe_name(joined)
            while flat in self._taken:
                flat = safe_name(joined, salt=f"{namespace}\0{flat}")
            self._taken.add(flat)
            self._flat[namespace, name] = flat
        return self._flat[namespace, name]


def custom_arguments(text: str) -> str:
    return dumps({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """Small models misname the one field, or write the input bare."""
    fields = object_arguments(arguments)
    if fields is None:
        return arguments
    values = [fields["input"]] if "input" in fields else list(fields.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
