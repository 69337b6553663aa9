"""Reads the GPUs each second, for `Contention` to judge."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Final, NoReturn

import trio

from tokenferry.runtime.addresses import is_loopback
from tokenferry.worker.engines.monitor import EngineMonitor
from tokenferry.worker.gpus import read_cards
from tokenferry.worker.gpus.card import Card
from tokenferry.worker.guest.contention import Contention, Program
from tokenferry.worker.guest.programs import identify
from tokenferry.worker.notices import say
from tokenferry.worker.processes.supervisor import Supervisor
from tokenferry.worker.settings import SharingSettings

_LOOK_SECONDS: Final = 1.0
#: Naming processes costs far more than a reading, so names are kept for this long.
_NAMES_SECONDS: Final = 30.0
_NAMING_SECONDS: Final = 5.0
#: After answering for this many readings, an engine that is on a GPU has shown up there.
_READINGS_TO_SHOW: Final = 10


class GpuWatch:
    def __init__(self, settings: SharingSettings, monitors: Sequence[EngineMonitor]) -> None:
        self.contention = Contention(settings.resume_after)
        self._ignored = settings.ignore_programs
        self._monitors = monitors
        #: The engines that have been found and that the worker does not run, with their kinds.
        self._outside: dict[EngineMonitor, str] = {}
        self._programs: dict[int, Program] = {}
        self._named: object = None
        self._named_at = -math.inf
        self._naming = trio.CapacityLimiter(1)

    async def run(self) -> NoReturn:
        for monitor in self._monitors:
            await monitor.looked.wait()
        if all(card.load is None and not card.processes for card in await read_cards()):
            say("No GPU here reports its load, so this worker cannot pause for other programs.")
        served = blind_readings = 0
        while True:
            cards = await read_cards()
            for monitor in self._monitors:
                if monitor.offer and not isinstance(monitor, Supervisor):
                    self._outside[monitor] = monitor.offer.kind
            await self._name_programs(cards)
            before, served = served, sum(monitor.served.total() for monitor in self._monitors)
            answering = served != before or any(each.running.total() for each in self._monitors)
            starting = any(map(_is_starting, self._monitors))
            self.contention.observe(
                trio.current_time(),
                cards,
                self._programs,
                working=answering or starting,
                runs_all_engines=all(isinstance(each, Supervisor) for each in self._monitors),
            )
            if answering and not (starting or self.contention.has_seen_engine):
                blind_readings += 1
                if blind_readings == _READINGS_TO_SHOW:
                    say(
                        "This worker cannot see its engine among the GPU's programs, so it may"
                        " notice a game only between answers."
                    )
            await trio.sleep(_LOOK_SECONDS)

    async def _name_programs(self, cards: Sequence[Card]) -> None:
        pids = {use.pid for card in cards for use in card.processes}
        ports = {each.address.port for each in self._outside if is_loopback(each.address.host)}
        kinds, now = set(self._outside.values()), trio.current_time()
        current = self._named == (pids, ports, kinds) and now < self._named_at + _NAMES_SECONDS
        if current or not pids:
            return
        self._programs, self._named, self._named_at = {}, (pids, ports, kinds), now
        ask = partial(identify, pids, ports=ports, kinds=kinds, ignored=self._ignored)
        with trio.move_on_after(_NAMING_SECONDS):  # a process stuck in a driver blocks its readers
            self._programs = await trio.to_thread.run_sync(
                ask, abandon_on_cancel=True, limiter=self._naming
            )


def _is_starting(monitor: EngineMonitor) -> bool:
    offer = monitor.offer if isinstance(monitor, Supervisor) and monitor.child else None
    return bool(offer and not offer.models[0].loaded)
