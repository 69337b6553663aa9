"""The door for uberlama's workers."""

from typing import Final

import trio
from quart import Blueprint, Response

from tokenferry.relay.web.routes import errors
from tokenferry.relay.web.routes.context import audience, current_context
from tokenferry.relay.workers.uberlama.worker import UberlamaWorker, read_inventory
from tokenferry.turn.failure import Failure

routes = Blueprint("publish", __name__)

# uberlama's client dials again with no delay, so the relay sets its pace. It hangs up by itself
# when its Ollama is down, so even a welcome waits a little.
WELCOME_SECONDS: Final = 0.5
REFUSAL_SECONDS: Final = 3.0


@routes.websocket("/publish")
@audience("worker")
async def publish() -> None:
    context = current_context()
    with context.relay.door.entering(context.caller) as entry:
        await trio.sleep(WELCOME_SECONDS)
        if inventory := await read_inventory(context.socket):
            name = (
                f"{context.caller.key.name[:48]} (uberlama)" if context.caller.key else "uberlama"
            )
            worker = UberlamaWorker(context.relay.fleet, name, inventory, trusted=entry.trusted)
            entry.admit(worker)
            await worker.serve(context.socket)
        else:
            await trio.sleep(REFUSAL_SECONDS)


@routes.errorhandler(Failure)
async def refuse_slowly(failure: Exception) -> Response:
    """A refused key comes here too."""
    await trio.sleep(REFUSAL_SECONDS)
    return await errors.render(failure)
