"""Ollama, by its native routes: its `/v1` ones hide a crash and cut long prompts silently."""

import os
import re
from collections.abc import Iterable
from typing import Any, Final

from msgspec import Struct

from tokenferry.dialects import ollama
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.ollama.request import write_chat
from tokenferry.turn.failure import uncarried
from tokenferry.turn.models import PREFILL, RAW, THINKING, TOOLS, VISION, Model
from tokenferry.turn.request import Json, Request, ThinkingWish
from tokenferry.worker.engines.base import (
    PROBE_SECONDS,
    Discovery,
    Engine,
    Incoming,
    Outgoing,
    remove,
    word,
)
from tokenferry.worker.engines.endpoint import Endpoint
from tokenferry.worker.settings import EngineSettings

_DEFAULT_CONTEXT: Final = 4096
#: Ollama's own default. A client may ask for less.
_LONGEST_KEEP_ALIVE: Final = 300
#: Each reloads the model, or claims memory or processors.
_HOST_OPTIONS: Final = frozenset(
    "num_ctx num_gpu main_gpu num_batch num_thread use_mmap use_mlock low_vram numa f16_kv"
    " logits_all vocab_only embedding_only".split()
)
_ABILITIES: Final = {
    "completion": ("generate", RAW, PREFILL, ollama.CHAT.name, ollama.GENERATE.name),
    "embedding": ("embed", ollama.EMBED.name, ollama.EMBEDDINGS.name),
    "tools": (TOOLS,),
    "vision": (VISION,),
    "thinking": (THINKING,),
}
_SECONDS: Final = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION: Final = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ns|us|ms|s|m|h)")


class _Details(Struct):
    family: str | None = None
    parameter_size: str | None = None
    quantization_level: str | None = None


class _Entry(Struct):
    name: str
    digest: str = ""
    size: int = 0
    details: _Details | None = None
    context_length: int | None = None
    remote_host: str | None = None


class _List(Struct):
    models: list[_Entry] | None


class _Shown(Struct):
    capabilities: list[str] | None = None
    parameters: str | None = None
    model_info: Json | None = None

    @property
    def trained_context(self) -> int | None:
        info = self.model_info or {}
        trained = info.get(f"{info.get('general.architecture')}.context_length")
        return trained if isinstance(trained, int) else None


class _Rendering(Struct):
    rendered_template: str


class _Rendered(Struct, rename={"debug": "_debug_info"}):
    debug: _Rendering


def _is_brief(keep_alive: Any) -> bool:
    if isinstance(keep_alive, str) and not _DURATION.sub("", keep_alive):
        keep_alive = sum(float(n) * _SECONDS[unit] for n, unit in _DURATION.findall(keep_alive))
    if isinstance(keep_alive, int | float):
        return 0 <= keep_alive <= _LONGEST_KEEP_ALIVE
    return keep_alive in (None, "0")


class Ollama(Engine):
    kind = "ollama"
    renders_prompts = True

    def __init__(self, endpoint: Endpoint, settings: EngineSettings) -> None:
        super().__init__(endpoint, settings)
        self.root = ""
        self._shown: dict[tuple[str, str], _Shown] = {}
        #: Ollama tells a model's usable context only while it is loaded.
        self._contexts: dict[str, int] = {}

    async def discover(self) -> Discovery | None:
        if (tags := await self.endpoint.ask("/api/tags", _List)) is None:
            return None
        running = await self.endpoint.ask("/api/ps", _List)
        loaded = {entry.name: entry for entry in (running.models or () if running else ())}
        self._contexts |= {n: e.context_length for n, e in loaded.items() if e.context_length}
        current, models = {}, []
        for entry in tags.models or ():
            # A cloud model spends its owner's account, so it is shared only when asked for.
            if self.shares(entry.name) and (self.settings.models or not entry.remote_host):
                version = entry.name, entry.digest
                shown = self._shown.get(version) or await self.endpoint.ask(
                    "/api/show", _Shown, {"model": entry.name}
                )
                current[version] = shown = shown or _Shown()
                models.append(self._model(entry, shown, running is None or entry.name in loaded))
        self._shown = current
        parallel = os.environ.get("OLLAMA_NUM_PARALLEL", "")  # no reply of Ollama's tells
        return Discovery(int(parallel) if parallel.isdecimal() else 1, models)

    def _model(self, entry: _Entry, shown: _Shown, loaded: bool) -> Model:
        details = entry.details or _Details()
        own = re.search(r"^num_ctx\s+(\d+)", shown.parameters or "", re.MULTILINE)
        context = (
            self.settings.context
            or self._contexts.get(entry.name)
            or (int(own[1]) if own else _DEFAULT_CONTEXT)
        )
        capabilities = shown.capabilities or _ABILITIES
        return Model(
            entry.name,
            frozenset(ability for name in capabilities for ability in _ABILITIES.get(name, ())),
            context=min(context, shown.trained_context or context),
            loaded=loaded,
            size=entry.size,
            family=word(details.family),
            parameters=word(details.parameter_size),
            quantization=word(details.quantization_level),
        )

    def routes(self, incoming: Incoming) -> Iterable[Dialect]:
        request, own = incoming.request, incoming.dialect
        if request.operation == "embed":
            return [own if own is ollama.EMBEDDINGS else ollama.EMBED]
        if request.operation != "generate":
            return []
        templated = own is ollama.GENERATE and not incoming.continuation
        return [ollama.GENERATE if templated or request.prompt is not None else ollama.CHAT]

    def context_can_grow(self, model: Model) -> bool:
        shown = (each for (name, _), each in self._shown.items() if name == model.name)
        return next(shown, _Shown()).trained_context != model.context

    def prepare(self, incoming: Incoming) -> Outgoing:
        """Ollama 0.24 applies a format only after thinking, so never if the model skips that."""
        request = incoming.request
        if request.tool_choice == "required":  # which is done through a format
            if request.thinking and request.thinking.enabled:
                request.dropped.append("thinking")
            request.thinking = ThinkingWish(enabled=False)
        elif request.format and incoming.dialect not in (ollama.CHAT, ollama.GENERATE):
            request.thinking = request.thinking or ThinkingWish(enabled=False)
        return super().prepare(incoming)

    def adjust(self, body: Json, request: Request, dialect: Dialect) -> None:
        options = body["options"] = body.get("options") or {}
        if self.settings.context and options.get("num_ctx") == self.settings.context:
            del options["num_ctx"]
        if not self.settings.allow_host_options:
            remove(options, _HOST_OPTIONS, request, "options.")
            if not _is_brief(body.get("keep_alive")):
                body["keep_alive"] = _LONGEST_KEEP_ALIVE
                request.dropped.append("keep_alive")
            for program in ("template", "width", "height", "steps"):
                if body.get(program):
                    raise uncarried(program, "the worker's owner has not set --allow-host-options")
        if self.settings.context:  # a constant, because each change reloads the model
            remove(options, ["num_ctx"], request, "options.")
            options["num_ctx"] = self.settings.context

    async def rendered_prompt(self, request: Request) -> str | None:
        body = write_chat(request) | {"stream": False, "_debug_render_only": True}
        self.adjust(body, request, ollama.CHAT)
        rendered = await self.endpoint.ask("/api/chat", _Rendered, body, PROBE_SECONDS)
        return rendered.debug.rendered_template if rendered else None
