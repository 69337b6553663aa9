"""Times the scheduler's decisions among 1,000 workers. Exits with 1 if a median reaches 100 µs."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable

from tokenferry.scheduler import Demand, Engine, Outcome, Scheduler, Ticket
from tokenferry.turn.models import TOOLS, VISION, Model

WORKERS, SLOTS, WAITING, CALLERS = 1000, 4, 10_000, 2000
TARGET_MICROSECONDS = 100
_ABILITIES = [frozenset(["generate", *more]) for more in ((), (TOOLS,), (TOOLS, VISION))]
_CONTEXTS = (4096, 8192, 32768, 131072)


class Bench:
    """One model on twelve kinds of engine, asked for by requests of many sizes and needs."""

    def __init__(self) -> None:
        self.scheduler = Scheduler(max_waiting=10 * WAITING)
        self.chance = chance = random.Random(1)
        self.running: list[Ticket] = []
        self.now = 0.0
        for _ in range(WORKERS):
            model = Model("m", chance.choice(_ABILITIES), chance.choice(_CONTEXTS))
            self.scheduler.offer(Engine(chance.uniform(20, 200), now=0), SLOTS, [model], 0)

    @property
    def waiting(self) -> int:
        return self.scheduler.pools["m"].waiting

    def _timed(self, decide: Callable[..., list[Ticket]], *arguments: object) -> float:
        self.now += 0.001
        began = time.perf_counter()
        granted = decide(*arguments, self.now)
        seconds = time.perf_counter() - began
        self.running += granted
        return seconds * 1e6

    def arrive(self) -> float:
        chance = self.chance
        caller, tokens = chance.randrange(CALLERS), int(2 ** chance.uniform(7, 15))
        [needs] = chance.choices(_ABILITIES, (12, 3, 1))
        # A system prompt that many share, then the caller's own conversation.
        marks = [(caller % 10, tokens // 8)]
        marks += ((hash((caller, n)), tokens * n // 8) for n in range(2, 9))
        demand = Demand("m", needs, Demand.context_class(tokens))
        ticket = Ticket(demand, str(caller), priority=caller % 2, tokens=tokens, marks=marks)
        return self._timed(self.scheduler.submit, ticket)

    def release(self) -> float:
        ticket = self.running.pop(self.chance.randrange(len(self.running)))
        speed = ticket.seat.engine.handle
        outcome = Outcome(True, 200, 0, ticket.tokens / speed / 25, 200 / speed)
        return self._timed(self.scheduler.release, ticket, outcome)


def timings(rounds: int) -> dict[str, tuple[float, ...]]:
    bench = Bench()
    idle = [(bench.arrive(), bench.release()) for _ in range(rounds)]
    while bench.waiting < WAITING or len(bench.running) < WORKERS * SLOTS:
        bench.arrive()
    busy = [(bench.arrive(), bench.release()) for _ in range(rounds)]
    assert bench.waiting >= WAITING
    names = ("arrival, all free", "release, all free", "arrival, all busy", "release, all busy")
    return dict(zip(names, (*zip(*idle, strict=True), *zip(*busy, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20_000)
    if (rounds := parser.parse_args().rounds) < 2:
        parser.error("--rounds must be at least 2")
    print(f"{WORKERS} workers of {SLOTS} slots; when busy, {WAITING} wait from {CALLERS} callers")
    print(f"{'µs':20}{'median':>8}{'mean':>8}{'p99':>8}")
    slowest = 0.0
    for name, times in timings(rounds).items():
        cuts = statistics.quantiles(times, n=100)
        print(f"{name:20}{cuts[49]:8.1f}{statistics.mean(times):8.1f}{cuts[98]:8.1f}")
        slowest = max(slowest, cuts[49])
    sys.exit(0 if slowest < TARGET_MICROSECONDS else 1)


if __name__ == "__main__":
    main()
