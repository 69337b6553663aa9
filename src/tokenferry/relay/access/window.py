"""Counting events per minute, exactly."""

import math
from collections import OrderedDict, deque
from typing import Final

import trio

_SECONDS: Final = 60.0
_MOST_NAMES: Final = 100_000


class Windows:
    """A sliding minute for each of many names."""

    def __init__(self) -> None:
        self._times: OrderedDict[str, deque[float]] = OrderedDict()

    def wait(self, name: str, limit: int) -> int:
        """Seconds until `name` is below its limit. Zero if it is now."""
        now, times = trio.current_time(), self._times.get(name, deque())
        while times and times[0] <= now - _SECONDS:
            times.popleft()
        return math.ceil(times[-limit] + _SECONDS - now) if len(times) >= limit else 0

    def add(self, name: str) -> None:
        now = trio.current_time()
        self._times.setdefault(name, deque()).append(now)
        self._times.move_to_end(name)
        while True:
            oldest = next(iter(self._times.values()))
            if oldest and oldest[-1] > now - _SECONDS and len(self._times) <= _MOST_NAMES:
                return
            self._times.popitem(last=False)
