"""One job on an uberlama socket."""

from typing import Final

import trio
from msgspec import structs

from tokenferry.dialects.reader import Reader
from tokenferry.dialects.table import DIALECTS, read_request
from tokenferry.link.credit import WINDOW, divide, weight
from tokenferry.link.frames import Start
from tokenferry.relay.workers.fleet import Job
from tokenferry.relay.workers.uberlama.calls import Call, prepare
from tokenferry.relay.workers.uberlama.channel import Channel
from tokenferry.relay.workers.uberlama.inventory import Inventory
from tokenferry.runtime.bodies import read_aside
from tokenferry.runtime.wakeup import Wakeup
from tokenferry.turn.events import ArgumentsDelta, CallStart, Done, Dropped, Event, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.measure import measure
from tokenferry.turn.models import VISION
from tokenferry.turn.request import Json, Request

#: Before aiohttp 3.14, a reply's line of about 128 KiB closes the socket.
_SAFE_LINE: Final = 100_000
_NO_REASON: Final = (
    "Ollama refused the request, and an uberlama worker does not pass on why; the prompt may be "
    "too long for the model's context, or the model may have failed to load"
)


class Abandoned(Exception):
    """The relay no longer wants the answer."""


class UberlamaJob:
    def __init__(self, job: Job, start: Start, body: bytes) -> None:
        self.job = job
        self.start = start
        self._body = body
        self._credit = WINDOW
        self._abandoned = False
        self._calls = 0
        self._changed = Wakeup()

    def credit(self, amount: int) -> None:
        self._credit += amount
        self._changed()

    def abandon(self) -> None:
        self._abandoned, self._body = True, b""
        self._changed()

    async def deliver(self, event: Event) -> None:
        """While this waits for credit the socket goes unread, which holds the engine back."""
        for piece in divide(event) if weight(event) > WINDOW // 4 else (event,):
            while self._credit <= 0 and not self._abandoned:
                await self._changed.wait()
            self._check_wanted()
            self._credit -= weight(piece)
            self.job.take([piece], trio.current_time())
            self.job.flush()

    async def run(self, channel: Channel, inventory: Inventory) -> None:
        """Deliver the answer, or raise `Failure` or `Abandoned`. The channel may then be busy."""
        self._check_wanted()
        own, name = DIALECTS[self.start.dialect], self.start.model
        fields, request = await read_aside(self._body, read_request, own, self._body)
        needs = measure(request).needs

        async def check_abilities() -> None:
            if name not in inventory.described and (description := await channel.describe(name)):
                inventory.learn(name, description)
            if lacking := needs - inventory.models[name].abilities:
                message = f"the model {name!r} lacks an ability: {', '.join(sorted(lacking))}"
                raise Failure(Kind.UNSUPPORTED, message)

        # Ollama ignores an image that a model cannot see, and refuses a wish that it think.
        if VISION in needs or request.thinking:
            await check_abilities()
        call = prepare(own, fields, request, self.start, inventory.models[name])
        if names := list(dict.fromkeys(request.dropped)):
            await self.deliver(Dropped([each[:256] for each in names[:64]]))
        serve = self._embed if request.operation == "embed" else self._generate
        if not await serve(channel, call, request):
            await check_abilities()
            raise Failure(Kind.ENGINE_ERROR, _NO_REASON)

    async def _generate(self, channel: Channel, call: Call, request: Request) -> bool:
        """Returns whether anything came. So does `_embed`."""
        reader = call.route.reader(request)
        if not (payload := await self._ask(channel, call, call.body)):
            return False
        while payload:
            self._check_wanted()
            reader.feed(payload + b"\n")
            await self._pass_on(reader)
            payload = await channel.next()
        reader.end()
        return True

    async def _embed(self, channel: Channel, call: Call, request: Request) -> bool:
        """A batch's reply is one line, so the first vector is measured to size the batches."""
        done, size, tokens = 0, 1, 0
        while True:
            inputs = request.inputs[done : done + size]
            body = call.body | {"input": inputs} if len(request.inputs) > 1 else call.body
            if not (payload := await self._ask(channel, call, body)):
                return False
            reader = call.route.reader(structs.replace(request, inputs=inputs))
            reader.feed(payload)
            reader.end()
            if isinstance(last := reader.events.pop(), Done) and last.usage:
                tokens += last.usage.input
            await self._pass_on(reader)
            if (done := done + size) >= len(request.inputs):
                await self.deliver(Done(usage=Usage(tokens) if tokens else None))
                return True
            size = max(_SAFE_LINE * size // len(payload), 1)

    async def _ask(self, channel: Channel, call: Call, body: Json) -> bytes | None:
        self._check_wanted()
        await channel.send(call.route.path, body)
        return await channel.next()

    async def _pass_on(self, reader: Reader) -> None:
        for event in reader.events:
            if isinstance(event, CallStart | ArgumentsDelta):
                self._calls += isinstance(event, CallStart)
                if self._calls > 1 and reader.request.parallel_calls is False:
                    continue  # Ollama has no such setting
            await self.deliver(event)
        reader.events.clear()

    def _check_wanted(self) -> None:
        if self._abandoned:
            raise Abandoned
