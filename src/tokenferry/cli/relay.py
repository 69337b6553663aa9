"""`tokenferry relay`."""

import trio

from tokenferry.cli.options import with_settings
from tokenferry.relay.serve import run_as_process, serving
from tokenferry.relay.settings import RelaySettings


@with_settings(RelaySettings)
def relay(settings: RelaySettings) -> None:
    """Run the relay that clients call and workers dial."""
    trio.run(_run, settings)


async def _run(settings: RelaySettings) -> None:
    async with serving(settings) as server:
        who = "open to all" if settings.open else "keys required; see `tokenferry key add`"
        print(f"Relay listening on {', '.join(server.urls)} ({who}).", flush=True)
        await run_as_process(server)
