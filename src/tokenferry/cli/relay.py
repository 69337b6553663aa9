"""`tokenferry relay`."""

from collections.abc import Callable

import trio

from tokenferry.cli.options import with_settings
from tokenferry.relay.serve import run_as_process, serving
from tokenferry.relay.settings import RelaySettings
from tokenferry.runtime import logs


@with_settings(RelaySettings)
def relay(settings: RelaySettings, reload: Callable[[], RelaySettings]) -> None:
    """Run the relay that clients call and workers dial."""
    logs.never_block()
    trio.run(_run, settings, reload)


async def _run(settings: RelaySettings, reload: Callable[[], RelaySettings]) -> None:
    async with serving(settings) as server:
        keyed = [f"{role}s" for role in ("client", "worker") if not settings.is_open_to(role)]
        who = (
            f"{' and '.join(keyed)} need keys: see `tokenferry key add`" if keyed else "open to all"
        )
        greeting = f"Relay listening on {', '.join(server.urls)} ({who})."
        await run_as_process(server, reload=reload, ready=lambda: print(greeting, flush=True))
