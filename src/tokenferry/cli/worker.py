"""`tokenferry worker`."""

import trio

from tokenferry.cli.options import with_settings
from tokenferry.runtime.process import collect_garbage, raise_file_limit, watch_signals
from tokenferry.worker.core import Worker
from tokenferry.worker.settings import WorkerSettings


@with_settings(WorkerSettings, positional="relay_url")
def worker(settings: WorkerSettings) -> None:
    """Share this machine's engines through a relay. No port is opened here."""
    raise_file_limit()
    trio.run(_run, settings)


async def _run(settings: WorkerSettings) -> None:
    worker = Worker(settings)
    async with trio.open_nursery() as nursery:
        await nursery.start(watch_signals, worker.drain, worker.hurry)
        nursery.start_soon(collect_garbage, lambda: worker.busy)
        await worker.run()
        nursery.cancel_scope.cancel()
