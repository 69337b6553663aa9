"""LM Studio, whose own model list says more than its `/v1` one."""

from msgspec import Struct

from tokenferry.dialects import openai
from tokenferry.turn.models import THINKING, TOOLS, VISION, Model
from tokenferry.worker.engines.base import Discovery, word
from tokenferry.worker.engines.openai import EMBEDDING, GENERATING, OpenAiCompatible


class _Entry(Struct):
    id: str
    type: str
    state: str
    arch: str | None = None
    quantization: str | None = None
    max_context_length: int | None = None
    loaded_context_length: int | None = None


class _List(Struct):
    data: list[_Entry]


def _model(entry: _Entry) -> Model:
    abilities = GENERATING | {TOOLS, THINKING} | ({VISION} if entry.type == "vlm" else set())
    return Model(
        entry.id,
        EMBEDDING if entry.type == "embeddings" else abilities,
        context=entry.loaded_context_length or entry.max_context_length,
        loaded=entry.state == "loaded",
        family=word(entry.arch),
        quantization=word(entry.quantization),
    )


class LmStudio(OpenAiCompatible):
    kind = "lmstudio"
    chat_routes = (openai.CHAT,)

    async def discover(self) -> Discovery | None:
        listed = await self.endpoint.ask("/api/v0/models", _List)
        return Discovery(self.default_slots, list(map(_model, listed.data))) if listed else None
