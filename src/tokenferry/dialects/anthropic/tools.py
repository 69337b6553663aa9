"""A Messages request's tools: those in `tools`, and those that its messages add and remove."""

from collections.abc import Container, Iterator
from typing import Final

from tokenferry.dialects.wire import objects, section
from tokenferry.turn.request import Json

TOOL_CHANGES: Final = ("tool_addition", "tool_removal")
#: The client runs these, but their definitions are built into Claude.
_BUILT_IN: Final = ("bash_", "text_editor_", "computer_", "memory_", "browser_toolset_", "wait_")


def is_hosted(tool: Json) -> bool:
    kind = str(tool.get("type") or "custom")
    return kind != "custom" and not kind.startswith(_BUILT_IN)


def tool_changes(body: Json) -> Iterator[tuple[str, Json]]:
    """Each block that adds or removes a tool, after the field of its message."""
    for index, message in enumerate(body["messages"]):
        for block in objects(message.get("content")):
            summed_up = block.get("type") == "compaction"
            for change in objects(block.get("tool_changes")) if summed_up else (block,):
                if change.get("type") in TOOL_CHANGES:
                    yield f"messages[{index}]", change


def declared_tools(body: Json) -> list[tuple[str, Json]]:
    """Every definition of a tool, hosted or not, after the field that holds it."""
    found = [(f"tools[{index}]", tool) for index, tool in enumerate(objects(body.get("tools")))]
    for field, change in tool_changes(body):
        if definition := section(section(change, "tool"), "definition"):
            found.append((f"{field}.tool_addition", definition))
    return found


def current_tools(body: Json) -> list[tuple[str, Json]]:
    """The client's own tools that the model may call at the end of the conversation."""
    tools = {
        _key(tool): (field, tool) for field, tool in declared_tools(body) if not is_hosted(tool)
    }
    offered: dict[str, bool] = {}
    for _, change in tool_changes(body):
        tool = section(change, "tool")
        if tool.get("type") in ("tool_reference", "tool_definition"):
            offered[_key(section(tool, "definition") or tool)] = change["type"] == "tool_addition"
    return [found for key, found in tools.items() if offered.get(key, True)]


def _key(tool: Json) -> str:
    """A set of tools has a type, and no name."""
    return str(tool.get("name") or tool.get("type"))


def concerns_hosted(change: Json, hosted_names: Container[str]) -> bool:
    """Whatever is not plainly about a tool that the client runs counts as hosted."""
    match change.get("tool"):
        case {"definition": dict(definition)}:
            return change["tool"].get("type") != "tool_definition" or is_hosted(definition)
        case {"type": "tool_reference", "name": str(name)}:
            return name in hosted_names
    return True
