"""One request, from its place in the queue to its last byte: `Attempts` decides, and this acts."""

import math
from collections.abc import Mapping
from typing import Final

import trio

from tokenferry.link.frames import Start
from tokenferry.pipeline import attempts as flow
from tokenferry.pipeline.operation import Billed
from tokenferry.pipeline.request import ClientRequest
from tokenferry.pipeline.transcript import Transcript
from tokenferry.relay.access.meter import Allowance
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.replies import ClientReply, header_text
from tokenferry.relay.requests.waiting import SlotWait
from tokenferry.relay.settings import MIB
from tokenferry.relay.usage.history import Progress
from tokenferry.relay.workers.attempt import LocalAttempt
from tokenferry.relay.workers.fleet import handle_of
from tokenferry.relay.workers.routing import Router
from tokenferry.turn.events import Done, Event, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import plain_name

#: For the meter to settle, and as long again for an error to reach a client that is not reading.
_PARTING_SECONDS: Final = 5.0


class RequestHandler:
    """Leaving `run`, for any reason, cancels the attempt and frees the slot."""

    def __init__(
        self,
        request: ClientRequest,
        reply: ClientReply,
        allowance: Allowance,
        hold: Hold,
        router: Router,
    ) -> None:
        settings = router.settings
        self.request = request
        self.caller = allowance.caller
        self.machine = flow.Attempts(
            request, settings.attempts, settings.first_token_timeout, settings.stall_timeout
        )
        self.slot = SlotWait(request, router)
        self.arrived = trio.current_time()
        #: Seconds from its arrival.
        self.first_token: float | None = None
        self.outcome = "hung_up"
        #: The names of the model and the worker that it runs on, or last ran on.
        self.model = self.worker = ""
        self._reply = reply
        self._allowance = allowance
        self._hold, self._body_held = hold, hold.size
        self._most_held = hold.size + request.operation.max_reply
        self._router = router
        self._stall_timeout = settings.stall_timeout
        self._token_ceiling = math.inf
        self._finished = False
        self._scope = trio.CancelScope()
        self._stopped: Failure | None = None
        if limit := settings.max_duration:
            self._scope.deadline = self.arrived + limit
            self._stopped = Failure(Kind.OVERTIME, f"the relay ends any request after {limit} s")

    @property
    def transcript(self) -> Transcript:
        return self.machine.transcript

    @property
    def attempts(self) -> int:
        return self.machine.count

    @property
    def progress(self) -> Progress:
        return self.request.id, self.first_token, self.transcript.tokens

    @property
    def usage(self) -> Usage:
        """The engine's own count if it finished, else what the relay saw of the work."""
        billed = self.request.operation.billed
        if billed is Billed.NOTHING or not self.machine.count:
            return Usage()
        began = self.first_token is not None or self.outcome == "hung_up"
        seen = Usage(self.request.measure.tokens * began, self.transcript.tokens)
        usage = self.transcript.usage or seen
        return Usage(usage.input, cached=usage.cached) if billed is Billed.INPUT else usage

    @property
    def charged(self) -> int:
        usage = self.usage
        return usage.input + usage.output

    def stop(self, failure: Failure | None) -> None:
        """End the request from another task, with an error in its client's dialect."""
        self._stopped = failure
        self._scope.cancel()

    def cut_short(self) -> None:
        """End the answer where it is, as a finished one, because its client asks for that."""
        self.stop(None)

    async def run(self) -> None:
        """Raises `Failure` if that can still be sent as a response of its own."""
        self._reply.headers["x-request-id"] = self.request.id
        try:
            with self._scope:
                if not self._scope.cancel_called:
                    demands = self._router.demands(self.request, self.caller)
                    await self._drive(flow.Arrived(demands))
            if self._stopped and not self._finished:
                raise self._stopped
            await self._drive(flow.CutShort())  # which does nothing if it has finished
            await self._reply.flush()
        except Failure as failure:
            self.outcome = failure.kind.value
            with trio.move_on_after(_PARTING_SECONDS):
                await self._allowance.settle(self.charged)
            with trio.move_on_after(_PARTING_SECONDS):
                await self._reply.fail(failure)
            failure.__traceback__ = None  # or it and this handler would keep each other alive
        except Exception:
            self.outcome = Kind.INTERNAL.value
            raise
        finally:
            self.machine.step(flow.Ended(), trio.current_time())

    async def _drive(self, event: flow.Input) -> None:
        try:
            while (action := self.machine.step(event, trio.current_time())) is not None:
                if isinstance(action, flow.Fail):
                    raise action.failure
                try:
                    match action:
                        case flow.Queue():
                            event = await self._find_seat(action)
                        case flow.Send() if seconds := self.request.operation.slotless_seconds:
                            return await self._send_slotless(action, seconds)
                        case flow.Send():
                            return await self._send(action)
                        case flow.Conclude():
                            return await self._conclude(action)
                except Failure as failure:
                    event = flow.Broke(failure.with_traceback(None), self._reply.begun)
        finally:
            self.slot.release()

    async def _find_seat(self, queue: flow.Queue) -> flow.Granted:
        if queue.start_over:
            self._reply.restart()
            self._hold.shrink_to(self._body_held)
        if self.request.operation.slotless_seconds:
            return flow.Granted(*self._router.any_seat(self.request, self.caller))
        ticket = await self.slot.wait(queue, self.caller, self._reply)
        assert ticket.seat is not None
        needs_trust = self._router.needs_trust(ticket.seat.key, self.request, self.caller)
        return flow.Granted(ticket.seat, ticket.demand, needs_trust)

    async def _send_slotless(self, send: flow.Send, seconds: float) -> None:
        with trio.move_on_after(seconds):
            async with handle_of(send.seat.engine).slotless:
                await self._send(send)
        if not self._finished:
            raise Failure(Kind.TIMEOUT, f"the engine did not answer in {seconds:g} s")

    async def _send(self, send: flow.Send) -> None:
        engine, model, reply = handle_of(send.seat.engine), send.seat.model.name, self._reply
        self.model, self.worker = plain_name(model), engine.worker.name
        dialect, body, self._dropped_here = self.request.body_for(engine.worker.dialects)
        reply.headers["x-tokenferry-model"] = header_text([self.model])
        reply.headers["x-tokenferry-worker"] = header_text([self.worker])
        self._name_dropped([])
        reply.headers["x-tokenferry-queue-ms"] = str(round(self.slot.seconds * 1000))
        self.transcript.begin_attempt(engine.worker.owner)
        self._token_ceiling = send.token_ceiling
        start = Start(0, dialect, engine.id, model, len(body), send.continuation, send.max_tokens)
        start.headers = self.request.engine_headers
        attempt = LocalAttempt(self._router.fleet, engine.worker, self.slot.ticket)
        try:
            attempt.start(start, body)
            await self._follow(attempt)
        except Failure as failure:
            attempt.close(failure)
            raise
        finally:
            attempt.close()

    async def _follow(self, attempt: LocalAttempt) -> None:
        while not self._finished:
            # A first event that is written through shortens the deadline, and wakes nobody.
            soon = min(self._reply.keep_alive_at, trio.current_time() + self._stall_timeout)
            wake = min(self.machine.deadline(attempt.last_heard), soon)
            if received := await attempt.receive(self, wake):
                self.add(*received)
            elif trio.current_time() >= self.machine.deadline(attempt.last_heard):
                raise self.machine.timeout(attempt.last_heard)
            await self._flush()

    async def _conclude(self, conclude: flow.Conclude) -> None:
        if conclude.estimate:
            self._reply.headers["x-tokenferry-estimate"] = "true"
        self.transcript.begin_attempt(None)
        self.add([conclude.done], 0)
        await self._flush()

    async def _flush(self) -> None:
        if self._finished:
            await self._allowance.settle(self.charged)
        await self._reply.flush()

    def _name_dropped(self, by_worker: list[str]) -> None:
        self._reply.headers.pop("x-tokenferry-dropped", None)
        if fields := dict.fromkeys(self._dropped_here + by_worker):
            self._reply.headers["x-tokenferry-dropped"] = header_text(fields)

    def flush_nowait(self, now: float) -> bool:
        return not self._finished and self._reply.flush_nowait(now)

    def add(self, events: list[Event], weight: int) -> None:
        """The token path. The link's reader calls it, while this request's task is waiting."""
        transcript = self.machine.transcript
        self._hold.grow(weight, times=2)
        for received in events:
            if self._finished:
                return
            if (event := transcript.admit(received)) is None:
                self._name_dropped(transcript.dropped)
                continue
            if self.first_token is None:
                self.first_token = trio.current_time() - self.arrived
            if type(event) is Done:
                now = trio.current_time()
                event.wait_ns = int(self.first_token * 1e9)
                event.write_ns = int((now - self.arrived - self.first_token) * 1e9)
                self._reply.add(event)
                self._finished, self.outcome = True, "ok"
                self.machine.step(flow.Ended(), now)
                return
            self._reply.add(event)
            if transcript.tokens > self._token_ceiling:
                raise Failure(Kind.ENGINE_ERROR, "the worker wrote past the token limit")
        if self._hold.size > self._most_held:
            most = self.request.operation.max_reply // MIB
            raise Failure(Kind.TOO_LARGE, f"the reply is larger than {most} MiB")


#: By their requests' ids.
Handlers = Mapping[str, RequestHandler]
