"""A request's wait for a slot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

import trio

from tokenferry.pipeline.attempts import Retries
from tokenferry.pipeline.request import ClientRequest
from tokenferry.relay.access.caller import Caller
from tokenferry.relay.requests.replies import ClientReply
from tokenferry.scheduler import Demand, QueueFull, Seat, Ticket
from tokenferry.turn.failure import Failure, Kind

if TYPE_CHECKING:
    from tokenferry.relay.core import Relay

#: How often a waiting request checks that something could still serve it.
_LOOK_SECONDS: Final = 2.5
#: Before going back to an engine that has just failed: time for its worker to see that it is gone.
_BREATH_SECONDS: Final = 0.5


class Waiting:
    """`close` gives up the place in the queue, or the slot if a job has not done so."""

    def __init__(
        self,
        relay: Relay,
        ask: ClientRequest,
        caller: Caller,
        outlet: ClientReply,
        retries: Retries,
    ) -> None:
        self.since = trio.current_time()
        #: Whether it had to wait at all.
        self.queued = False
        self._relay = relay
        self._ask = ask
        self._caller = caller
        self._outlet = outlet
        self._retries = retries
        self._ticket: Ticket | None = None
        self._granted = trio.Event()

    def close(self) -> None:
        if self._ticket:
            self._relay.fleet.release(self._ticket)

    async def for_slot(self, demands: list[Demand], last_seat: Seat | None) -> Ticket:
        """Return a ticket that has a seat. `demands` are alternatives, best first."""
        relay, settings = self._relay, self._relay.settings
        ticket = self._join_first(demands, self._retries.avoid)
        ticket = ticket or await self._await_return(demands, last_seat)
        deadline = self.since + settings.queue_timeout
        servable_at = trio.current_time()
        while ticket.seat is None:
            self.queued = True
            now = trio.current_time()
            if relay.fleet.scheduler.can_serve(ticket.demand):
                servable_at = now
            elif other := self._join_first(demands, frozenset()):
                ticket = other
                continue
            elif now - servable_at >= settings.model_grace:
                message = f"the last worker that could serve {self._ask.model!r} has left"
                raise self._retries.last or Failure(Kind.UNAVAILABLE, message, retry_after=5)
            if now >= deadline:
                message = (
                    f"no slot for {self._ask.model!r} came free in {settings.queue_timeout:g} s"
                )
                raise Failure(Kind.UNAVAILABLE, message, retry_after=5)
            look = min(_LOOK_SECONDS, settings.model_grace or _LOOK_SECONDS)
            with trio.move_on_at(min(now + look, deadline, self._outlet.keep_alive_at)):
                await self._granted.wait()
            if ticket.seat is None:
                await self._outlet.flush()
        return ticket

    async def _await_return(self, demands: list[Demand], last_seat: Seat | None) -> Ticket:
        """Nothing else can serve the request. Queue for a worker that may be back, or raise."""
        router, retries = self._relay.router, self._retries
        if retries.last is None:
            if demand := router.awaited(demands):
                return self._join(demand)
            raise router.refusal(self._ask, self._caller)
        assert last_seat is not None
        able = (
            d for d in demands if d.model == last_seat.key and d.needs <= last_seat.model.abilities
        )
        if not retries.may_come_back or (demand := next(able, None)) is None:
            raise retries.last
        await trio.sleep(_BREATH_SECONDS)
        return self._join(demand)

    def _join_first(self, demands: list[Demand], avoid: frozenset[int]) -> Ticket | None:
        full = None
        for demand in self._relay.router.servable(demands, avoid):
            try:
                return self._join(demand)
            except Failure as failure:
                full = full or failure
        if full:
            raise full
        return None

    def _join(self, demand: Demand) -> Ticket:
        self.close()
        self._ticket = Ticket(
            demand,
            self._caller.id,
            handle=self._granted.set,
            priority=self._caller.priority,
            tokens=self._ask.measure.tokens,
            max_tokens=self._ask.max_tokens,
            marks=self._ask.measure.marks,
            retry=self._retries.last is not None,
        )
        try:
            self._relay.fleet.submit(self._ticket)
        except QueueFull as full:
            if full.own:
                message = f"you have too many requests waiting for {self._ask.model!r}"
                raise Failure(Kind.RATE_LIMITED, message, retry_after=2) from None
            message = f"the queue for {self._ask.model!r} is full"
            raise Failure(Kind.UNAVAILABLE, message, retry_after=2) from None
        return self._ticket
