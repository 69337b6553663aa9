"""The last half hour, for the admin page's charts."""

import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

STEP_SECONDS: Final = 5
_STEPS: Final = 360
_MOST_WAITS: Final = 1000
#: A request's id, the seconds to its first token if that has come, and its tokens so far.
Progress = tuple[str, float | None, int]


class Sample(Struct):
    time: int  # Unix time, a multiple of the step, so that relays' samples line up
    tokens_per_second: float
    #: The median, over the requests whose first token came in this step.
    first_token_ms: float | None
    waiting: int


class History:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_STEPS)
        self._step = int(time.time()) // STEP_SECONDS
        self._sampled = time.monotonic()
        self._tokens = 0
        self._waits: list[float] = []
        self._counted: dict[str, int] = {}

    def ended(self, request: Progress) -> None:
        self._count(*request)
        self._counted.pop(request[0], None)

    def tick(self, running: Iterable[Progress], waiting: int) -> None:
        if (step := int(time.time()) // STEP_SECONDS) == self._step:
            return
        for request in running:
            self._count(*request)
        now = time.monotonic()
        rate = round(self._tokens / max(now - self._sampled, 1), 1)
        first = round(statistics.median(self._waits) * 1000) if self._waits else None
        self.samples.append(Sample(step * STEP_SECONDS, rate, first, waiting))
        self._step, self._sampled, self._tokens, self._waits = step, now, 0, []

    def _count(self, id: str, first_token: float | None, tokens: int) -> None:
        """Look at requests from outside, so that the token path does no work for the charts."""
        if first_token is None:
            return
        if id not in self._counted and len(self._waits) < _MOST_WAITS:
            self._waits.append(first_token)
        self._tokens += max(tokens - self._counted.get(id, 0), 0)
        self._counted[id] = tokens
