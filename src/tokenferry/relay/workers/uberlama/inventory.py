"""The models on one socket, and what has been learnt about them."""

from typing import Annotated, Final, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from tokenferry.link.frames import MAX_MODELS, ProtocolError
from tokenferry.pipeline.ollama import ABILITIES, COMPATIBLE
from tokenferry.turn.models import LOGPROBS, PREFILL, Model, accepts

#: These need an engine that can be probed, or its `/v1` routes.
_OUT_OF_REACH: Final = {PREFILL, LOGPROBS, *(accepts(dialect.name) for dialect in COMPATIBLE)}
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
    given = (ABILITIES.get(capability, ()) for capability in capabilities or ABILITIES)
    return frozenset[str]().union(*given) - _OUT_OF_REACH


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
