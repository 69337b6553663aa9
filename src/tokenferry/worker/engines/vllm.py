"""vLLM."""

from msgspec import Struct

from tokenferry.dialects import openai
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.openai import chat_request
from tokenferry.dialects.wire import present
from tokenferry.turn.models import Model
from tokenferry.turn.request import Json, Request
from tokenferry.worker.engines.base import Discovery
from tokenferry.worker.engines.openai import ASSUMED, OpenAiCompatible, switch_thinking


class _Count(Struct):
    count: int


class Vllm(OpenAiCompatible):
    kind = "vllm"
    default_slots = 64  # it batches continuously, and does not tell its own limit
    chat_routes = (openai.CHAT,)

    async def discover(self) -> Discovery | None:
        entries = await self.entries()
        claimed = self.settings.kind == self.kind
        if entries is None or not (claimed or any(entry.owned_by == "vllm" for entry in entries)):
            return None
        models = [Model(entry.id, ASSUMED | {"count"}, entry.context) for entry in entries]
        return Discovery(self.default_slots, models)

    def adjust(self, body: Json, request: Request, dialect: Dialect) -> None:
        super().adjust(body, request, dialect)
        if "repeat_penalty" in body:
            body["repetition_penalty"] = body.pop("repeat_penalty")
        if dialect is openai.CHAT:
            switch_thinking(body, request)
            for message in body["messages"]:  # the field's name differs between releases
                message |= present(reasoning=message.get("reasoning_content"))
            if request.prefill:
                body |= {"continue_final_message": True, "add_generation_prompt": False}

    async def count(self, request: Request) -> int | None:
        body: Json = {"model": request.model, "prompt": request.prompt}
        if request.prompt is None:
            chat = chat_request.write(request)
            body = present(model=request.model, messages=chat["messages"], tools=chat.get("tools"))
        counted = await self.endpoint.ask("/tokenize", _Count, body)
        return counted.count if counted else None
