"""Where a relay keeps its state, and who it shares that with."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import trio

from tokenferry.relay.access.meter import Meter
from tokenferry.relay.admin.orders import Order
from tokenferry.relay.admin.overview import Overview
from tokenferry.relay.settings import RelaySettings, StoreSettings
from tokenferry.relay.store.base import Store
from tokenferry.relay.store.sqlite import held_alone, open_sqlite
from tokenferry.relay.store.usage import day_of
from tokenferry.relay.workers.fleet import Worker

if TYPE_CHECKING:
    from tokenferry.relay.core import Relay


class Backend:
    """A relay on its own. The cluster overrides the rest."""

    def __init__(self, store: Store, meter: Meter, relay_id: str) -> None:
        self.relay_id = relay_id
        self.store = store
        self.meter = meter

    async def run(self, relay: Relay, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()

    def worker_changed(self, worker: Worker) -> None:
        """One of this relay's own workers has joined, changed its offers or left."""

    def begin_drain(self) -> None:
        pass

    async def idle(self) -> None:
        """Return once no other relay's request is running on this one's workers."""

    async def leave(self) -> None:
        """The relay has drained and stopped serving."""

    async def others(self) -> list[Overview]:
        return []

    async def pass_on(self, order: Order) -> bool:
        """Have the other relays carry out an order. Returns whether one could."""
        return False

    def problems(self) -> list[str]:
        return []


def open_store(settings: StoreSettings) -> contextlib.AbstractAsyncContextManager[Store]:
    if not settings.valkey:
        return open_sqlite(settings.data)
    # Imported here and below so that a relay on its own does not carry coredis in memory.
    from tokenferry.relay.cluster.store import open_valkey_store

    return open_valkey_store(settings.valkey)


@contextlib.asynccontextmanager
async def open_backend(settings: RelaySettings) -> AsyncIterator[Backend]:
    relay_id = secrets.token_hex(4)
    if settings.valkey:
        from tokenferry.relay.cluster.backend import Cluster
        from tokenferry.relay.cluster.store import open_valkey_store

        async with open_valkey_store(settings.valkey) as shared:
            yield Cluster(shared, relay_id)
    else:
        with held_alone(settings.data):
            async with open_sqlite(settings.data) as store:
                yield Backend(store, Meter(await store.spent(day_of(time.time()))), relay_id)
