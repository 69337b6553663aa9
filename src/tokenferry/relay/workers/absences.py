"""Which models are only away, as against removed or never known.

SDKs retry a 503 and give up on a 404, so the difference decides whether a client outlasts a reboot.
"""

import time
from typing import Final, NoReturn

import trio
from msgspec import structs

from tokenferry.relay.store.base import Store, StoreError
from tokenferry.relay.store.records import Sighting
from tokenferry.relay.workers.fleet import Fleet, Worker
from tokenferry.runtime.logs import log
from tokenferry.turn.models import model_key

_SAVE_SECONDS: Final = 1.0
#: At a start, older sightings are deleted. It is the most that `model_away_hours` can be.
_KEPT_SECONDS: Final = 30 * 86400


def _sighting(key: str, worker: Worker, engine: int, left: float | None) -> Sighting:
    return Sighting(id=key, worker=worker.name, link=worker.id, engine=engine, left=left)


def _is_the_same(worker: Worker, last: Sighting) -> bool:
    """Two hosts may have one name, so only a worker that joined later counts as a restart."""
    restarted = last.worker == worker.name and worker.since >= (last.left or 0)
    return restarted or last.link == worker.id


class Absences:
    def __init__(self, store: Store, fleet: Fleet) -> None:
        self._store = store
        self._fleet = fleet
        self._sightings: dict[str, Sighting] = {}
        self._unsaved: set[str] = set()
        self._failing = False

    def since(self, key: str) -> float | None:
        """When a model's last trusted worker left, in Unix time. None unless it is away."""
        sighting = self._sightings.get(key)
        return sighting.left if sighting else None

    def models(self, since: float) -> dict[str, bool]:
        """By key, whether a trusted worker offers each model that one has since that Unix time."""
        lately = (s for s in self._sightings.values() if s.left is None or s.left > since)
        return {sighting.id: sighting.left is None for sighting in lately}

    def note(self, worker: Worker, gone: dict[str, int]) -> None:
        """A worker's offers have changed. `gone` has the models that it lost, and their engines."""
        if not worker.trusted:
            return
        for id, engine in worker.engines.items():
            for key in engine.seats:
                if key not in self._sightings or self.since(key):
                    self._set(key, _sighting(key, worker, id, None))
        for key, id in gone.items():
            if not self._is_offered(key):
                self._set(key, _sighting(key, worker, id, time.time()))
        if worker.offers:
            self._forget_removed(worker)

    def _forget_removed(self, worker: Worker) -> None:
        """A model has been removed if the engine that had it is here, and no longer lists it."""
        listed = {o.id: {model_key(model.name) for model in o.models} for o in worker.offers}
        for key, last in list(self._sightings.items()):
            unlisted = last.left and key not in listed.get(last.engine, [key])
            if unlisted and _is_the_same(worker, last):
                self._set(key, None)
                self._fleet.stop_expecting(key)

    def _is_offered(self, key: str) -> bool:
        return any(seat.engine.trusted for seat in self._fleet.seats(key))

    def _set(self, key: str, sighting: Sighting | None) -> None:
        self._unsaved.add(key)
        if sighting:
            self._sightings[key] = sighting
        else:
            self._sightings.pop(key, None)

    async def keep_saved(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        loaded = await self._load()
        task_status.started()
        while True:
            await trio.sleep(_SAVE_SECONDS)
            loaded = loaded or await self._load()
            await self.save()

    async def _load(self) -> bool:
        try:
            stored = await self._store.all(Sighting)
        except StoreError:
            return False
        now = time.time()
        for each in stored:
            if each.id in self._sightings or each.id in self._unsaved:
                continue
            if each.left is None:  # the relay was killed, so it could not note the time
                self._set(each.id, structs.replace(each, left=now))
            elif now - each.left > _KEPT_SECONDS:
                self._set(each.id, None)
            else:
                self._sightings[each.id] = each
        return True

    async def save(self) -> None:
        """What the store does not take is tried again later."""
        try:
            for key in list(self._unsaved):
                if sighting := self._sightings.get(key):
                    await self._store.put(sighting)
                else:
                    await self._store.delete(Sighting, key)
                if self._sightings.get(key) is sighting:
                    self._unsaved.discard(key)
            self._failing = False
        except StoreError as error:
            if not self._failing:
                log.error("when models were last seen cannot be saved", problem=str(error))
            self._failing = True
