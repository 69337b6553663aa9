"""One request, from its place in the queue to its last byte."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Final

import trio

from tokenferry.link.frames import Start
from tokenferry.pipeline.attempts import Retries
from tokenferry.pipeline.request import ClientRequest
from tokenferry.pipeline.transcript import Transcript
from tokenferry.relay.access.meter import Allowance
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.local_attempt import LocalAttempt
from tokenferry.relay.requests.replies import ClientReply, header_text
from tokenferry.relay.requests.waiting import Waiting
from tokenferry.relay.workers.fleet import Port, Worker
from tokenferry.scheduler import Demand, Seat, Ticket
from tokenferry.turn.events import Done, Event, Usage
from tokenferry.turn.failure import Failure, Fault, Kind
from tokenferry.turn.models import plain_name

if TYPE_CHECKING:
    from tokenferry.relay.core import Relay

#: By weight: about three million tokens, or 16 million embedding values.
_MAX_REPLY: Final = 128 * 2**20
#: For the last words of a request that was stopped, to a client that may not be reading.
_PARTING_SECONDS: Final = 5.0
#: An engine may send a tool call's punctuation in chunks of its own.
_TOKEN_SLACK: Final = 32
_COUNT_SECONDS: Final = 30.0


class RequestHandler:
    """Leaving `run`, for any reason, cancels the job, frees the slot and records the request."""

    def __init__(
        self,
        relay: Relay,
        ask: ClientRequest,
        allowance: Allowance,
        outlet: ClientReply,
        hold: Hold,
    ) -> None:
        self.ask = ask
        self.caller = allowance.caller
        self._allowance = allowance
        self.transcript = Transcript(ask)
        self.arrived = trio.current_time()
        self.first_token: float | None = None
        self.queued = 0.0
        self.attempts = 0
        self.outcome = "hung_up"
        #: It went ahead in a queue on its owner's credit.
        self.used_credit = False
        self.retries = Retries(relay.settings.attempts)
        #: Where it runs, or last ran.
        self.seat: Seat | None = None
        self._relay = relay
        self._outlet = outlet
        self._hold = hold
        self._scope = trio.CancelScope()
        self._stopped: Failure | None = None
        self._dropped_here: list[str] = []
        self._finished = False
        self._most_tokens = float("inf")
        self._most_held = len(ask.body) + _MAX_REPLY

    @property
    def worker(self) -> Worker | None:
        return self.seat.engine.handle.worker if self.seat else None

    @property
    def usage(self) -> Usage:
        """The engine's own count if it finished, else what the relay saw of the work."""
        if self.ask.operation == "count" or self.seat is None:
            return Usage()
        began = self.first_token is not None or self.outcome == "hung_up"
        return self.transcript.usage or Usage(
            self.ask.measure.tokens * began, self.transcript.tokens
        )

    @property
    def charged(self) -> int:
        usage = self.usage
        return usage.input + usage.output

    def stop(self, failure: Failure) -> None:
        """End the request from outside, with an error in its client's dialect."""
        self._stopped = failure
        self._scope.cancel()

    def cut_short(self) -> None:
        """End the answer where it is, as a finished one, because its client asks for that."""
        self._stopped = None
        self._scope.cancel()

    async def run(self) -> None:
        """Raises `Failure` if that can still be sent as a response of its own."""
        self._outlet.headers["x-request-id"] = self.ask.id
        self._relay.take_off(self)
        if limit := self._relay.settings.max_duration:
            self._scope.relative_deadline = limit
            self._stopped = Failure(Kind.OVERTIME, f"the relay ends any request after {limit} s")
        try:
            with self._scope:
                self._relay.gate.renew(self.caller)  # it may have been revoked during the upload
                self._relay.quarantine.check(self.ask.body)
                await (self._count() if self.ask.operation == "count" else self._answer())
                return
            if self._stopped and not self._finished:
                raise self._stopped
            await (self._outlet.flush() if self._finished else self._conclude(Done()))
        except Failure as failure:
            self.outcome = failure.kind.value
            self.retries.discount_wait(failure)
            with trio.move_on_after(_PARTING_SECONDS):
                await self._allowance.settle(self.charged)
                await self._outlet.fail(failure)
        finally:
            self.ask.body, self.retries.last = b"", None
            self._allowance.used = self.charged
            self._relay.land(self)

    async def _answer(self) -> None:
        relay = self._relay
        demands = relay.router.demands(self.ask, self.caller)
        while True:
            waiting = Waiting(relay, self.ask, self.caller, self._outlet, self.retries)
            with contextlib.closing(waiting):
                try:
                    ticket = await waiting.for_slot(demands, self.seat)
                finally:
                    self.queued += trio.current_time() - waiting.since
                seat, before = ticket.seat, self.transcript.tokens
                assert seat is not None
                self.used_credit |= waiting.queued and self.caller.has_credit
                if not seat.engine.trusted and relay.router.needs_trust(
                    seat.key, self.ask, self.caller
                ):
                    # The model was claimed while this request waited or ran.
                    demands = [
                        d._replace(trusted_only=d.trusted_only or d.model == seat.key)
                        for d in demands
                    ]
                    continue
                try:
                    await self._attempt(seat, ticket)
                    return
                except Failure as failure:
                    progress = self.transcript.tokens > before
                    if not self.retries.allow(failure, seat.engine, progress=progress):
                        if self.retries.poisonous:
                            relay.quarantine.add(self.ask.body)
                        raise
                    demands = self._demands_after(failure, ticket.demand, demands)
            if self._remaining() == 0 and self.transcript.tokens:
                await self._conclude(Done("length"))
                return

    def _demands_after(self, failure: Failure, last: Demand, demands: list[Demand]) -> list[Demand]:
        """What could carry on from what the client has seen. Raises if nothing safely could."""
        if not self._outlet.begun:
            self._start_over()
            return demands
        if not self.ask.may_continue or self.transcript.cannot_resume:
            raise failure
        if not self.transcript.text:  # only thinking, so a fresh start reads as further thinking
            return [last._replace(avoid=frozenset())]
        if self.ask.to_continue is None:
            raise failure
        return [last._replace(needs=last.needs | self.ask.to_continue, avoid=frozenset())]

    def _start_over(self) -> None:
        self._outlet.restart()
        self._hold.shrink_to(len(self.ask.body))
        self.transcript = Transcript(self.ask)

    def _remaining(self) -> int | None:
        limit = self.ask.max_tokens
        return limit and max(limit - self.transcript.tokens, 0)

    async def _count(self) -> None:
        """Counting takes no slot. Where no engine can do it, the relay's estimate stands in."""
        relay = self._relay
        if relay.router.find(self.ask.model, self.caller) is None:
            raise relay.router.unknown(self.ask.model, self.caller)
        demands = relay.router.demands(self.ask, self.caller)
        model = next(d for d in demands if relay.fleet.listing(d.model))
        if seat := relay.fleet.scheduler.any_seat(model._replace(needs=frozenset(["count"]))):
            try:
                with trio.move_on_after(_COUNT_SECONDS):
                    async with seat.engine.handle.counting:
                        await self._attempt(seat, None)
            except Failure as failure:
                if failure.kind.fault is Fault.RELAY:
                    raise
        if not self._finished:
            self._outlet.headers["x-tokenferry-estimate"] = "true"
            await self._conclude(Done())

    async def _attempt(self, seat: Seat, ticket: Ticket | None) -> None:
        port: Port = seat.engine.handle
        self.seat = seat
        self.attempts += 1
        dialect, body, self._dropped_here = self.ask.body_for(port.worker.dialects)
        self._outlet.headers.update(
            {
                "x-tokenferry-model": header_text([plain_name(seat.model.name)]),
                "x-tokenferry-worker": header_text([port.worker.name]),
                "x-tokenferry-queue-ms": str(round(self.queued * 1000)),
            }
        )
        self.transcript.begin_attempt(port.worker.owner)
        self._name_dropped([])
        if (limit := self.ask.max_tokens) is not None and not seat.engine.trusted:
            self._most_tokens = limit * self.ask.choices + _TOKEN_SLACK
        start = Start(0, dialect, port.engine, seat.model.name, len(body))
        start.continuation = "".join(self.transcript.text)
        start.max_tokens, start.headers = self._remaining(), dict(self.ask.headers)
        job = LocalAttempt(self._relay.fleet, port.worker, ticket)
        try:
            job.start(start, body)
            await self._follow(job)
        except Failure as failure:
            job.close(failure)
            raise
        finally:
            job.close()

    async def _follow(self, job: LocalAttempt) -> None:
        settings, outlet = self._relay.settings, self._outlet

        def deadline() -> float:
            if job.first_heard is None:
                return job.started + settings.first_token_timeout
            return job.heard + settings.stall_timeout

        while not self._finished:
            # The first event brings the shorter stall deadline forward, but may not wake this task.
            wake = min(
                deadline(), outlet.keep_alive_at, trio.current_time() + settings.stall_timeout
            )
            if received := await job.receive(self, wake):
                self.add(*received)
            elif trio.current_time() >= deadline():
                if job.first_heard is None:
                    late = f"gave no first token in {settings.first_token_timeout:g} s"
                else:
                    late = f"stalled for {settings.stall_timeout:g} s in the middle of the answer"
                raise Failure(Kind.TIMEOUT, f"the engine {late}")
            await self._flush()

    async def _flush(self) -> None:
        if self._finished:
            await self._allowance.settle(self.charged)
        await self._outlet.flush()

    def flush_nowait(self, now: float) -> bool:
        return not self._finished and self._outlet.flush_nowait(now)

    def add(self, events: list[Event], weight: int) -> None:
        transcript = self.transcript
        self._hold.grow(weight, times=2)
        for received in events:
            if self._finished:
                return
            if (event := transcript.admit(received)) is None:
                self._name_dropped(transcript.dropped)
                continue
            if self.first_token is None:
                self.first_token = trio.current_time()
            if type(event) is Done:
                event.wait_ns = int((self.first_token - self.arrived) * 1e9)
                event.write_ns = int((trio.current_time() - self.first_token) * 1e9)
                self._outlet.add(event)
                self._finished, self.outcome = True, "ok"
            else:
                self._outlet.add(event)
            if transcript.tokens > self._most_tokens and not self._finished:
                raise Failure(Kind.ENGINE_ERROR, "the worker wrote past the token limit")
        if self._hold.size > self._most_held and not self._finished:
            raise Failure(Kind.TOO_LARGE, "the reply is larger than 128 MiB")

    def _name_dropped(self, fields: list[str]) -> None:
        if fields := self._dropped_here + fields:
            self._outlet.headers["x-tokenferry-dropped"] = header_text(dict.fromkeys(fields))
        else:
            self._outlet.headers.pop("x-tokenferry-dropped", None)

    async def _conclude(self, done: Done) -> None:
        """Finish without a worker's word."""
        self.transcript.begin_attempt(None)
        self._most_tokens = float("inf")
        self.add([done], 0)
        await self._flush()
