"""Decides, from readings of the GPUs and the time, whether another program wants one.

A program is judged by its own load and memory where the driver tells them, and where the worker
can tell its engines from other programs. What no known program accounts for is judged only while
the engines are idle, since until then it may be theirs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Final

from msgspec import Struct

from tokenferry.worker.gpus.card import Card

#: A program wants the GPU from this load, in percent, or from this much of its memory.
_LOAD: Final = 20
_MEMORY: Final = 2 * 2**30
#: For a browser, and for load that has no name. It is higher because an idle GPU slows its clock,
#: so that even a video shows as a fair share of it.
_HEAVY_LOAD: Final = 40
#: A window that opens is a shorter burst than this.
_START_SECONDS: Final = 3.0
#: A driver goes on reporting an engine's load for a moment after its last answer.
_SETTLE_SECONDS: Final = 3.0
UNNAMED: Final = "another program"


class Role(Enum):
    ENGINE = auto()
    #: The desktop itself, or a program that the owner has listed.
    IGNORED = auto()
    BROWSER = auto()
    OTHER = auto()


class Program(Struct, frozen=True):
    name: str
    role: Role


class Contention:
    def __init__(self, resume_after: float) -> None:
        #: The program that wants the GPU, until it has left it alone for `resume_after` seconds.
        self.rival: str | None = None
        self._resume_after = resume_after
        #: The cards on which an engine has been seen.
        self._shared: set[tuple[str, str]] = set()
        self._wanting_since: dict[str, float] = {}
        self._rival_seen = self._engines_worked = -math.inf

    @property
    def has_seen_engine(self) -> bool:
        return bool(self._shared)

    def observe(
        self,
        now: float,
        cards: Sequence[Card],
        programs: Mapping[int, Program],
        *,
        working: bool,
        runs_all_engines: bool,
    ) -> None:
        """`programs` has the processes that can be seen from here. `working` is whether an engine
        has had anything to do since the last reading."""
        if working:
            self._engines_worked = now
        idle = now - self._engines_worked >= _SETTLE_SECONDS
        engines = {pid for pid, program in programs.items() if program.role is Role.ENGINE}
        self._shared |= {c.id for c in cards if any(use.pid in engines for use in c.processes)}
        known = runs_all_engines or self.has_seen_engine
        demands: defaultdict[str, float] = defaultdict(float)
        for card in self._watched(cards):
            for name, demand in _demands(card, programs, idle=idle, engines_known=known).items():
                demands[name] = max(demands[name], demand)
        since = self._wanting_since
        self._wanting_since = {name: since.get(name, now) for name in demands if demands[name] >= 1}
        steady = [name for name, at in self._wanting_since.items() if now - at >= _START_SECONDS]
        # Half of what paused the worker keeps it paused, so a game near the limit does not flap.
        if self.rival and demands[self.rival] >= 0.5:
            self._rival_seen = now
        elif steady:
            self.rival = max(steady, key=lambda name: (name != UNNAMED, demands[name]))
            self._rival_seen = now
        elif now - self._rival_seen >= self._resume_after:
            self.rival = None

    def _watched(self, cards: Sequence[Card]) -> list[Card]:
        """The engines' cards. Until they are known, all but a small one that drives the screen."""
        if self._shared:
            return [card for card in cards if card.id in self._shared]
        largest = max((card.memory or 0 for card in cards), default=0)
        return [card for card in cards if card.memory is None or card.memory > largest / 8]


def _demands(
    card: Card, programs: Mapping[int, Program], *, idle: bool, engines_known: bool
) -> dict[str, float]:
    """By name, how much each program wants the card, where 1 is enough to pause for."""
    load, memory = Counter[Program](), Counter[Program]()
    for use in card.processes:
        if program := programs.get(use.pid):
            load[program] += use.load
            memory[program] += use.memory
    demands = {UNNAMED: ((card.load or 0) - load.total()) / _HEAVY_LOAD} if idle else {}
    for program in load if idle or engines_known else ():
        if program.role is Role.BROWSER:
            demands[program.name] = load[program] / _HEAVY_LOAD
        elif program.role is Role.OTHER:
            held = memory[program] if engines_known else 0  # an idle engine holds memory too
            demands[program.name] = max(load[program] / _LOAD, held / _MEMORY)
    return demands
