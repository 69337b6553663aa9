"""One batch on the relay that holds its lock, from wherever it had got to until it ends."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Final, NamedTuple, NoReturn

import trio

from tokenferry.dialects.batches.lines import Line
from tokenferry.relay.access.authenticator import Authenticator
from tokenferry.relay.batches.disk import on_disk
from tokenferry.relay.batches.folder import Folder
from tokenferry.relay.batches.inputs import BatchInput, check
from tokenferry.relay.batches.journal import Journal
from tokenferry.relay.batches.line import LineRunner
from tokenferry.relay.batches.pacing import Pacer
from tokenferry.relay.batches.records import BatchRecord, Outcome
from tokenferry.relay.batches.shapes import unanswered_line
from tokenferry.relay.requests.registry import RequestRegistry
from tokenferry.relay.settings import MIB
from tokenferry.relay.store.base import Store, StoreError
from tokenferry.relay.store.usage import day_of
from tokenferry.relay.workers.routing import Router
from tokenferry.runtime.logs import log
from tokenferry.turn.failure import Failure

#: Also how much finished work a crash can lose, to be done again.
_SAVE_SECONDS: Final = 0.2
_RETRY_SECONDS: Final = 1.0
_PARTING_SECONDS: Final = 3.0
#: The key's use of the disk is measured again after this much output, since others add to it.
_MEASURE_BYTES: Final = 4 * MIB
_OVER_QUOTA: Final = "the key's files fill its disk quota; delete some"


class Parts(NamedTuple):
    """What a batch uses of the relay."""

    folder: Folder
    requests: RequestRegistry
    router: Router
    authenticator: Authenticator
    store: Store


class BatchRun:
    def __init__(self, key: str, id: str, parts: Parts, pacer: Pacer) -> None:
        #: Why nothing can be saved just now.
        self.trouble: str | None = None
        self._key, self._id, self._parts, self._pacer = key, id, parts, pacer
        self._place = parts.folder.place(key, id)
        self._working = trio.CancelScope()
        self._cancelled: float | None = None
        self._over_quota = False
        self._measure_at = 0
        self._saved = trio.Event()

    def cancel(self) -> None:
        self._cancelled = self._cancelled or time.time()
        self._working.cancel()

    async def run(self) -> None:
        """If this is cancelled, or raises, any relay can take the batch up again."""
        folder = self._parts.folder
        if (record := await on_disk(folder.load, BatchRecord, self._key, self._id)) is None:
            return
        if record.cancelled:
            self._cancelled = record.cancelled
            self.cancel()
        if not (record.started or record.problems):
            record = await check(record, self._place, self._parts.router.settings)
            record.started = None if record.problems else time.time()
            if record.started:
                await on_disk(folder.save, record)
        self._journal = journal = await on_disk(Journal, record, folder, self._parts.store)
        try:
            await self._pay_arrears()
            if record.done < record.total:
                await self._complete(await on_disk(BatchInput, record, self._place))
            await on_disk(journal.finish)
            log.info("batch ended", batch=self._id, status=journal.record.status)
        finally:
            # A drain keeps the results that are here, rather than leave their lines to run again.
            with (
                trio.move_on_after(_PARTING_SECONDS, shield=True),
                contextlib.suppress(Failure, StoreError),
            ):
                if not journal.record.ended:
                    await journal.save()
            journal.abandon()

    async def _pay_arrears(self) -> None:
        """A crash may have left a bill, which the day's quotas must then count too."""
        if self._journal.unpaid:
            await self._journal.save()
            day = day_of(time.time())
            self._parts.requests.meter.catch_up(day, await self._parts.store.spent(day))

    async def _complete(self, source: BatchInput) -> None:
        journal = self._journal
        try:
            caller = await self._parts.authenticator.caller_with(self._key)
        except Failure:
            self.cancel()
        else:
            requests, router = self._parts.requests, self._parts.router
            await self._work(source, LineRunner(journal, caller, requests, router, self._pacer))
        journal.changes["cancelled"] = self._cancelled
        outcome = Outcome.CANCELED if self._cancelled else Outcome.EXPIRED
        for numbers in (await on_disk(source.lines_left, journal.done)).values():
            async for number, line in _Lines(source, numbers):
                result = unanswered_line(journal.record, line.custom_id, outcome)
                journal.add(number, outcome, result)
                if journal.full:
                    await self._save()
        await self._save()

    async def _work(self, source: BatchInput, runner: LineRunner) -> None:
        """Until each line has a result, or the batch is cancelled or out of time."""
        left = await on_disk(source.lines_left, self._journal.done)
        self._review(runner)
        await self._measure_disk()
        with self._working:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_saving)
                nursery.start_soon(self._keep_reviewing, runner)
                async with trio.open_nursery() as lanes:
                    for model, numbers in left.items():
                        lanes.start_soon(self._feed, runner, model, _Lines(source, numbers))
                nursery.cancel_scope.cancel()

    async def _feed(
        self, runner: LineRunner, model: str, lines: AsyncIterator[tuple[int, Line]]
    ) -> None:
        """Each model has its own, so that one which is away holds up no other."""

        async def run_line(number: int, line: Line) -> None:
            try:
                await runner.run(number, line, model)
            finally:
                self._pacer.leave(model, len(line.body))

        async with trio.open_nursery() as nursery:
            async for number, line in lines:
                while self.trouble or self._over_quota or self._journal.full:
                    await self._saved.wait()
                await self._pacer.enter(model, len(line.body), runner.caller)
                nursery.start_soon(run_line, number, line)

    async def _keep_reviewing(self, runner: LineRunner) -> NoReturn:
        while True:
            await trio.sleep(_SAVE_SECONDS)
            self._review(runner)

    def _review(self, runner: LineRunner) -> None:
        try:
            runner.caller = self._parts.authenticator.renew(runner.caller)
        except Failure:
            self.cancel()
        if time.time() >= self._journal.record.deadline:
            self._working.cancel()
        runner.note_models()
        self._journal.changes["waiting"] = _OVER_QUOTA if self._over_quota else runner.waiting

    async def _keep_saving(self) -> NoReturn:
        while True:
            await self._save()
            await self._measure_disk()
            self._saved.set()
            self._saved = trio.Event()
            await trio.sleep(_RETRY_SECONDS if self._over_quota else _SAVE_SECONDS)

    async def _save(self) -> None:
        """However long it takes. Meanwhile results wait in memory, and no line starts."""
        while True:
            try:
                await self._journal.save()
            except (Failure, StoreError) as error:
                trouble = error.message if isinstance(error, Failure) else "usage cannot be saved"
                if trouble != self.trouble:
                    log.error("a batch is held up", batch=self._id, problem=trouble)
                self.trouble = trouble
                await trio.sleep(_RETRY_SECONDS)
            else:
                self.trouble = None
                return

    async def _measure_disk(self) -> None:
        written = self._journal.record.output_size + self._journal.record.errors_size
        if written >= self._measure_at:
            quota = int(self._parts.router.settings.files_mb_per_key * MIB)
            room = quota - await on_disk(self._parts.folder.used, self._key)
            self._over_quota, self._measure_at = room <= 0, written + min(room, _MEASURE_BYTES)


class _Lines:
    """A batch's lines with their places, fetched a few at a time."""

    def __init__(self, source: BatchInput, numbers: Sequence[int]) -> None:
        self._source, self._numbers = source, numbers
        self._fetched = 0
        self._ahead: list[tuple[int, Line]] = []

    def __aiter__(self) -> "_Lines":
        return self

    async def __anext__(self) -> tuple[int, Line]:
        if not self._ahead:
            self._ahead = await on_disk(self._source.read_some, self._numbers, self._fetched)
            self._fetched += len(self._ahead)
        if not self._ahead:
            raise StopAsyncIteration
        return self._ahead.pop(0)
