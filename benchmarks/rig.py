"""What a trial talks to: a fresh engine, and a fresh contender in front of it."""

import asyncio
import json
import ssl
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from benchmarks.client import Client
from benchmarks.engine import cue
from benchmarks.processes import Processes, fetch
from tests.support.real import free_port


@dataclass
class Rig:
    """Clients go straight to the engine until a contender takes over `port`."""

    processes: Processes
    engine_port: int
    port: int
    key: str = ""
    tls: ssl.SSLContext | None = None
    #: The process ids to measure. "proxy" is a peer, or our relay.
    parts: dict[str, int] = field(default_factory=dict)
    #: The folder that our programs are imported from, if not today's, and a tool that runs them.
    source: str = ""
    run_under: tuple[str, ...] = ()
    #: The fast paths that our programs run without.
    without: tuple[str, ...] = ()

    def client(self) -> Client:
        return self.processes.enter_context(closing(Client(self.port, self.key, self.tls)))

    async def warm_client(self, dialect: str = "openai") -> Client:
        """A few requests first, so that no contender is charged for its lazy imports."""
        client = self.client()
        for _ in range(5):
            reply = await client.call(client.request(2, cue(0), dialect))
            if reply.outcome != "ok":
                raise RuntimeError(f"warming up: {reply.outcome}: {b''.join(reply.tail)!r}")
        client.reset()
        return client

    async def ask_engine(self, path: str = "/stats") -> Any:
        return json.loads(await asyncio.to_thread(fetch, self.engine_port, path))


@contextmanager
def engine_rig(kind: str = "openai") -> Iterator[Rig]:
    with Processes() as processes:
        port = free_port()
        processes.spawn("engine", [sys.executable, "-m", "benchmarks.engine", port, kind])
        processes.wait_until("engine", lambda: fetch(port, "/health"))
        yield Rig(processes, port, port)
