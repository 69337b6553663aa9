"""A wish for thinking, as a level for some APIs and as a budget of tokens for others."""

from typing import Final

from tokenferry.turn.request import ThinkingWish

_BUDGETS: Final = {"minimal": 1024, "low": 2048, "medium": 8192}


def common_effort(wish: ThinkingWish) -> str | None:
    """The nearest of the three levels that every engine with levels knows."""
    if wish.effort is not None:
        return {"minimal": "low", "low": "low", "medium": "medium"}.get(wish.effort, "high")
    if wish.budget is None:
        return None
    return "low" if wish.budget <= 2048 else "medium" if wish.budget <= 16384 else "high"


def common_budget(wish: ThinkingWish) -> int | None:
    """A level's budget stays within 24,576, the most that Gemini's smaller models take."""
    if wish.budget is not None or wish.effort is None:
        return wish.budget
    return _BUDGETS.get(wish.effort, 24576)
