"""Custom tools and namespaces flattened into the plain functions that every engine knows."""

from typing import Any, Final

from msgspec import Struct

from tokenferry.dialects.openai.chat_request import NO_PARAMETERS
from tokenferry.dialects.wire import (
    dumps,
    left_to_the_engine,
    object_arguments,
    objects,
    read_as,
    safe_name,
    section,
    shaped,
)
from tokenferry.turn.failure import Failure, invalid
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
    type: str = ""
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
        unread: list[Tool] = []
        for field, tools in lists:
            for index, raw in enumerate(shaped(tools or [], list[Json], field)):
                try:
                    found += self._read(raw, f"{field}[{index}]", None)
                except Failure as failure:
                    if raw.get("type") != "function":  # no engine gets it as it is
                        raise
                    with left_to_the_engine(self._request, raw):
                        raise failure
                    unread.append(Tool("", "", raw))
        if len(found) > _MAX_TOOLS:
            raise invalid("tools", f"has more than {_MAX_TOOLS} entries")
        self._taken.update(tool.name for tool, space in found if space is None)
        offered: dict[str, Tool] = {}
        for tool, space in found:
            namespace, custom = space.name if space else None, tool.type == "custom"
            name = self.flat(tool.name, namespace)
            if namespace or custom:
                self.originals[name] = Original(tool.name, namespace, custom)
            offered[name] = self._function(name, tool, space)
        self._request.tools = [*offered.values(), *unread]

    def _read(self, raw: Json, field: str, space: _Tool | None) -> list[tuple[_Tool, _Tool | None]]:
        kind = raw.get("type", "function")
        if kind not in ("function", "custom") and (kind != "namespace" or space):
            self._request.dropped.append(f"tools.{kind}")
            return []
        tool = read_as(self._request, raw, _Tool, field, "tools.")
        if kind == "namespace":
            inner = enumerate(tool.tools)
            return [x for i, each in inner for x in self._read(each, f"{field}.tools[{i}]", tool)]
        if not tool.name:
            raise invalid("tools", f"holds a {tool.type} tool without a name")
        return [(tool, space)]

    def update(self, changes: list[Json]) -> None:
        """Apply the `tools` of `configuration_update` items, whose definitions were offered."""
        names = {tool.name for tool in self._request.tools}
        spaces: dict[str | None, set[str]] = {}
        for flat, original in self.originals.items():
            spaces.setdefault(original.namespace, set()).add(flat)

        def named(tool: Json) -> set[str]:
            name, namespace = str(tool.get("name")), str(tool.get("namespace") or "")
            if tool.get("type") != "namespace":
                plain = tool.get("type", "function") in ("function", "custom")
                return {self.flat(name, namespace)} if plain else set()
            inner = {self.flat(str(each.get("name")), name) for each in objects(tool.get("tools"))}
            return inner or spaces.get(name, set())

        if len(changes) > _MAX_TOOLS:
            raise invalid("input", f"changes the tools more than {_MAX_TOOLS} times")
        for change in changes:
            if isinstance(change.get("replace"), list):
                names = set()
            for tool in objects(change.get("remove")):
                names -= named(tool)
            for entry in _entries(change):
                names |= named(section(entry, "definition") or section(entry, "reference"))
        self._request.tools = [tool for tool in self._request.tools if tool.name in names]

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


def _entries(change: Json) -> list[Json]:
    return objects(change.get("replace")) + objects(change.get("add"))


def definitions(change: Json) -> list[Json]:
    """The tools that the `tools` of a `configuration_update` item define."""
    return [found for entry in _entries(change) if (found := section(entry, "definition"))]


def custom_arguments(text: str) -> str:
    return dumps({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """Small models misname the one field, or write the input bare."""
    fields = object_arguments(arguments)
    if fields is None:
        return arguments
    values = [fields["input"]] if "input" in fields else list(fields.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
