"""Heartbeats: telling a quiet peer from a dead one."""

from typing import Final

TICK: Final = 1.0
BEAT_AFTER: Final = 6
#: Two beats and a margin. With a tick's rounding, a dead peer is found within 14 s.
DEAD_AFTER: Final = 14
#: While a link has jobs, each side sends a beat this often, and looks for the other's.
WATCH_TICK: Final = 0.5


class Liveness:
    """Counts ticks rather than reading a clock.

    A process that was itself paused (a laptop's lid, a long garbage collection) then sees one late
    tick, not a long silence, and does not drop peers that are alive.
    """

    __slots__ = ("_beat_after", "unheard", "unspoken")

    def __init__(self, beat_after: int) -> None:
        self._beat_after = beat_after
        self.unheard = 0
        self.unspoken = 0

    def tick(self) -> None:
        self.unheard += 1
        self.unspoken += 1

    @property
    def dead(self) -> bool:
        return self.unheard >= DEAD_AFTER

    @property
    def beat_due(self) -> bool:
        return self.unspoken >= self._beat_after
