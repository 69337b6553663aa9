"""The operations of the tokenizer routes and of Cohere's. Autocomplete is `GENERATE`."""

from dataclasses import replace
from typing import Final

from tokenferry.dialects import openai
from tokenferry.pipeline.operation import RERANK, Billed, Operation
from tokenferry.turn.events import Opaque

TOKENIZE: Final = Operation(
    name="tokenize",
    verb="offer its tokenizer",
    events=(Opaque,),
    max_reply=32 * 2**20,
    billed=Billed.NOTHING,
    slotless_seconds=30,
)
COHERE_RERANK: Final = replace(RERANK, common_dialects=lambda request: (openai.RERANK.name,))
