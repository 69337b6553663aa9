"""What the model lists and pages say that a model does."""

from collections.abc import Container
from typing import Final

from tokenferry.turn.models import THINKING, TOOLS, VISION

_LISTED: Final = (
    *("generate", "embed", "rerank", "transcribe", "speak", "draw", "infill", "tokenize"),
    *(TOOLS, VISION, THINKING),
)


def listed(abilities: Container[str]) -> list[str]:
    """In a fixed order. The rest are for routing only, or are a worker's own words."""
    return [ability for ability in _LISTED if ability in abilities]
