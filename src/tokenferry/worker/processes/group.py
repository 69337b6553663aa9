"""Engines that share a GPU, of which one runs at a time."""

import contextlib
from collections.abc import AsyncIterator, Callable

import trio


class Group:
    def __init__(self) -> None:
        self._lock = trio.Lock()  # first come, first served, so that no model starves
        self._nudge_holder: Callable[[], object] = lambda: None
        #: Engines that are waiting for their turn.
        self.rivals = 0

    @property
    def taken(self) -> bool:
        return self._lock.locked()

    @contextlib.asynccontextmanager
    async def turn(self, nudge: Callable[[], object]) -> AsyncIterator[None]:
        """Hold the GPU. `nudge` is called whenever another engine starts to wait for it."""
        self.rivals += 1
        self._nudge_holder()
        try:
            await self._lock.acquire()
        finally:
            self.rivals -= 1
        self._nudge_holder = nudge
        try:
            yield
        finally:
            self._lock.release()
