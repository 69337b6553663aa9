"""What an engine's refusals have taught about each of its models."""

from typing import Final

from tokenferry.pipeline.form import Form

#: Engines are upgraded and hosted APIs change, so a lesson is put to the test again after this.
SECONDS_KEPT: Final = 3600.0
#: For one model. Some lessons hold a client's value, so clients could otherwise add without end.
_MOST: Final = 128


class Lessons:
    def __init__(self) -> None:
        #: By model and change: its number, and when it expires. The oldest is first.
        self._learnt: dict[str, dict[str, tuple[int, float]]] = {}

    def recall(self, model: str, now: float) -> dict[str, int]:
        learnt = self._learnt.get(model, {})
        return {change: number for change, (number, until) in learnt.items() if now < until}

    def remember(self, model: str, changes: Form, now: float) -> None:
        kept = [each for each in self._learnt.get(model, {}).items() if each[0] not in changes]
        kept += ((change, (number, now + SECONDS_KEPT)) for change, number in changes.items())
        self._learnt[model] = dict(kept[-_MOST:])
