"""A relay's files and batches."""

import trio

from tokenferry.relay.access.authenticator import Authenticator
from tokenferry.relay.requests.registry import RequestRegistry
from tokenferry.relay.store.base import Store
from tokenferry.relay.workers.routing import Router


class BatchService:
    def __init__(
        self,
        relay_id: str,
        requests: RequestRegistry,
        router: Router,
        authenticator: Authenticator,
        store: Store,
    ) -> None:
        self._relay_id = relay_id

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()

    def drain(self) -> None:
        """The relay has begun to shut down."""
