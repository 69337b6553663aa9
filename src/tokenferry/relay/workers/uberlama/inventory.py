"""The models on one socket, and what has been learnt about them."""

from typing import Annotated, Final, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from tokenferry.dialects import ollama
from tokenferry.link.frames import MAX_MODELS, ProtocolError
from tokenferry.turn.models import RAW, THINKING, TOOLS, VISION, Model

_GIVES: Final = {
    "generate": ("completion", {RAW, ollama.CHAT.name, ollama.GENERATE.name}),
    "embed": ("embedding", {ollama.EMBED.name, ollama.EMBEDDINGS.name}),
    TOOLS: ("tools", set()),
    VISION: ("vision", set()),
    THINKING: ("thinking", set[str]()),
}
T = TypeVar("T")


class _Details(Struct):
    family: str = ""
    parameter_size: str = ""
    quantization_level: str = ""


class _Described(Struct, kw_only=True):
    capabilities: list[str] | None = None


class _Tag(_Described):
    name: str
    size: int = 0
    details: _Details | None = None
    remote_host: str | None = None


class _Tags(Struct):
    models: Annotated[list[_Tag], Meta(max_length=MAX_MODELS)] | None


def decoded(text: bytes | str, shape: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise ProtocolError(f"a malformed {what}") from None


def _abilities(capabilities: list[str] | None) -> frozenset[str]:
    """A model that has not said is taken to be able to do everything."""
    return frozenset(
        each
        for ability, (capability, others) in _GIVES.items()
        if not capabilities or capability in capabilities
        for each in (ability, *others)
    )


def _model(tag: _Tag) -> Model | None:
    """None if the link would not let a worker offer it either."""
    details = tag.details or _Details()
    fields = {
        "name": tag.name,
        "abilities": _abilities(tag.capabilities),
        "size": tag.size,
        "family": details.family,
        "parameters": details.parameter_size,
        "quantization": details.quantization_level,
    }
    try:
        return msgspec.convert(fields, Model)
    except msgspec.ValidationError:
        return None


class Inventory:
    """A large model's description can be a line too long for the socket to survive.

    So none is asked for until a request depends on it.
    """

    def __init__(self, tags: bytes | str) -> None:
        # A cloud model would spend its owner's account.
        own = [t for t in decoded(tags, _Tags, "model list").models or () if not t.remote_host]
        self.models = {model.name: model for model in map(_model, own) if model}
        self.described = {tag.name for tag in own if tag.capabilities}
        if not self.models:
            raise ProtocolError("no model that can be shared")
        #: The one whose description is likely to be shortest.
        self.smallest = min(self.models.values(), key=lambda model: model.size).name

    def learn(self, name: str, description: bytes) -> None:
        abilities = _abilities(decoded(description, _Described, "description").capabilities)
        self.models[name] = structs.replace(self.models[name], abilities=abilities)
        self.described.add(name)
