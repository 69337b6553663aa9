"""Requests made from the vendors' own types: one change for every field, item and block in them."""

import json
import types
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

import httpx
from google import genai
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from tests.dialects.sdks import URL

ABSENT: Any = object()
_PNGS = ("iVBORw0KGgoA", "iVBORw0KGgoB")
#: Two values for each field that takes no ordinary string.
_SAMPLES = {
    "data": _PNGS,
    "images": _PNGS,
    "url": [f"data:image/png;base64,{each}" for each in _PNGS],
    "image_url": [f"data:image/png;base64,{each}" for each in _PNGS],
    "audio_url": [f"data:audio/wav;base64,{each}" for each in ("UklG", "UklH")],
    "file_data": [f"data:application/pdf;base64,{each}" for each in ("JVBERi0x", "JVBERi0y")],
    "mime_type": ("image/png", "application/pdf"),
    "arguments": ('{"a":1}', '{"a":2}'),
}


@dataclass
class Change:
    """One field or type. Of `values`, at least one must make a difference from `before`."""

    #: The names of the fields on the way, and the types of the objects that hold them.
    path: tuple[str, ...]
    before: Any
    values: list[Any]
    #: It adds an object of the type that ends `path`. Changes within that come next.
    whole: bool = False

    def within(self, wrap, *steps: str) -> "Change":
        return Change(
            (*steps, *self.path), wrap(self.before), list(map(wrap, self.values)), self.whole
        )


@dataclass(frozen=True)
class Walker:
    #: By class and field: a type to use in place of the SDK's, or None to pass the field over.
    overrides: dict[tuple[type, str], Any]
    #: By a class's name: fields that are optional, but that no real request lacks.
    needed: dict[str, dict]

    def members(self, hint: Any) -> list[Any]:
        origin = get_origin(hint)
        if origin in (Annotated, Required, NotRequired):
            return self.members(get_args(hint)[0])
        if origin not in (Union, types.UnionType):
            return [] if hint is type(None) else [hint]
        found = [each for member in get_args(hint) for each in self.members(member)]
        return [
            each for each in found if "IO" not in str(each)[:10] and "PathLike" not in str(each)
        ]

    def fields(self, shape: type) -> dict[str, tuple[Any, bool]]:
        found = {
            name: (self.overrides.get((shape, name), hint), required)
            for name, (hint, required) in _fields(shape).items()
        }
        return {name: field for name, field in found.items() if field[0] is not None}

    def samples(self, hint: Any, name: str) -> list[Any]:
        """Values of a type that is not a union, with nothing optional in them."""
        if _is_object(hint):
            one, other = {}, {}
            for field, (inner, required) in self.fields(hint).items():
                first = self.members(inner)[0]
                fixed = get_origin(first) is Literal
                if required or (field == "type" and fixed):
                    values = self.samples(first, field)
                    one[field], other[field] = values[0], values[0 if fixed else -1]
            return [each | self.needed.get(hint.__name__, {}) for each in (one, other)]
        if (item := _item(hint)) is not None:
            return [[each] for each in self.samples(self.members(item)[0], name)]
        if get_origin(hint) is dict and _is_object(get_args(hint)[1]):
            return [{key: self.samples(get_args(hint)[1], name)[0]} for key in "xy"]
        if get_origin(hint) is Literal:
            return list(get_args(hint))
        if isinstance(hint, type) and issubclass(hint, Enum):
            return [each.value for each in hint]
        if hint is datetime:
            return ["2030-01-01T00:00:00Z"]
        if hint is bytes:
            return list(_PNGS)
        if hint is str:
            return list(_SAMPLES.get(name, ("x", "y")))
        objects = [{"type": "object", "title": "x"}, {"type": "object", "title": "y"}]
        return {
            bool: [True, False],
            int: [2, 20000 if "budget" in name else 3],
            float: [0.25, 0.5],
        }.get(hint, objects)

    def changes(self, hint: Any, name: str = "", above: tuple = ()) -> Iterator[Change]:
        """From nothing to each member of `hint`, and then within that."""
        for member in self.members(hint):
            if (item := _item(member)) is not None:
                for change in self.changes(item, name, above):
                    yield change.within(lambda value: value if value is ABSENT else [value])
            elif not _is_object(member):
                yield Change((), ABSENT, self.samples(member, name))
            elif member not in above:
                yield from self._object_changes(member, (*above, member))

    def _object_changes(self, shape: type, above: tuple) -> Iterator[Change]:
        least, other = self.samples(shape, "")
        tag = [least[key] for key in ("type", "role") if isinstance(least.get(key), str)][:1]
        if least:
            yield Change(tuple(tag), ABSENT, [least, other], "type" in least)
        for name, (hint, _) in self.fields(shape).items():
            for change in self.changes(hint, name, above):
                if change.before is ABSENT and name in least:
                    change.values = [value for value in change.values if value != least[name]]
                if change.values:
                    yield change.within(
                        lambda value, name=name: (
                            least if value is ABSENT else least | {name: value}
                        ),
                        *tag,
                        name,
                    )


def _is_object(hint: Any) -> bool:
    return is_typeddict(hint) or (isinstance(hint, type) and issubclass(hint, BaseModel))


def _item(hint: Any) -> Any:
    """The type of a list's items, whichever way the list is spelled."""
    origin = get_origin(hint)
    listed = origin and origin.__name__ in ("list", "Iterable", "Sequence", "SequenceNotStr")
    return get_args(hint)[0] if listed else None


@cache
def _fields(shape: type) -> dict[str, tuple[Any, bool]]:
    if is_typeddict(shape):
        hints = get_type_hints(shape, include_extras=True)
        return {name: (hint, get_origin(hint) is Required) for name, hint in hints.items()}
    return {name: (f.annotation, f.is_required()) for name, f in shape.model_fields.items()}


class GeminiWire:
    """Google's SDK moves and renames fields, so its own client makes each body."""

    def __init__(self) -> None:
        http = httpx.Client(transport=httpx.MockTransport(self._answer))
        options = {"base_url": URL, "httpx_client": http, "async_client_args": {"verify": False}}
        self._client = genai.Client(api_key="k", vertexai=False, http_options=options)
        self._made: dict[str, dict | None] = {}

    def _answer(self, request: httpx.Request) -> httpx.Response:
        self._body = json.loads(request.content)
        return httpx.Response(200, json={})

    def __call__(self, arguments: dict) -> dict | None:
        """None for what the SDK sends only to Vertex AI, which has other routes."""
        if (key := json.dumps(arguments)) not in self._made:
            config = json.loads(key)
            contents = config.pop("contents")
            config["automatic_function_calling"] = {"disable": True}
            try:
                self._client.models.generate_content(
                    model="m",
                    contents=[
                        genai.types.Content.model_validate_json(json.dumps(c)) for c in contents
                    ],
                    config=genai.types.GenerateContentConfig.model_validate_json(
                        json.dumps(config)
                    ),
                )
                self._made[key] = self._body
            except ValueError as error:
                if "supported" not in str(error):
                    raise
                self._made[key] = None
        return self._made[key]
