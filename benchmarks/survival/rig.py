"""One real relay with its keys, and a network for workers to reach it by."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass

from benchmarks.survival import victims
from benchmarks.survival.network import Network, running_network
from tests.support.processes import Process


@dataclass
class Rig:
    relay: Process
    url: str
    network: Network
    client_key: str
    worker_key: str
    #: What is put on it ends before the network and the relay do.
    stack: AsyncExitStack


@asynccontextmanager
async def running_rig(*relay_flags: str) -> AsyncIterator[Rig]:
    async with AsyncExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory())
        keys = victims.new_key(data, "client"), victims.new_key(data, "worker")
        relay = stack.enter_context(closing(victims.relay("relay", "--data", data, *relay_flags)))
        await relay.start()
        url = relay.process.url
        yield Rig(relay.process, url, stack.enter_context(running_network(url)), *keys, stack)
