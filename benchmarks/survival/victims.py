"""Real processes, and the blows dealt to them."""

import asyncio
import random
import re
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from tests.support.processes import run, started
from tokenferry.relay.store.records import KEY_PREFIX

#: Past the heartbeat's deadline, so that the relay gives the worker up before it wakes.
FREEZE_SECONDS = 16.0
BLOWS = ("kill", "freeze", "kill", "restart")


def output_of(*arguments: object) -> str:
    if (done := run(*arguments)).returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def add_key(name: str, *flags: object) -> str:
    return re.search(KEY_PREFIX + r"\S+", output_of("key", "add", name, *flags))[0]


def new_key(data: Path | str, role: str) -> str:
    return add_key(role, "--role", role, "--data", data)


class Victim:
    """A tokenferry command that is running again after each blow. Closing it kills it."""

    def __init__(self, name: str, *arguments: object, ready: str, env: dict | None = None) -> None:
        self.name = name
        self._arguments, self._ready, self._env = arguments, ready, env
        self._running = ExitStack()
        self.well = False

    def close(self) -> None:
        self._running.close()

    async def start(self) -> None:
        self.close()
        self.process = self._running.enter_context(started(*self._arguments, env=self._env))
        await asyncio.to_thread(self.process.expect, self._ready)
        self.well = True

    async def suffer(self, kind: str) -> None:
        popen, self.well = self.process.popen, False
        if popen.poll() is not None:
            raise RuntimeError(f"{self.name} ended by itself:\n{self.process.output[-4000:]}")
        if kind == "freeze":
            popen.send_signal(signal.SIGSTOP)
            await asyncio.sleep(FREEZE_SECONDS)
            popen.send_signal(signal.SIGCONT)
            self.well = True
            return
        popen.send_signal({"kill": signal.SIGKILL, "restart": signal.SIGTERM}[kind])
        await asyncio.to_thread(popen.wait)
        await self.start()


def worker(name: str, relay_url: str, engine_url: str, key: str, *flags: object) -> Victim:
    arguments = ("worker", relay_url, "--engine", engine_url, "--name", name, *flags)
    both = r"(?s)Connected to.*Sharing|Sharing.*Connected to"
    return Victim(name, *arguments, ready=both, env={"TOKENFERRY_KEY": key})


def relay(name: str, *arguments: object, port: int = 0) -> Victim:
    return Victim(name, "relay", "--bind", f"127.0.0.1:{port}", *arguments, ready="listening on")


@dataclass
class Blow:
    kind: str
    victim: str
    when: float


async def torment(
    victims: Sequence[Victim],
    dealt: list[Blow],
    *,
    every: float,
    seed: int,
    kinds: Sequence[str] = BLOWS,
) -> None:
    """Strike one victim every so many seconds, until cancelled, while more than half are well."""
    chance, turns = random.Random(seed), cycle(kinds)
    async with asyncio.TaskGroup() as group:
        while True:
            await asyncio.sleep(every)
            well = [victim for victim in victims if victim.well]
            if len(well) > len(victims) / 2:
                victim, kind = chance.choice(well), next(turns)
                dealt.append(Blow(kind, victim.name, time.monotonic()))
                group.create_task(victim.suffer(kind))
