"""`transformers serve`, as of 5.27."""

from tokenferry.dialects import openai
from tokenferry.dialects.dialect import Dialect
from tokenferry.pipeline import form
from tokenferry.turn.models import LOGPROBS, PREFILL
from tokenferry.turn.request import Json, Request
from tokenferry.worker.engines.openai import WRITING, OpenAiCompatible, name_ignored


class Transformers(OpenAiCompatible):
    kind = "transformers"
    most_abilities = WRITING - {PREFILL, LOGPROBS}
    known_form = dict.fromkeys(
        [
            form.respell("repeat_penalty"),
            form.GENERATION_CONFIG,
            form.FIND_STOPS,
            form.REFUSES_WHOLE,
        ],
        1,
    )
    chat_routes = (openai.CHAT,)

    async def recognise(self) -> bool:
        return {"/load_model", "/reset", "/v1/responses"} <= await self.documented_paths()

    def adjust(self, body: Json, request: Request, dialect: Dialect) -> None:
        super().adjust(body, request, dialect)
        name_ignored(
            body, request, ("response_format", "tool_choice", "logprobs", "presence_penalty")
        )
