"""A tool's schema in the part of JSON Schema that Ollama reads.

Ollama 0.24 refuses a request with `true` for a property's schema, and shows the model nothing of
a property that is a `$ref`, which is how Pydantic writes every nested model and enum.
"""

from typing import Any, Final

from tokenferry.dialects.wire import dumps, section
from tokenferry.turn.request import Json

#: For one request. References can multiply a schema's size, so those beyond this stay as they are.
_MAX_INLINED_BYTES: Final = 2**20
_MAX_DEPTH: Final = 16


class Inliner:
    def __init__(self) -> None:
        self._room = _MAX_INLINED_BYTES

    def plain(self, schema: Json) -> Json:
        return self._node(schema, schema, (), 0)

    def _node(self, node: Any, root: Json, open_refs: tuple[str, ...], depth: int) -> Json:
        if not isinstance(node, dict):
            return {}
        if depth > _MAX_DEPTH:
            return node
        reference = node.get("$ref")
        if isinstance(reference, str) and reference not in open_refs and self._room > 0:
            holder, _, name = reference.removeprefix("#/").partition("/")
            if target := section(section(root, holder), name):
                self._room -= len(dumps(target))
                merged = target | {key: value for key, value in node.items() if key != "$ref"}
                return self._node(merged, root, (*open_refs, reference), depth + 1)

        def inner(value: object) -> Json:
            return self._node(value, root, open_refs, depth + 1)

        out = dict(node)
        if "properties" in node:  # PHP writes an empty object as []
            out["properties"] = {k: inner(v) for k, v in section(node, "properties").items()}
        if isinstance(node.get("items"), dict):
            out["items"] = inner(node["items"])
        if isinstance(choices := node.get("anyOf") or node.get("oneOf"), list):
            out.pop("oneOf", None)
            out["anyOf"] = list(map(inner, choices))
        return out
