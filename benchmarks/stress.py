"""How long one party's harm pauses everyone else: `python -m benchmarks.stress [CASE ...]`.

Each case has fresh relay and worker processes. Four bystanders stream at 50 tokens a second while
the harm is done, so a pause of 20 ms is no pause at all. The exit status is 1 if a bystander fails
or pauses for more than 100 ms, or if a request of the case is not answered as it should be.
"""

import argparse
import asyncio
import http.client
import sys
import time
from dataclasses import dataclass, field

from benchmarks.harm.cases import CASES, Harm
from benchmarks.harm.scene import Scene
from benchmarks.meter import cpu_seconds, peak_memory
from benchmarks.rig import Rig, engine_rig

PAUSE_TARGET = 0.1
_BYSTANDERS = 4
_LOOK_SECONDS = 0.002


@dataclass
class Result:
    pause: float = 0
    seconds: float = 0
    faults: list[str] = field(default_factory=list)


async def _do(harm: Harm, result: Result) -> None:
    began = time.monotonic()
    try:
        await asyncio.to_thread(harm)
    except (RuntimeError, OSError, http.client.HTTPException) as error:
        result.faults.append(f"{type(error).__name__}: {error}")
    result.seconds = time.monotonic() - began
    await asyncio.sleep(0.3)  # freeing what it left behind counts too


async def _watch(rig: Rig, harm: Harm) -> Result:
    client, result = await rig.warm_client(), Result()
    endless = client.request(4000)._replace(tokens=None)
    replies, streams = zip(*(client.start(endless, 90) for _ in range(_BYSTANDERS)), strict=True)
    while not all(reply.tokens or reply.ended for reply in replies):
        await asyncio.sleep(0.02)
    doing = asyncio.create_task(_do(harm, result))
    latest = {reply: (reply.tokens, time.monotonic()) for reply in replies}
    while not doing.done():
        await asyncio.sleep(_LOOK_SECONDS)
        now = time.monotonic()
        for reply, (tokens, when) in latest.items():
            result.pause = max(result.pause, now - when)
            if reply.tokens > tokens:
                latest[reply] = reply.tokens, now
    await doing
    if ended := sum(stream.done() for stream in streams):
        result.faults.append(f"{ended} bystanders failed")
    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)
    return result


async def _run(name: str) -> bool:
    with engine_rig() as rig:
        harm = CASES[name](Scene(rig))
        parts = rig.parts["proxy"], rig.parts["worker"]
        before = [cpu_seconds(pid) for pid in parts]
        result = await _watch(rig, harm)
        cpu = ", ".join(f"{cpu_seconds(p) - was:.1f}" for p, was in zip(parts, before, strict=True))
        peaks = ", ".join(f"{peak_memory(pid):.0f}" for pid in parts)
    met = result.pause <= PAUSE_TARGET and not result.faults
    verdict = "; ".join(["met" if met else "missed", *result.faults])
    cells = name, f"{result.pause * 1000:.0f}", f"{result.seconds:.1f}", cpu, peaks, verdict
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def main() -> None:
    listed = "\n".join(f"  {name:18} {case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"cases:\n{listed}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    sys.setswitchinterval(0.0005)  # or the threads that do the harm would delay the measuring
    print("| Case | Longest pause, ms | Seconds | CPU s: relay, worker | Peak MB: likewise | |")
    print("|---|--:|--:|--:|--:|---|")
    met = [asyncio.run(_run(name)) for name in names]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
