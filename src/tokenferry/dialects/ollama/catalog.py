"""Ollama's routes about models, answered from what workers offer."""

import hashlib
from typing import Final

from msgspec import Struct

from tokenferry.dialects.editors.infill import FILLS
from tokenferry.dialects.ollama.request import fold_keys
from tokenferry.dialects.ollama.writer import timestamp
from tokenferry.dialects.wire import present, section, shaped
from tokenferry.turn.models import THINKING, TOOLS, VISION, Listing, Model, model_key
from tokenferry.turn.request import Json

#: The release whose API this follows. Clients compare it against a minimum.
VERSION: Final = "0.24.0"
GREETING: Final = "Ollama is running"
_CAPABILITIES: Final = {
    "generate": "completion",
    TOOLS: "tools",
    VISION: "vision",
    THINKING: "thinking",
    "embed": "embedding",
    FILLS: "insert",
}
#: Continue sends a `suffix` only to a model whose template mentions one.
_FILLING_TEMPLATE: Final = "{{ .Prompt }}{{ .Suffix }}"
_FAR_FUTURE: Final = "2318-01-01T00:00:00Z"  # the CLI prints "Forever"


class _Show(Struct):
    model: str | None = None
    name: str | None = None  # the CLI sets this one, and leaves `model` empty


def read_show(body: Json) -> str:
    fold_keys(body)
    fields = shaped(body, _Show)
    return fields.model or fields.name or ""


def _details(model: Model) -> Json:
    return {
        "parent_model": "",
        "format": "",
        "family": model.family,
        "families": [model.family] if model.family else [],
        "parameter_size": model.parameters,
        "quantization_level": model.quantization,
    }


def _entry(model: Model) -> Json:
    name = model.name if ":" in model.name else f"{model.name}:latest"
    # The CLI panics on a digest shorter than 12 characters.
    digest = hashlib.sha256(model_key(name).encode()).hexdigest()
    return {
        "name": name,
        "model": name,
        "size": model.size,
        "digest": digest,
        "details": _details(model),
    }


def tags(listings: list[Listing]) -> Json:
    return {"models": [_entry(x.model) | {"modified_at": timestamp(x.since)} for x in listings]}


def running(listings: list[Listing]) -> Json:
    return {
        "models": [
            _entry(model)
            | {"expires_at": _FAR_FUTURE, "size_vram": 0, "context_length": model.context or 0}
            for listing in listings
            if (model := listing.model).loaded
        ]
    }


def show(listing: Listing, own: Json | None = None) -> Json:
    """`own` is what the model's Ollama says. Clients size their prompts by the context given here,
    so that is the usable one, where Ollama gives the trained one.
    """
    model = listing.model
    if own is not None:
        stated = section(own, "model_info")
        if model.context:
            stated[f"{stated.get('general.architecture')}.context_length"] = model.context
        return own
    architecture = model.family or "unknown"
    info = {"general.architecture": architecture, f"{architecture}.context_length": model.context}
    abilities = model.abilities
    if "generate" in abilities:  # the CLI takes any model with "embedding" for an embedder only
        abilities -= {"embed"}
    return {
        "modelfile": "",
        "parameters": "",
        "template": _FILLING_TEMPLATE if FILLS in abilities else "",
        "details": _details(model),
        "model_info": present(**info),
        "capabilities": [name for ability, name in _CAPABILITIES.items() if ability in abilities],
        "modified_at": timestamp(listing.since),
    }
