"""The workers that have left: when they were last seen, and why they went.

A killed relay can note nothing, so a worker is stored when it joins, and its relay stores a pulse.
A worker that is stored as linked, and is nowhere in the fleet, went with its relay at that pulse.

Relays share the records, and the last write wins. So that a worker which moves between them ends up
right, each relay stores its own workers again whenever it reads that they have left.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Collection
from typing import Final, NoReturn

import trio
from msgspec import json, structs

from tokenferry.relay.store.base import Store, StoreError
from tokenferry.relay.store.records import Pulse, Visit
from tokenferry.relay.workers.fleet import Fleet, Worker
from tokenferry.runtime.logs import log
from tokenferry.turn.models import plain_name

#: Each kind has a bound of its own, so that no stranger can push a trusted worker out.
MOST_TRUSTED: Final = 1000
MOST_UNTRUSTED: Final = 200
#: Of the untrusted, from one key or address.
MOST_PER_CALLER: Final = 10
_KEPT_SECONDS: Final = 30 * 86400
_MODELS_KEPT: Final = 32
_SYNC_SECONDS: Final = 2.0
#: Any write makes every relay read its keys again, so a pulse is rare.
_PULSE_SECONDS: Final = 60.0
_RELAY_LOST: Final = "its relay was killed or cut off"


def _identity(worker: Worker, *, trusted: bool) -> str:
    """The same for each link of one worker. A trusted one may change its key or its address."""
    who = worker.owner or ("" if trusted or not worker.caller else worker.caller.id)
    return hashlib.sha256(json.encode([worker.name, who])).hexdigest()[:12]


class Departures:
    def __init__(self, store: Store, fleet: Fleet, relay_id: str) -> None:
        self._store = store
        self._fleet = fleet
        self._relay_id = relay_id
        #: As stored, with this relay's changes since.
        self._visits: dict[str, Visit] = {}
        self._unsaved: set[str] = set()
        #: By the links that this relay holds.
        self._linked: dict[str, Visit] = {}
        self._pulses: dict[str, float] = {}
        self._revision: object = None
        self._syncing = trio.Lock()
        self._failing = self._closed = False

    def note(self, worker: Worker) -> None:
        """A worker has joined, changed its offers or left."""
        if worker.remote or worker.caller is None or self._closed:
            return
        known = self._linked.get(worker.id)
        if worker.id not in self._fleet.workers:
            self._leave(worker.id, worker.why_left)
            return
        # One that is stopping offers nothing, and it is what it offered before that will be missed.
        models = [plain_name(name) for name in worker.model_names[:_MODELS_KEPT]]
        if known and (not models or models == known.models):
            return
        former = self._visits.get(_identity(worker, trusted=not worker.trusted))
        if former and former.caller == worker.caller.id and former.trusted != worker.trusted:
            self._set(former.id, None)
        self._linked[worker.id] = visit = Visit(
            id=known.id if known else _identity(worker, trusted=worker.trusted),
            name=worker.name,
            caller=worker.caller.id,
            owner=worker.owner,
            trusted=worker.trusted,
            gpus=worker.gpus,
            models=models,
            relay=self._relay_id,
            link=worker.id,
            last_seen=time.time(),
        )
        self._set(visit.id, visit)

    def _leave(self, link: str, why: str) -> None:
        if visit := self._linked.pop(link, None):
            left = structs.replace(visit, last_seen=time.time(), why=why or "the connection closed")
            self._set(visit.id, left)

    def _set(self, id: str, visit: Visit | None) -> None:
        self._unsaved.add(id)
        if visit:
            self._visits[id] = visit
        else:
            self._visits.pop(id, None)

    def listed(self, live_relays: Collection[str] = ()) -> list[Visit]:
        """The latest first. `live_relays` are left to say for themselves why a worker went."""
        workers = self._fleet.workers
        here = {visit.id for visit in self._linked.values()}
        named = (w for w in workers.values() if w.remote and (w.trusted or w.owner))
        here |= {_identity(worker, trusted=worker.trusted) for worker in named}
        gone = []
        for visit in self._visits.values():
            if visit.id in here or (visit.link in workers and not visit.why):
                continue
            if visit.why:
                gone.append(visit)
            elif visit.relay not in live_relays:
                last_seen = max(visit.last_seen, self._pulses.get(visit.relay, 0))
                gone.append(structs.replace(visit, last_seen=last_seen, why=_RELAY_LOST))
        return sorted(gone, key=lambda visit: -visit.last_seen)

    async def forget(self, id: str) -> bool:
        """Returns whether such a worker had left. Raises `StoreError`."""
        await self._sync()
        if found := any(visit.id == id for visit in self.listed()):
            self._set(id, None)
            await self._sync()
        return found

    async def keep_saved(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        await self.save()
        task_status.started()
        while True:
            await trio.sleep(_SYNC_SECONDS)
            await self.save()

    def close(self) -> None:
        """The relay is stopping, and its workers go with it."""
        self._closed = True
        for link in list(self._linked):
            self._leave(link, "its relay was stopped or restarted")

    async def save(self) -> None:
        """What the store does not take is tried again later."""
        try:
            await self._sync()
            self._failing = False
        except StoreError as error:
            if not self._failing:
                log.error("when workers were last seen cannot be saved", problem=str(error))
            self._failing = True
            self._prune()

    async def _sync(self) -> None:
        async with self._syncing:
            if (revision := await self._store.revision()) != self._revision or self._unsaved:
                await self._read()
                self._revision = revision
                self._restate_own()
                self._prune()
            await self._write()

    async def _read(self) -> None:
        self._pulses = {pulse.id: pulse.time for pulse in await self._store.all(Pulse)}
        stored = {v.id: v for v in await self._store.all(Visit)}
        stored = {id: visit for id, visit in stored.items() if id not in self._unsaved}
        self._visits = stored | {id: v for id, v in self._visits.items() if id in self._unsaved}

    def _restate_own(self) -> None:
        for id, own in {visit.id: visit for visit in self._linked.values()}.items():
            stored = self._visits.get(id)
            # Two relays that each have a worker of this name must not take turns for ever.
            settled = stored and not stored.why and self._is_live(stored.relay)
            if not settled:
                self._set(id, own)

    def _is_live(self, relay: str) -> bool:
        fresh = time.time() - self._pulses.get(relay, 0) < 2 * _PULSE_SECONDS
        return fresh or relay == self._relay_id

    def _prune(self) -> None:
        kinds: Counter[bool] = Counter()
        callers: Counter[str] = Counter()
        for visit in self.listed():
            most = MOST_TRUSTED if visit.trusted else MOST_UNTRUSTED
            callers[visit.caller] += not visit.trusted
            crowded = not visit.trusted and callers[visit.caller] > MOST_PER_CALLER
            old = time.time() - visit.last_seen > _KEPT_SECONDS
            if crowded or old or kinds[visit.trusted] >= most:
                self._set(visit.id, None)
            else:
                kinds[visit.trusted] += 1

    async def _write(self) -> None:
        now = time.time()
        if self._linked and now - self._pulses.get(self._relay_id, 0) >= _PULSE_SECONDS:
            await self._store.put(Pulse(id=self._relay_id, time=now))
            self._pulses[self._relay_id] = now
        for id in list(self._unsaved):
            if visit := self._visits.get(id):
                await self._store.put(visit)
            else:
                await self._store.delete(Visit, id)
            if self._visits.get(id) is visit:
                self._unsaved.discard(id)
        needed = {visit.relay for visit in self._visits.values() if not visit.why}
        for relay in self._pulses.keys() - needed:
            if not self._is_live(relay):
                await self._store.delete(Pulse, relay)
                del self._pulses[relay]
