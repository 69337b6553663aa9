"""Any engine with `/v1/models` and `/v1/chat/completions`. The rest is assumed to work."""

from collections.abc import Iterable
from typing import Any, ClassVar, Final

from msgspec import Struct

from tokenferry.dialects import anthropic, openai, responses
from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.openai.common import SAMPLING, STANDARD_SAMPLING
from tokenferry.turn.failure import uncarried
from tokenferry.turn.models import PREFILL, RAW, THINKING, TOOLS, VISION, Model
from tokenferry.turn.request import Json, Request
from tokenferry.worker.engines.base import Discovery, Engine, Incoming, remove

GENERATING: Final = frozenset({"generate", RAW, PREFILL, openai.CHAT.name, openai.COMPLETIONS.name})
EMBEDDING: Final = frozenset({"embed", openai.EMBEDDINGS.name})
RERANKING: Final = frozenset({"rerank", openai.RERANK.name})
ASSUMED: Final = GENERATING | EMBEDDING | RERANKING | {TOOLS, VISION, THINKING}
#: Fields of llama.cpp, vLLM, SGLang and LM Studio that load things, jump queues or pin resources.
_HOST_OPTIONS: Final = (
    "lora lora_path lora_request id_slot ttl keep_alive draft_model priority options n_cmpl"
    " kv_transfer_params mm_processor_kwargs media_io_kwargs vllm_xargs logits_processors"
    " custom_logit_processor bootstrap_host verbose models"
).split()
#: OpenAI's own API refuses fields that it does not know, and the older name of the token limit.
_STRICT_HOSTS: Final = ("api.openai.com", ".openai.azure.com")


class Entry(Struct):
    id: str
    owned_by: Any = None
    max_model_len: int | None = None
    context_length: int | None = None
    context_window: int | None = None
    status: Any = None
    meta: Json | None = None

    @property
    def context(self) -> int | None:
        return self.max_model_len or self.context_length or self.context_window


class _List(Struct):
    data: list[Entry]


class OpenAiCompatible(Engine):
    kind = "openai"
    default_slots: ClassVar[int] = 4
    #: Where the first is missing the next is tried, which finds an engine's dialect by itself.
    chat_routes: ClassVar[tuple[Dialect, ...]] = (
        openai.CHAT,
        responses.RESPONSES,
        anthropic.MESSAGES,
    )

    async def entries(self) -> list[Entry] | None:
        # A URL such as …/v1beta/openai is itself the root.
        for root in dict.fromkeys(
            [self.root, "/v1", ""] if self.endpoint.address.path else ["/v1"]
        ):
            if listed := await self.endpoint.ask(f"{root}/models", _List):
                self.root = root
                return listed.data
        return None

    async def discover(self) -> Discovery | None:
        if (entries := await self.entries()) is None:
            return None
        abilities = (
            ASSUMED - self.lacks - ({RAW} if openai.COMPLETIONS.name in self.lacks else set())
        )
        abilities |= {next((r.name for r in self.chat_routes if r.name not in self.lacks), RAW)}
        return Discovery(self.default_slots, [Model(e.id, abilities, e.context) for e in entries])

    def routes(self, incoming: Incoming) -> Iterable[Dialect]:
        if incoming.request.operation != "generate":
            routes = {"embed": [openai.EMBEDDINGS], "rerank": [openai.RERANK]}
            return routes.get(incoming.request.operation, [])
        return self.chat_routes if incoming.request.prompt is None else [openai.COMPLETIONS]

    def learn_missing(self, dialect: str) -> bool:
        self.lacks.add(dialect)
        if self.lacks >= {route.name for route in self.chat_routes}:  # more likely a passing fault
            self.lacks.clear()
            return False
        return True

    def adjust(self, body: Json, request: Request, dialect: Dialect) -> None:
        if not self.settings.allow_host_options:
            remove(body, _HOST_OPTIONS, request)
            template = body.get("chat_template") or (
                isinstance(more := body.get("chat_template_kwargs"), dict)
                and "chat_template" in more
            )
            if template:
                raise uncarried(
                    "chat_template", "the worker's owner has not set --allow-host-options"
                )
        if self.endpoint.address.host.endswith(_STRICT_HOSTS) and dialect is openai.CHAT:
            remove(body, [name for name in SAMPLING if name not in STANDARD_SAMPLING], request)
            if "max_tokens" in body:
                body["max_completion_tokens"] = body.pop("max_tokens")


class Responses(OpenAiCompatible):
    kind = "responses"
    chat_routes = (responses.RESPONSES,)


def switch_thinking(body: Json, request: Request) -> None:
    """On llama.cpp and vLLM, thinking is turned on and off through the chat template."""
    if request.thinking is not None:
        template = body.get("chat_template_kwargs") or {}
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking.enabled} | template
        if not request.thinking.enabled:
            body.pop("reasoning_effort", None)
