"""An engine or a hosted API that speaks Anthropic's Messages."""

from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from tokenferry.dialects import anthropic
from tokenferry.dialects.dialect import Dialect
from tokenferry.turn.models import PREFILL, THINKING, TOOLS, VISION, Model
from tokenferry.worker.engines.base import Discovery, Engine, Incoming

_ABILITIES: Final = frozenset(
    {"generate", "count", TOOLS, VISION, THINKING, PREFILL, anthropic.MESSAGES.name}
)
_SLOTS: Final = 4


class _Entry(Struct):
    id: str
    type: str | None = None
    max_input_tokens: int | None = None


class _List(Struct):
    data: list[_Entry]


class Anthropic(Engine):
    kind = "anthropic"

    @staticmethod
    def key_headers(key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    async def discover(self) -> Discovery | None:
        listed = await self.endpoint.ask("/v1/models?limit=1000", _List)
        claimed = self.settings.kind == self.kind
        if listed is None or not (claimed or any(entry.type == "model" for entry in listed.data)):
            return None
        models = [Model(e.id, _ABILITIES, e.max_input_tokens or None) for e in listed.data]
        return Discovery(_SLOTS, models)

    def routes(self, incoming: Incoming) -> Iterable[Dialect]:
        routes = {"generate": [anthropic.MESSAGES], "count": [anthropic.COUNT]}
        return routes.get(incoming.request.operation, []) if incoming.request.prompt is None else []
