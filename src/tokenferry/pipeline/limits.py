"""The token limit, fitted to the model whoever set it: the client, a quota or the relay."""

import re
from typing import Final

from tokenferry.dialects.engine_errors import Refusal, context_size
from tokenferry.pipeline.form import LIMIT, MAX_OUTPUT, SHARED_CONTEXT, Form
from tokenferry.turn.failure import Kind
from tokenferry.turn.measure import measure
from tokenferry.turn.models import Model
from tokenferry.turn.request import Request

_NAMES_LIMIT: Final = re.compile(r"max_?(completion_|output_?|new_)?tokens", re.IGNORECASE)
_TOO_HIGH: Final = re.compile(
    r"large|great|less than|at most|maximum|exceed|range|<=|>", re.IGNORECASE
)
_NUMBER: Final = re.compile(r"(?<![\w.-])\d{1,10}(?![\w-]|\.\d)")
#: A smaller number in a refusal is a status, an index or a lower bound, and not a model's limit.
_LEAST_CEILING: Final = 512


def fitted_limit(request: Request, model: Model, form: Form) -> int | None:
    """The highest limit that the engine is not known to refuse."""
    if not request.max_tokens:
        return request.max_tokens
    ceilings = (model.max_output or model.context, form.get(MAX_OUTPUT), form.get(LIMIT))
    limit = min(filter(None, (request.max_tokens, *ceilings)))
    if (context := form.get(SHARED_CONTEXT)) and LIMIT not in form:
        # The estimate is rough, so it changes only a request that would surely be refused.
        prompt = measure(request).tokens
        room = context - prompt - prompt // 8 - 64
        if limit + prompt * 3 // 4 > context and room > context // 8:
            return min(limit, room)
    return limit


def blames_limit(refusal: Refusal, sent: int) -> bool:
    if refusal.kind is Kind.CONTEXT_LENGTH:
        return bool(_NAMES_LIMIT.search(refusal.said)) or sent in _numbers(refusal.said)
    return bool(_NAMES_LIMIT.search(refusal.said) and _TOO_HIGH.search(refusal.said))


def is_about_context(refusal: Refusal) -> bool:
    return refusal.kind is Kind.CONTEXT_LENGTH or context_size(refusal.said) is not None


def lower_ceiling(refusal: Refusal, sent: int) -> Form:
    """For a model that writes no more than so many tokens, which its refusal states."""
    stated = [number for number in _numbers(refusal.said) if _LEAST_CEILING <= number < sent]
    return {MAX_OUTPUT: max(stated) - ("exclusive" in refusal.said)} if stated else {}


def make_room(sent: int, context: int | None, prompt: int | None) -> Form:
    """For a prompt and a limit that do not fit together."""
    if not (context and prompt):
        return {LIMIT: sent // 4} if sent >= 4 else {}
    # If it has refused the exact room, it counts a little more than it says.
    room = context - prompt if context - prompt < sent else sent * 7 // 8
    return {LIMIT: room, SHARED_CONTEXT: context} if room else {}


def _numbers(said: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(said)]
