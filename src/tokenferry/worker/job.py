"""One request, from the link to the engine and back."""

import re
from typing import Final

from tokenferry.dialects.engine_errors import NoSuchRoute, read_error_body
from tokenferry.dialects.ollama.request import is_load_only
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.table import DIALECTS, read_request
from tokenferry.dialects.wire import dumps
from tokenferry.link.frames import Start, engine_headers
from tokenferry.runtime.bodies import read_aside
from tokenferry.runtime.logs import describe, log
from tokenferry.turn.events import ArgumentsDelta, CallStart, Done, Dropped, Failed, Usage
from tokenferry.turn.failure import Failure, Fault, Kind, too_long, uncarried
from tokenferry.turn.models import THINKING, TOOLS, VISION, Model
from tokenferry.turn.request import Image, Request
from tokenferry.worker import prefill, streaming
from tokenferry.worker.engines.base import Engine, Incoming, Outgoing
from tokenferry.worker.engines.endpoint import Unreachable
from tokenferry.worker.poller import Poller
from tokenferry.worker.sender import Sender
from tokenferry.worker.station import Station

_ABOUT_THINKING: Final = re.compile(r"think|reasoning", re.IGNORECASE)


class Job:
    def __init__(self, start: Start, sender: Sender, station: Station, poller: Poller) -> None:
        self._start = start
        self._sender = sender
        self._station = station
        self._poller = poller
        self._can_think = True
        self._answering = False
        self._calls = 0

    async def run(self, body: bytes) -> None:
        """Ends the stream with `Done` or `Failed`, unless it is cancelled."""
        try:
            await self._serve(body)
        except Failure as failure:
            if failure.kind.fault is Fault.WORKER:
                self._station.look_again()
            if key := self._station.settings.engine_key:  # an engine's error may quote the request
                failure.message = failure.message.replace(key, "[engine key]")
            self._sender.put(Failed.of(failure))
        except Unreachable:
            self._station.look_again()
            self._sender.put(Failed(Kind.ENGINE_UNREACHABLE, "the worker cannot reach its engine"))
        except Exception as error:  # one request's trouble must not end the link
            log.error("a job failed unexpectedly", error=describe(error))
            self._sender.put(Failed(Kind.ENGINE_ERROR, "the worker failed unexpectedly"))
        await self._sender.drain()

    async def _serve(self, body: bytes) -> None:
        incoming = await self._read(body)
        slot = incoming.request.operation != "count"
        async with self._station.use(self._start.model, slot=slot) as (engine, model):
            # An engine's refusal may show a better way to ask. Asking changed the body: read it
            # anew.
            while True:
                try:
                    await self._ask(engine, model, incoming)
                    return
                except _AskAgain:
                    incoming = await self._read(body)

    async def _read(self, body: bytes) -> Incoming:
        if (dialect := DIALECTS.get(self._start.dialect)) is None:
            raise Failure(Kind.UNSUPPORTED, f"this worker does not read {self._start.dialect}")
        fields, request = await read_aside(body, read_request, dialect, body)
        if request.fetches and not self._station.settings.allow_urls:
            reason = "this worker fetches no URL and opens no file; send the data inline, as base64"
            raise uncarried(request.fetches[0], reason)
        return Incoming(dialect, fields, request, self._start.continuation)

    async def _ask(self, engine: Engine, model: Model, incoming: Incoming) -> None:
        request = incoming.request
        request.model = model.name
        request.max_tokens = self._start.max_tokens or request.max_tokens
        if is_load_only(request) and incoming.dialect.name not in model.abilities:
            self._sender.put(Done())  # only Ollama loads on request
            return
        if request.operation == "count" and (tokens := await engine.count(request)) is not None:
            self._sender.put(Done(usage=Usage(tokens)))
            return
        _check_abilities(request, model)
        if request.thinking and not (self._can_think and THINKING in model.abilities):
            request.dropped += ["thinking"] if request.thinking.enabled else []
            request.thinking = None
        if incoming.continuation:
            request.continue_from(incoming.continuation)
        await self._check_prefill(engine, request)

        outgoing = engine.prepare(incoming)
        if request.dropped:
            self._sender.put(Dropped([name[:256] for name in dict.fromkeys(request.dropped)][:64]))
        try:
            await self._call(engine, outgoing, cold=not model.loaded)
        except Failure as failure:
            raise self._explain(failure, engine, model, outgoing) from None

    async def _check_prefill(self, engine: Engine, request: Request) -> None:
        continuing, name = bool(self._start.continuation), self._start.model
        if request.operation != "generate" or request.prefill is None:
            return
        if continuing or engine.renders_prompts:
            able = await prefill.continues(self._station, engine, name, request.model)
        else:  # a probe would cost tokens, and the client asked for this itself
            able = self._station.may_continue(name)
        if able:
            return
        if continuing:
            raise Failure(
                Kind.DECLINED, "the worker was lost, and no other can continue the answer"
            )
        if request.must_continue:
            reason = "this model's chat template does not continue a closing assistant message"
            raise uncarried("messages", reason)
        request.dropped.append("prefill")

    async def _call(self, engine: Engine, outgoing: Outgoing, *, cold: bool) -> None:
        reader, sender, endpoint = outgoing.reader, self._sender, engine.endpoint
        headers = endpoint.headers | engine_headers(self._start.headers.get)

        def take(data: bytes) -> bool:
            try:
                reader.feed(data)
            finally:
                self._forward(reader)
            return sender.has_room and not reader.finished

        async with streaming.post(
            self._poller, endpoint.address, outgoing.path, headers, dumps(outgoing.body)
        ) as response:
            outgoing.body = None
            if cold:  # it has loaded this model by now, and perhaps unloaded another
                self._station.look_again()
            if response.status != 200:
                raise read_error_body(response.status, await response.read_small())
            self._answering = True
            if response.is_json:
                reader.expect_whole()
            await response.pump(take)
            while not (reader.finished or response.ended):
                await sender.drain()
                await response.pump(take)
            if not reader.finished:
                try:
                    reader.end()
                except Failure:
                    if response.broken:
                        raise Failure(Kind.ENGINE_DIED, "the engine broke off its answer") from None
                    raise
                finally:
                    self._forward(reader)

    def _forward(self, reader: Reader) -> None:
        single = reader.request.parallel_calls is False and reader.request.choices == 1
        for event in reader.events:
            if single:  # not every engine has the setting, or obeys it
                self._calls += type(event) is CallStart
                if self._calls > 1 and isinstance(event, CallStart | ArgumentsDelta):
                    continue
            self._sender.put(event)
        reader.events.clear()

    def _explain(
        self, failure: Failure, engine: Engine, model: Model, outgoing: Outgoing
    ) -> Exception:
        request = outgoing.reader.request
        if isinstance(failure, NoSuchRoute) and engine.learn_missing(outgoing.dialect):
            return _AskAgain()
        if failure.kind is Kind.BAD_REQUEST:
            asked = self._can_think and request.thinking and not self._answering
            if asked and _ABOUT_THINKING.search(failure.message):
                self._can_think = False
                return _AskAgain()
            if self._start.continuation:  # the client's own request was fine
                return Failure(Kind.ENGINE_ERROR, f"cannot continue the answer: {failure.message}")
        if failure.kind is Kind.CONTEXT_LENGTH and engine.context_can_grow(model):
            advice = "; the worker's owner can raise the limit with --context"
            return too_long(None, model.context, advice)
        return failure


def _check_abilities(request: Request, model: Model) -> None:
    """The relay may have gone by an older offer, and engines ignore what their model lacks."""
    if request.operation != "generate":
        return
    if TOOLS not in model.abilities and request.offered_tools():
        raise uncarried("tools", "the model does not support them")
    if VISION not in model.abilities and any(type(part) is Image for part in request.parts()):
        raise uncarried("images", "the model does not support them")


class _AskAgain(Exception):
    pass
