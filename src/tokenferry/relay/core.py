"""A relay's parts, and its life from start to drain."""

from typing import Final, NoReturn

import trio

from tokenferry.link.liveness import TICK
from tokenferry.relay.access.door import Door
from tokenferry.relay.access.gate import Gate
from tokenferry.relay.budget import Budget
from tokenferry.relay.fleet import Fleet
from tokenferry.relay.flight.flight import Flight
from tokenferry.relay.flight.retry import Quarantine
from tokenferry.relay.routing import Router
from tokenferry.relay.server.connection import Connections
from tokenferry.relay.settings import MIB, RelaySettings
from tokenferry.relay.store.base import Store
from tokenferry.runtime.logs import log
from tokenferry.runtime.process import raise_file_limit
from tokenferry.scheduler import Scheduler
from tokenferry.turn.failure import Failure, Kind

#: Open files kept back, so that there is always one to say 503 on.
_SPARE_FILES: Final = 128


class Relay:
    def __init__(self, settings: RelaySettings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.gate = Gate(store, settings)
        self.fleet = Fleet(Scheduler(settings.max_queue, settings.max_queue_per_caller))
        self.door = Door(self.check_capacity)
        self.router = Router(self.fleet, settings)
        self.budget = Budget(int(settings.body_budget_mb * MIB))
        self.quarantine = Quarantine()
        self.connections = Connections(settings.client_timeout)
        self.max_connections = raise_file_limit() - _SPARE_FILES
        self.flights: dict[str, Flight] = {}
        self.draining = False
        self._drain_scope = trio.CancelScope()
        self._all_landed = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> NoReturn:
        """The relay's background work. One clock serves every link, so idle workers cost little."""
        await self.gate.refresh()
        task_status.started()
        while True:
            await trio.sleep(TICK)
            self.fleet.tick()

    def check_capacity(self) -> None:
        """Raise if the relay should take on nothing new."""
        if self.draining:
            raise Failure(Kind.UNAVAILABLE, "the relay is restarting", retry_after=1)
        if len(self.connections.open) > self.max_connections:
            raise Failure(Kind.UNAVAILABLE, "the relay has too many connections", retry_after=2)

    def take_off(self, flight: Flight) -> None:
        self.flights[flight.ask.id] = flight

    def land(self, flight: Flight) -> None:
        del self.flights[flight.ask.id]
        log.info(
            "request",
            id=flight.ask.id,
            dialect=flight.ask.dialect.name,
            model=flight.seat and flight.seat.model.name,
            worker=flight.worker and flight.worker.name,
            outcome=flight.outcome,
            tokens=flight.transcript.tokens,
            ms=round((trio.current_time() - flight.arrived) * 1000),
        )
        if self.draining and not self.flights:
            self._all_landed.set()

    async def drain(self) -> None:
        """Take nothing new, let running requests finish until the deadline, then fail the rest."""
        self.draining = True
        log.info("draining", requests=len(self.flights))
        self._drain_scope.relative_deadline = self.settings.drain_timeout
        with self._drain_scope:
            if self.flights:
                await self._all_landed.wait()
        for flight in list(self.flights.values()):
            flight.stop(Failure(Kind.UNAVAILABLE, "the relay shut down", retry_after=1))
        for worker in list(self.fleet.workers.values()):
            worker.dismiss("the relay is shutting down", final=False)
        with trio.move_on_after(1):
            if self.flights:
                await self._all_landed.wait()

    def hurry(self) -> None:
        """Bring a drain's deadline forward to now."""
        self._drain_scope.cancel()
