"""What `tokenferry doctor` calls to test the way to the relay."""

from typing import Final

import trio
from quart import Blueprint, Response

from tokenferry.relay.web.routes.context import audience, current_context, json_response

routes = Blueprint("probe", __name__)

STREAM: Final = "/probe/stream"
SOCKET: Final = "/probe/socket"
WORKERS: Final = "/probe/workers"
PAUSE_SECONDS: Final = 1.0


@routes.get(STREAM)
@audience("public")
async def stream() -> Response:
    """Two events with a pause between, sent as an answer is."""
    context = current_context()
    context.relay.check_capacity()
    headers = {
        "content-type": "text/event-stream",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",
    }
    await context.exchange.start(200, headers, more_at_once=True)
    await context.exchange.write(b"data: first\n\n")
    await trio.sleep(PAUSE_SECONDS)
    await context.exchange.end(b"data: last\n\n")
    return Response()  # the exchange has sent the real one


@routes.websocket(SOCKET)
@audience("public")
async def socket() -> None:
    await current_context().socket.accept()


@routes.get(WORKERS)
@audience("worker")
async def workers() -> Response:
    """For a worker key, which may list no models."""
    fleet = current_context().relay.fleet
    return json_response({"workers": sum(bool(each.engines) for each in fleet.workers.values())})
