"""Shaped links for an asyncio benchmark. The proxies need Trio, so they get a thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import trio

from tests.support.shaping import FAST, HOST, Proxy, Shape


class Network:
    """Make it inside Trio, and use it from any other thread."""

    def __init__(self, nursery: trio.Nursery, relay_url: str) -> None:
        self._nursery, self._token = nursery, trio.lowlevel.current_trio_token()
        self._relay_port = int(relay_url.rpartition(":")[2])

    def link(self, shape: Shape = FAST) -> tuple[Proxy, str]:
        """A new way to the relay, and the URL for a worker to dial."""
        proxy = Proxy(self._relay_port, up=shape, down=shape)
        port = trio.from_thread.run(self._nursery.start, proxy.serve, trio_token=self._token)
        return proxy, f"http://{HOST}:{port}"

    def do(self, action: Callable[[], None]) -> None:
        """Call a proxy's method in the proxies' thread."""
        trio.from_thread.run_sync(action, trio_token=self._token)

    def close(self) -> None:
        self.do(self._nursery.cancel_scope.cancel)


@contextmanager
def running_network(relay_url: str) -> Iterator[Network]:
    made: Future[Network] = Future()

    async def serve() -> None:
        async with trio.open_nursery() as nursery:
            made.set_result(Network(nursery, relay_url))
            await trio.sleep_forever()

    thread = threading.Thread(target=trio.run, args=(serve,), daemon=True)
    thread.start()
    network = made.result(timeout=30)
    try:
        yield network
    finally:
        network.close()
        thread.join()
