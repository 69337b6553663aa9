"""The last half hour, for the admin page's charts."""

import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import Final

from msgspec import Struct

from tokenferry.relay.requests.handler import RequestHandler

STEP_SECONDS: Final = 5
_STEPS: Final = 360
_MOST_WAITS: Final = 1000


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

    def landed(self, flight: RequestHandler) -> None:
        self._count(flight)
        self._counted.pop(flight.ask.id, None)

    def tick(self, flights: Iterable[RequestHandler], waiting: int) -> None:
        if (step := int(time.time()) // STEP_SECONDS) == self._step:
            return
        for flight in flights:
            self._count(flight)
        now = time.monotonic()
        rate = round(self._tokens / max(now - self._sampled, 1), 1)
        first = round(statistics.median(self._waits) * 1000) if self._waits else None
        self.samples.append(Sample(step * STEP_SECONDS, rate, first, waiting))
        self._step, self._sampled, self._tokens, self._waits = step, now, 0, []

    def _count(self, flight: RequestHandler) -> None:
        """Look at requests from outside, so that the token path does no work for the charts."""
        if flight.first_token is None:
            return
        if flight.ask.id not in self._counted and len(self._waits) < _MOST_WAITS:
            self._waits.append(flight.first_token - flight.arrived)
        self._tokens += max(flight.transcript.tokens - self._counted.get(flight.ask.id, 0), 0)
        self._counted[flight.ask.id] = flight.transcript.tokens
