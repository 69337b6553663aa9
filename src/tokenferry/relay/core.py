"""A relay's parts, and its life from start to drain."""

from typing import Final, NoReturn

import trio

from tokenferry.link.liveness import TICK
from tokenferry.pipeline.attempts import Quarantine
from tokenferry.relay.access.authenticator import Authenticator
from tokenferry.relay.admin import overview
from tokenferry.relay.admin.orders import Order, StopStreams, obey
from tokenferry.relay.backend import Backend
from tokenferry.relay.hypercorn_patches.connection import Connections
from tokenferry.relay.requests.budget import Budget
from tokenferry.relay.requests.handler import RequestHandler
from tokenferry.relay.settings import FIXED_AT_START, MIB, RelaySettings
from tokenferry.relay.store.base import StoreError
from tokenferry.relay.usage.history import History
from tokenferry.relay.usage.metrics import Metrics
from tokenferry.relay.usage.recorder import UsageRecorder
from tokenferry.relay.workers.admission import WorkerAdmission
from tokenferry.relay.workers.fleet import Fleet, Worker
from tokenferry.relay.workers.routing import Router
from tokenferry.runtime.logs import log
from tokenferry.runtime.process import raise_file_limit
from tokenferry.scheduler import Scheduler
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import model_key

#: Open files kept back, so that there is always one to say 503 on.
_SPARE_FILES: Final = 128
_REFRESH_SECONDS: Final = 0.5


class Relay:
    def __init__(self, settings: RelaySettings, backend: Backend) -> None:
        self.id = backend.relay_id
        self.settings = settings
        self.backend = backend
        self.store, self.meter = backend.store, backend.meter
        self.metrics = Metrics()
        self.history = History()
        self.books = UsageRecorder(self.store, self.metrics)
        self.gate = Authenticator(self.store, settings, self.books.has_credit)
        self.door = WorkerAdmission(self.gate, self.check_capacity)
        self.fleet = Fleet(Scheduler())
        self.router = Router(self.fleet, self.gate, settings)
        self.budget = Budget(0)
        self.quarantine = Quarantine()
        self.connections = Connections(settings.client_timeout)
        self.max_connections = raise_file_limit() - _SPARE_FILES
        self.flights: dict[str, RequestHandler] = {}
        self.draining = False
        self._drain_scope = trio.CancelScope()
        self._all_landed = trio.Event()
        self._store_unread = False

        self.gate.on_change = self._review_callers
        self.fleet.on_offer = self._note_offer
        self.configure(settings)
        for name, about, value in (
            ("requests_in_flight", "Requests waiting or running.", lambda: len(self.flights)),
            ("requests_waiting", "Requests waiting for a slot.", lambda: self.fleet.waiting),
            ("workers", "Workers linked to this relay.", lambda: len(self.fleet.own_workers())),
            (
                "requests_shed",
                "Requests refused unread, since the start.",
                lambda: self.connections.shedder.refused,
            ),
            ("held_bytes", "Bodies and replies held in memory.", lambda: self.budget.held),
        ):
            self.metrics.watch(name, about, value)

    def configure(self, settings: RelaySettings) -> None:
        """Put settings in force, for requests and connections from now on."""
        for name in FIXED_AT_START:
            if getattr(settings, name) != getattr(self.settings, name):
                log.warning("this setting changes only at a restart", setting=name)
                setattr(settings, name, getattr(self.settings, name))
        self.settings = self.gate.settings = settings
        self.router.configure(settings)
        self.budget.limit = int(settings.body_budget_mb * MIB)
        self.connections.stall_seconds = settings.client_timeout
        self.fleet.scheduler.max_waiting = settings.max_queue
        self.fleet.scheduler.max_waiting_per_caller = settings.max_queue_per_caller
        self._review_callers()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """The relay's background work. One clock serves every link, so idle workers cost little."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self._follow_store)
            await nursery.start(self.books.keep)
            await nursery.start(self.backend.run, self)
            for model in self.gate.claims:  # after a restart, their workers are on their way back
                self.fleet.expect_back(model)
            task_status.started()
            while True:
                await trio.sleep(TICK)
                self.fleet.tick()
                self.gate.tick()
                self.history.tick(self.flights.values(), self.fleet.waiting)

    async def _follow_store(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        await self._refresh()
        task_status.started()
        while True:
            await trio.sleep(_REFRESH_SECONDS)
            await self._refresh()

    async def _refresh(self) -> None:
        try:
            await self.gate.refresh()
            self._store_unread = False
        except StoreError as error:
            if not self._store_unread:
                log.error("keys cannot be read; the known ones stay in force", problem=str(error))
            self._store_unread = True

    def problems(self) -> list[str]:
        own = {
            "keys cannot be read": self._store_unread,
            "usage cannot be saved": self.books.failing,
        }
        return self.backend.problems() + [problem for problem, so in own.items() if so]

    def _review_callers(self) -> None:
        for flight in list(self.flights.values()):
            try:
                flight.caller = self.gate.renew(flight.caller)
            except Failure as failure:
                flight.stop(failure)
        for worker in self.fleet.own_workers():
            self.door.review(worker)
            self._claim_models(worker)

    def _note_offer(self, worker: Worker) -> None:
        self._claim_models(worker)
        if not worker.remote:
            self.backend.worker_changed(worker)

    def _claim_models(self, worker: Worker) -> None:
        for offer in worker.offers if worker.trusted else ():
            for model in offer.models:
                self.gate.claim(model_key(model.name), worker.caller)

    async def overview(self) -> overview.Overview:
        """Of the whole cluster, if there is one."""
        others = await self.backend.others()
        return overview.merge([overview.look(self), *others])

    async def order(self, order: Order) -> bool:
        """Returns whether any relay had what the order names."""
        here = obey(self, order)
        if here and not isinstance(order, StopStreams):
            return True
        return await self.backend.pass_on(order) or here

    def check_capacity(self) -> None:
        """Raise if the relay should take on nothing new."""
        if self.draining:
            raise Failure(Kind.UNAVAILABLE, "the relay is restarting", retry_after=1)
        if len(self.connections.open) > self.max_connections:
            raise Failure(Kind.UNAVAILABLE, "the relay has too many connections", retry_after=2)

    def take_off(self, flight: RequestHandler) -> None:
        self.flights[flight.ask.id] = flight

    def land(self, flight: RequestHandler) -> None:
        del self.flights[flight.ask.id]
        self.books.landed(flight)
        self.history.landed(flight)
        if self.draining and not self.flights:
            self._all_landed.set()

    async def drain(self) -> None:
        """Take nothing new, let running requests finish until the deadline, then fail the rest."""
        self.draining = True
        log.info("draining", requests=len(self.flights))
        self.backend.begin_drain()
        self._drain_scope.relative_deadline = self.settings.drain_timeout
        with self._drain_scope:
            await self._landing()
            await self.backend.idle()
        for flight in list(self.flights.values()):
            flight.stop(Failure(Kind.UNAVAILABLE, "the relay shut down", retry_after=1))
        for worker in self.fleet.own_workers():
            worker.dismiss("the relay is shutting down", final=False)
        with trio.move_on_after(1):
            await self._landing()

    async def _landing(self) -> None:
        while self.flights:  # one whose body was still arriving may take off late
            self._all_landed = trio.Event()
            await self._all_landed.wait()

    def hurry(self) -> None:
        """Bring a drain's deadline forward to now."""
        self._drain_scope.cancel()
