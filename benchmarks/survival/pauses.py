"""How long clients were kept waiting, and by which blow."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from benchmarks.survival.answers import FRAGMENT
from benchmarks.survival.clients import Arrival, Stream
from benchmarks.survival.engine import Attempt
from benchmarks.survival.machines import Blow

#: Pieces that come within this time were sent together.
_BURST_SECONDS = 0.1
#: Pieces that were under way at a blow may still come for this long.
_IN_FLIGHT_SECONDS = 1.0


class Pause(NamedTuple):
    seconds: float
    began: float
    ended: float


def pauses_in(stream: Stream, tokens_per_second: float) -> Iterator[Pause]:
    """Every wait between the request, its pieces and its end.

    Calls are held back until they are whole, so the time to write them once is taken off.
    """
    arrivals = [Arrival(stream.started), *stream.arrivals, Arrival(stream.ended)]
    for index, (last, this) in enumerate(pairwise(arrivals), 1):
        writing = _arguments_at_once(arrivals[index:]) / FRAGMENT / tokens_per_second
        yield Pause(max(this.when - last.when - writing, 0), last.when, this.when)


def _arguments_at_once(arrivals: Sequence[Arrival]) -> int:
    burst = takewhile(lambda each: each.when - arrivals[0].when < _BURST_SECONDS, arrivals)
    return sum(each.arguments for each in burst)


def blows_to(stream: Stream, attempts: Sequence[Attempt], blows: Sequence[Blow]) -> Iterator[Blow]:
    """For each attempt, the first blow to its machine before the next attempt or the end.

    Later blows find the stream gone from there, though perhaps not yet at another engine.
    """
    attempts = sorted(attempts, key=lambda attempt: attempt.started)
    ends = [*(attempt.started for attempt in attempts[1:]), stream.ended]
    for attempt, end in zip(attempts, ends, strict=False):
        for blow in blows:
            if blow.victim == attempt.worker and attempt.started < blow.when < min(
                end, stream.ended
            ):
                yield blow
                break


def pause_after(stream: Stream, blow: Blow, tokens_per_second: float) -> float:
    return max(
        pause.seconds
        for pause in pauses_in(stream, tokens_per_second)
        if pause.began - _IN_FLIGHT_SECONDS < blow.when < pause.ended
    )
