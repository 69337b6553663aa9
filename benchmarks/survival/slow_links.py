"""Loads workers on slow but healthy links, and counts those that the relay takes for failed.

Exits with 1 if a worker is struck, a request is tried twice or answered wrongly, or the slow
workers did not get most of each kind of request.
"""

import asyncio
import re
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

from benchmarks.survival import victims
from benchmarks.survival.clients import open_session
from benchmarks.survival.engine import Attempt, Engine
from benchmarks.survival.plans import read_plan
from benchmarks.survival.rig import Rig, running_rig
from benchmarks.survival.traffic import THINKER, Outcome, Traffic
from tests.support.shaping import SLOW

STRIKES = ("worker left", "worker suspect", "worker away")
#: So that a worker with no key may serve everything.
_RELAY_FLAGS = (
    "--open-workers",
    *(f"--untrusted-may-serve={what}" for what in ("private", "tools", "claimed")),
)
_SLOTS = 8
_TOKENS_PER_SECOND = 20


@dataclass
class Plan:
    #: No request is begun after this. Those that have begun are waited for.
    minutes: float = 30.0
    #: On slow links. The engine that thinks has one more.
    workers: int = 3
    thinking_seconds: float = 150.0
    #: Seconds between requests of each kind.
    tokens_every: float = 1.0
    embeddings_every: float = 10.0
    large_prompt_every: float = 20.0
    seed: int = 1


@dataclass
class Report:
    outcomes: list[Outcome]
    #: The relay's, up to the moment before the workers were stopped.
    log: str
    seconds: float

    def logged(self, event: str) -> list[str]:
        return re.findall(rf"(?m)^\S+ \w+ +{event}(?: \w+=.*)?$", self.log)

    @property
    def strikes(self) -> list[str]:
        return [line for event in STRIKES for line in self.logged(event)]

    @property
    def retried(self) -> list[str]:
        requests = self.logged("request")
        return [line for line in requests if int(re.search(r" attempts=(\d+)", line)[1]) > 1]

    @property
    def faults(self) -> list[str]:
        return [
            f"{o.kind} on {o.worker or 'no worker'}: {o.fault}" for o in self.outcomes if o.fault
        ]

    def _by_kind(self) -> Iterable[tuple[str, list[Outcome]]]:
        for kind in sorted({outcome.kind for outcome in self.outcomes}):
            yield kind, [outcome for outcome in self.outcomes if outcome.kind == kind]

    def misses(self) -> Iterable[str]:
        if self.strikes:
            yield "a worker was struck"
        if self.retried:
            yield "a request had more than one attempt"
        if self.faults:
            yield "an answer was wrong"
        if (logged := len(self.logged("request"))) != len(self.outcomes):
            yield f"the log has {logged} of the {len(self.outcomes)} requests"
        for kind, outcomes in self._by_kind():
            if sum(o.worker.startswith("slow") for o in outcomes) <= len(outcomes) / 2:
                yield f"the slow workers did not get most of the requests for {kind}"

    def lines(self) -> Iterable[str]:
        struck = {name for line in self.strikes for name in re.findall(r" worker='(.*?)'", line)}
        counts = ", ".join(f"{len(self.logged(event))} {event!r}" for event in STRIKES)
        yield f"workers struck: {len(struck)} in {self.seconds / 60:.1f} minutes ({counts})"
        yield f"requests: {len(self.outcomes)}"
        yield f"with more than one attempt: {len(self.retried)}"
        yield f"with a wrong answer or an error: {len(self.faults)}"
        for kind, outcomes in self._by_kind():
            workers = dict(sorted(Counter(outcome.worker for outcome in outcomes).items()))
            yield f"{kind}: {workers}, the longest {max(o.seconds for o in outcomes):.0f} s"
        yield from (*self.strikes[:20], *self.retried[:20], *self.faults[:20])


async def _start_workers(rig: Rig, plan: Plan, note: Callable[[Attempt], object]) -> None:
    """Each model has a spare on a fast link, which the scheduler must have a reason to leave idle.

    One spare's engine is so sluggish that a slow link is the quicker way. No engine is more
    sluggish than the one that thinks, so its spare has no key, and stays on probation.
    """

    async def start(name: str, key: str, **traits: object) -> None:
        usual = {"slots": _SLOTS, "tokens_per_second": _TOKENS_PER_SECOND, "note": note}
        engine_url = await rig.stack.enter_async_context(Engine(name, **usual | traits).serving())
        url = rig.network.link(SLOW)[1] if name.startswith("slow") else rig.url
        await rig.stack.enter_context(closing(victims.worker(name, url, engine_url, key))).start()

    await asyncio.gather(
        *(start(f"slow-{number}", rig.worker_key) for number in range(plan.workers)),
        start("spare", rig.worker_key, slots=4, tokens_per_second=2, reading_seconds=30),
        start(
            "slow-thinker", rig.worker_key, model=THINKER, thinking_seconds=plan.thinking_seconds
        ),
        start("spare-thinker", "", model=THINKER),
    )


async def run(plan: Plan) -> Report:
    outcomes: list[Outcome] = []

    async def ask(request: Callable[[], Awaitable[Outcome]]) -> None:
        outcomes.append(await request())

    async def repeat(request: Callable[[], Awaitable[Outcome]], every: float) -> None:
        async with asyncio.TaskGroup() as group:
            while (left := began + plan.minutes * 60 - time.monotonic()) > 0:
                group.create_task(ask(request))
                await asyncio.sleep(min(every, left))

    async with (
        running_rig(*_RELAY_FLAGS) as rig,
        open_session(rig.client_key, seconds=plan.thinking_seconds + 600) as session,
    ):
        traffic = Traffic(session, rig.url, plan.seed)
        await _start_workers(rig, plan, lambda a: traffic.takers.setdefault(a.question, a.worker))
        await asyncio.sleep(1)  # for the last worker's offers to cross its link
        began = time.monotonic()
        await asyncio.gather(
            repeat(traffic.tokens, plan.tokens_every),
            repeat(traffic.embeddings, plan.embeddings_every),
            repeat(traffic.large_prompt, plan.large_prompt_every),
            # Longer than an answer takes, so that the engine is sometimes wholly silent.
            repeat(traffic.thinking, plan.thinking_seconds + 10),
        )
        await asyncio.sleep(1)  # for the last request to be logged
        return Report(outcomes, rig.relay.output, time.monotonic() - began)


def main() -> None:
    report = asyncio.run(run(read_plan(Plan, __doc__)))
    misses = [f"MISSED: {miss}" for miss in report.misses()]
    print(*report.lines(), *misses, sep="\n")
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
