"""A worker: its engines, and its link to the relay, dialled again for as long as it runs."""

import random
from collections.abc import Iterator, Sequence
from typing import Final

import trio

from tokenferry.link.frames import EngineOffer
from tokenferry.runtime.addresses import RELAY_PORT, Address, parse_url
from tokenferry.runtime.logs import describe, log
from tokenferry.runtime.settings import UsageError
from tokenferry.runtime.wakeup import Wakeup
from tokenferry.worker.dial import Disconnected, dial
from tokenferry.worker.link import Link
from tokenferry.worker.notices import say
from tokenferry.worker.poller import Poller
from tokenferry.worker.settings import SharingSettings, WorkerSettings
from tokenferry.worker.station import Station

_FIRST_DELAY: Final = 0.25
_LONGEST_DELAY: Final = 15.0
#: A link that lasted this long was healthy, so the next failure starts the delays afresh.
_STEADY_SECONDS: Final = 5.0
_CLOSE_SECONDS: Final = 2.0
_OLLAMA_PORT: Final = 11434


def delays() -> Iterator[float]:
    """Jittered, so that a restarted relay's workers do not all return in the same instant."""
    ceiling = _FIRST_DELAY
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, _LONGEST_DELAY)


def stations_of(settings: SharingSettings) -> list[Station]:
    if settings.engine:
        return [Station(0, parse_url(settings.engine, "--engine", _OLLAMA_PORT), settings)]
    if settings.engine_key:
        raise UsageError("--engine-key needs --engine, so that it is sent to that engine alone")
    return [
        Station(id, Address(False, "127.0.0.1", port, ""), settings, expected=False)
        for id, port in enumerate(dict.fromkeys(settings.local_ports()))
    ]


class Worker:
    def __init__(self, settings: WorkerSettings, stations: Sequence[Station] = ()) -> None:
        if not settings.relay_url:
            raise UsageError("name the relay: tokenferry worker https://relay.example.com")
        for flag, key in (("--key", settings.key), ("--engine-key", settings.engine_key)):
            if key and not (key.isascii() and key.isprintable()):
                raise UsageError(f"{flag} holds characters that no key has; copy it again")
        self.settings = settings
        self.name = settings.name
        self.relay = parse_url(settings.relay_url, "the relay's URL", RELAY_PORT)
        self.stations = list(stations) or stations_of(settings)
        self.poller = Poller()
        self.links: set[Link] = set()
        self.job_ended = Wakeup()
        self._draining = trio.Event()
        self._drain_scope = trio.CancelScope()
        self._problem = ""

    @property
    def busy(self) -> int:
        return sum(len(link.streams) for link in self.links)

    def offers(self) -> list[EngineOffer]:
        if self._draining.is_set():
            return []
        return [station.offer for station in self.stations if station.offer]

    def announce(self) -> None:
        for link in self.links:
            link.offer()

    def drain(self) -> None:
        """Take no new work, and make `run` return once the running answers are finished."""
        self._draining.set()
        self.announce()

    def hurry(self) -> None:
        self.drain()
        self._drain_scope.cancel()

    async def run(self) -> None:
        """Raises `UsageError` if the relay refuses this worker for good."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.poller.run)
                for station in self.stations:
                    station.on_change = self.announce
                    nursery.start_soon(station.watch)
                nursery.start_soon(self._report_first_look)
                nursery.start_soon(self._stay_linked, nursery)
                await self._draining.wait()
                await self._finish()
                nursery.cancel_scope.cancel()
        except* UsageError as group:
            raise group.exceptions[0] from None

    async def _report_first_look(self) -> None:
        for station in self.stations:
            await station.looked.wait()
        if not any(station.offer or station.expected for station in self.stations):
            ports = ", ".join(str(station.address.port) for station in self.stations)
            say(f"No engine found on ports {ports}. Waiting for one; or name it with --engine.")

    async def _finish(self) -> None:
        if self.busy:
            say(f"Finishing {self.busy} running answers. Signal again to stop at once.")
        self._drain_scope.relative_deadline = self.settings.drain_timeout
        with self._drain_scope:
            while self.busy:
                await self.job_ended.wait()
        for link in self.links:
            link.close()
        with trio.move_on_after(_CLOSE_SECONDS):
            while self.links:
                await self.job_ended.wait()

    async def _stay_linked(self, nursery: trio.Nursery) -> None:
        waits = delays()
        while not self._draining.is_set():
            began, replace = trio.current_time(), trio.Event()
            nursery.start_soon(self._link, replace)
            await replace.wait()
            if trio.current_time() - began > _STEADY_SECONDS:
                waits = delays()
            await trio.sleep(next(waits))

    async def _link(self, replace: trio.Event) -> None:
        """Sets `replace` when it is time for another link, which may be before this one ends."""
        link = None
        try:
            async with (
                dial(self.relay, self.settings.key) as socket,
                trio.open_nursery() as nursery,
            ):
                link = Link(self, socket)
                self.links.add(link)
                nursery.start_soon(self._follow, link, replace)
                await link.run()
                nursery.cancel_scope.cancel()
        except UsageError:
            raise
        except Exception as error:
            if not isinstance(error, Disconnected):
                log.warning("the link failed", error=describe(error))
            problem = str(error) if isinstance(error, Disconnected) else "the link failed"
            if problem != self._problem and not (replace.is_set() or self._draining.is_set()):
                self._problem = problem
                say(f"No link to {self.relay.origin}: {problem}. Trying again.")
        finally:
            self.links.discard(link)
            self.job_ended()
            replace.set()

    async def _follow(self, link: Link, replace: trio.Event) -> None:
        await link.welcomed.wait()
        self._problem = ""
        say(f"Connected to {self.relay.origin} as {self.name}.")
        await link.leaving.wait()
        replace.set()
