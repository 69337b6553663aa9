"""One engine of a worker's: watching it come, change and go, and saying what it offers."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Final, NoReturn

import msgspec
import trio
from msgspec import structs

from tokenferry.link.frames import MAX_MODELS, MAX_SLOTS, EngineOffer
from tokenferry.runtime.addresses import Address
from tokenferry.runtime.wakeup import Wakeup
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import PREFILL, PREFILL_JSON, Model, plain_name
from tokenferry.worker.engines.base import Discovery, Engine
from tokenferry.worker.engines.detect import detect
from tokenferry.worker.engines.endpoint import Slow, Unreachable, open_client
from tokenferry.worker.notices import describe_model, say
from tokenferry.worker.settings import EngineSettings

_LOOK_SECONDS: Final = 5.0
_LOOK_SECONDS_WHILE_DOWN: Final = 1.0
#: Failing jobs ask for a look; this keeps a burst of them from becoming a burst of looks.
_LEAST_GAP: Final = 0.2
#: A busy engine may miss a question or two. One that misses this many is frozen.
_SLOW_LOOKS: Final = 3


class Station:
    def __init__(
        self, id: int, address: Address, settings: EngineSettings, *, expected: bool = True
    ) -> None:
        """`expected` is False for a usual port, where finding nothing is not worth a word."""
        self.id = id
        self.address = address
        self.settings = settings
        self.offer: EngineOffer | None = None
        self.on_change: Callable[[], object] = lambda: None
        #: Set once the first look is over, whatever it found.
        self.looked = trio.Event()
        self.look_again = Wakeup()
        #: By model, whether the engine continues a begun answer, once that has been probed.
        self.continues: dict[str, bool] = {}
        self.expected = expected
        #: It is known to be starting, so its absence is no news.
        self.quiet = False
        self._engine: Engine | None = None
        self._found: Discovery | None = None
        self._problem = ""
        # The relay grants slots. This only matters while two relays do, as one of them drains.
        self._slots = trio.CapacityLimiter(1)

    async def has_models(self) -> bool:
        """One look, without a word to anyone."""
        async with open_client(secure=self.address.secure) as client:
            try:
                return bool((await detect(client, self.address, self.settings))[1].models)
            except Unreachable:
                return False

    async def watch(self) -> NoReturn:
        slow_looks = 0
        async with open_client(secure=self.address.secure) as client:
            while True:
                try:
                    found = await self._engine.discover() if self._engine else None
                    if found is None:
                        self._engine, found = await detect(client, self.address, self.settings)
                        self.continues.clear()
                    slow_looks, self._problem, self._found = 0, "", found
                    self.publish()
                except Unreachable as problem:
                    slow_looks += 1
                    if not (
                        isinstance(problem, Slow) and self._engine and slow_looks < _SLOW_LOOKS
                    ):
                        self._withdraw(str(problem))
                self.looked.set()
                await trio.sleep(_LEAST_GAP)
                hurry = self._engine is None and self.expected
                with trio.move_on_after(_LOOK_SECONDS_WHILE_DOWN if hurry else _LOOK_SECONDS):
                    await self.look_again.wait()

    def _withdraw(self, problem: str) -> None:
        if problem != self._problem and ((self.expected and not self.quiet) or self._engine):
            say(f"No engine at {self.address.origin}: {problem}. Waiting for it.")
        self._engine, self._found, self._problem = None, None, problem
        if self.offer:
            self.offer = None
            self.on_change()

    def publish(self) -> None:
        if self._engine is None or self._found is None:
            return
        shared = (m for m in self._found.models if self._engine.shares(m.name))
        models = tuple(filter(None, map(self._as_offered, shared)))
        slots = self.settings.slots or min(max(self._found.slots, 1), MAX_SLOTS)
        before, offer = (
            self.offer,
            EngineOffer(self.id, self._engine.kind, slots, models[:MAX_MODELS]),
        )
        if offer == before:
            return
        self.offer, self._slots.total_tokens = offer, slots
        lines = list(map(describe_model, offer.models))
        if before is None or (slots, lines) != (
            before.slots,
            list(map(describe_model, before.models)),
        ):
            if len(models) > MAX_MODELS:
                lines.append(f"{len(models) - MAX_MODELS} more are left out; choose with --models")
            nothing = "no model matches --models" if self._found.models else "no models yet"
            heading = f"Sharing {offer.kind} at {self.address.origin}, {slots} at a time:"
            say("\n  ".join([heading, *(lines or [nothing])]))
        self.on_change()

    def _as_offered(self, model: Model) -> Model | None:
        abilities = model.abilities
        if not self.may_continue(model.name):
            abilities -= {PREFILL, PREFILL_JSON}
        context = min(filter(None, (self.settings.context, model.context)), default=None)
        try:  # one odd name must not cost the link
            fields = structs.asdict(structs.replace(model, abilities=abilities, context=context))
            return msgspec.convert(fields, Model)
        except msgspec.ValidationError:
            return None

    def may_continue(self, name: str) -> bool:
        return self.settings.prefill != "no" and self.continues.get(name, True)

    @contextlib.asynccontextmanager
    async def use(self, name: str, *, slot: bool) -> AsyncIterator[tuple[Engine, Model]]:
        """The engine, for one job on one of the models that it offers."""
        model = next((m for m in self.offer.models if m.name == name), None) if self.offer else None
        if model is None or (engine := self._engine) is None:
            raise Failure(Kind.DECLINED, f"the worker no longer shares {plain_name(name)!r}")
        async with self._slots if slot else contextlib.nullcontext():
            yield engine, model
