"""A JSON schema in the form that Claude can hold an answer or a strict tool to."""

from typing import Any, Final

from tokenferry.dialects.wire import dumps
from tokenferry.turn.request import Json

_BY_NAME: Final = ("properties", "$defs", "definitions")
_NESTED: Final = ("items", "anyOf", "allOf", "prefixItems")
#: Claude refuses a schema with any of these.
_UNENFORCED: Final = (
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength maxItems"
    " uniqueItems minProperties maxProperties propertyNames patternProperties".split()
)


def is_any_object(schema: Json | None) -> bool:
    """Closed, such a schema would allow nothing but `{}`."""
    if not schema:
        return True
    return (
        schema.get("type") == "object"
        and schema.keys()
        <= {
            "type",
            "title",
            "description",
            "additionalProperties",
        }
        and schema.get("additionalProperties") is not False
    )


def closed(schema: Any, lost: list[str]) -> Any:
    """Close every object, and move to the description what cannot be enforced.

    The keywords that no longer hold are added to `lost`.
    """
    if isinstance(schema, list):
        return [closed(each, lost) for each in schema]
    if not isinstance(schema, dict):
        return schema
    out = dict(schema)
    if "oneOf" in out and "anyOf" not in out:
        out["anyOf"] = out.pop("oneOf")
    for key in _BY_NAME:
        if isinstance(out.get(key), dict):
            out[key] = {name: closed(each, lost) for name, each in out[key].items()}
    out |= {key: closed(out[key], lost) for key in _NESTED if key in out}
    told = {key: out.pop(key) for key in _UNENFORCED if key in out}
    if out.get("minItems", 0) not in (0, 1):
        told["minItems"] = out.pop("minItems")
    if told:
        lost += told
        out["description"] = f"{out.get('description', '')}\n\n{dumps(told).decode()}".lstrip()
    kind = out.get("type")
    if "properties" in out or "object" in (kind if isinstance(kind, list) else [kind]):
        if out.get("additionalProperties", "properties" not in out):
            lost.append("additionalProperties")
        out["additionalProperties"] = False
    return out
