"""Streams text through a relay while its workers are killed, frozen and restarted.

Exits with 1 unless every answer is exact and the median pause after a kill is under 250 ms.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from itertools import islice, pairwise, takewhile

from benchmarks.survival import victims
from benchmarks.survival.clients import Stream, fetch_all, streams
from benchmarks.survival.engine import Oracle
from benchmarks.survival.plans import read_plan
from benchmarks.survival.victims import Blow

PAUSE_TARGET = 0.25


@dataclass
class Plan:
    streams: int = 10_000
    workers: int = 8
    slots: int = 32
    at_once: int = 100
    tokens_per_second: float = 50.0
    blow_every: float = 3.0
    #: No stream is begun after this.
    max_seconds: float = 900.0
    seed: int = 1


@dataclass
class Report:
    oracle: Oracle
    blows: list[Blow] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def faults(self) -> list[str]:
        return [f"{s.dialect} {s.question} {fault}" for s in self.streams if (fault := s.fault)]

    @property
    def continued(self) -> list[Stream]:
        return [s for s in self.streams if self.oracle.continued(s.question)]

    def pauses(self, kind: str) -> list[float]:
        """As clients saw them: from a stricken worker's last piece to its successor's first."""
        found = []
        for stream in self.streams:
            for lost, heir in pairwise(self.oracle.attempts[stream.question]):
                blows = [b for b in self.blows if b.victim == lost.worker and b.when < heir.started]
                if blows and blows[-1].kind == kind and heir.offset > lost.offset:
                    found.append(stream.pause_at(heir.offset))
        return sorted(pause for pause in found if pause is not None)

    def lines(self) -> Iterable[str]:
        faults, total = self.faults, len(self.streams)
        yield f"exact: {total - len(faults)}/{total} in {self.seconds:.0f} s"
        yield f"blows: {dict(Counter(blow.kind for blow in self.blows))}"
        by_dialect = Counter(stream.dialect for stream in self.continued)
        yield f"continued: {by_dialect.total()} {dict(by_dialect)}"
        for kind in ("kill", "freeze", "restart"):
            if pauses := self.pauses(kind):
                middle, most = statistics.median(pauses) * 1000, pauses[-1] * 1000
                yield f"pause after a {kind}: median {middle:.0f} ms, longest {most:.0f} ms"
        yield from faults[:20]


async def run(plan: Plan, enough: Callable[[Report], bool] = lambda report: False) -> Report:
    """`enough` may end the run before the plan does."""
    report = Report(oracle := Oracle(plan.slots, plan.tokens_per_second))
    names = [f"w{number}" for number in range(plan.workers)]
    async with AsyncExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory())
        client_key, worker_key = victims.new_key(data, "client"), victims.new_key(data, "worker")
        await stack.enter_async_context(oracle.serving(names))
        relay = stack.enter_context(closing(victims.relay("relay", "--data", data)))
        await relay.start()
        url = relay.process.url
        workers = [
            stack.enter_context(closing(victims.worker(name, url, oracle.urls[name], worker_key)))
            for name in names
        ]
        await asyncio.gather(*(worker.start() for worker in workers))

        began = time.monotonic()
        wanted = takewhile(
            lambda _: time.monotonic() - began < plan.max_seconds and not enough(report),
            islice(streams(plan.seed), plan.streams),
        )
        async with asyncio.TaskGroup() as group:
            blows = victims.torment(workers, report.blows, every=plan.blow_every, seed=plan.seed)
            tormentor = group.create_task(blows)
            report.streams = await fetch_all(url, client_key, wanted, plan.at_once)
            tormentor.cancel()
        report.seconds = time.monotonic() - began
    return report


def main() -> None:
    plan = read_plan(Plan, __doc__)
    report = asyncio.run(run(plan))
    print(*report.lines(), sep="\n")
    pauses = report.pauses("kill")
    quick = pauses and statistics.median(pauses) < PAUSE_TARGET
    sys.exit(0 if quick and len(report.streams) == plan.streams and not report.faults else 1)


if __name__ == "__main__":
    main()
