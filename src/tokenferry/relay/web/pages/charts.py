"""The history as SVG paths, in a box that the page stretches to fit."""

import math
from collections.abc import Callable
from typing import Final, NamedTuple

from tokenferry.relay.usage.history import STEP_SECONDS, Sample

_WIDTH: Final = 360
_HEIGHT: Final = 100
#: A relay that has just started still gets an axis this long.
_SHORTEST_SECONDS: Final = 300


class Chart(NamedTuple):
    title: str
    unit: str
    latest: float | None
    peak: float
    top: float
    seconds: int
    line: str
    area: str
    #: The points that have no neighbour to be joined to.
    dots: str


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(value, 1)))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)


def _chart(
    title: str, unit: str, history: list[Sample], pick: Callable[[Sample], float | None]
) -> Chart:
    end = history[-1].time if history else 0
    seconds = max(end - history[0].time if history else 0, _SHORTEST_SECONDS)
    known = [(sample.time, value) for sample in history if (value := pick(sample)) is not None]
    peak = max((value for _, value in known), default=0)
    top = _round_up(peak)
    # A step with no measurement is a gap in the line, which is not the same as a zero.
    runs: list[list[tuple[float, float]]] = []
    previous = -math.inf
    for time, value in known:
        if time - previous > STEP_SECONDS:
            runs.append([])
        x, y = _WIDTH * (1 - (end - time) / seconds), _HEIGHT * (1 - value / top)
        runs[-1].append((round(x, 1), round(y, 1)))
        previous = time
    line = area = dots = ""
    for run in runs:
        points = " ".join(f"{x:g},{y:g}" for x, y in run)
        line += f"M{points}h0"  # h0 makes a lone point a dot
        dots += f"M{points}h0" if len(run) == 1 else ""
        area += f"M{run[0][0]:g},{_HEIGHT} {points}V{_HEIGHT}z" if len(runs) == 1 else ""
    latest = known[-1][1] if known else None
    return Chart(title, unit, latest, peak, top, seconds, line, area, dots)


def charts(history: list[Sample]) -> list[Chart]:
    return [
        _chart("Output", "tokens/s", history, lambda sample: sample.tokens_per_second),
        _chart("Time to first token", "ms", history, lambda sample: sample.first_token_ms),
        _chart("Queue depth", "waiting", history, lambda sample: sample.waiting),
    ]
