"""A worker's dealings with the host's owner: the pause switch, and word of what is served.

The switch is a file, because that needs no open port and no signal, which Windows lacks.
"""

import os
from collections import Counter
from typing import Final, NoReturn

import trio

from tokenferry.turn.models import plain_name
from tokenferry.worker.core import Worker
from tokenferry.worker.notices import say

_LOOK_SECONDS: Final = 0.5
_REPORT_GAP: Final = 10.0


def is_paused(pause_file: str) -> bool:
    return os.path.exists(os.path.expanduser(pause_file))


async def follow_pause_file(worker: Worker) -> NoReturn:
    while True:
        await trio.sleep(_LOOK_SECONDS)
        worker.set_paused(is_paused(worker.settings.pause_file))


async def report_activity(worker: Worker) -> NoReturn:
    """Models and counts only, and at a pace that no rate of requests can raise."""
    told: dict[str, tuple[int, int]] = {}
    while True:
        await trio.sleep(_LOOK_SECONDS)
        running = sum((monitor.running for monitor in worker.stations), Counter[str]())
        served = sum((monitor.served for monitor in worker.stations), Counter[str]())
        now = {name: (running[name], served[name]) for name in running + served}
        if news := [name for name in now if now[name] != told.get(name)]:
            parts = (f"{plain_name(n)} ({running[n]} running, {served[n]} so far)" for n in news)
            say(f"Serving {', '.join(parts)}.")
            told = now
            await trio.sleep(_REPORT_GAP)
