"""The relay's health, and what `tokenferry doctor` calls to test the way to it."""

from typing import Final

import trio
from quart import Blueprint, Response

from tokenferry.relay.web.routes.context import Context, already_sent, audience, json_response

routes = Blueprint("service", __name__)

STREAM: Final = "/probe/stream"
SOCKET: Final = "/probe/socket"
WORKERS: Final = "/probe/workers"
PAUSE_SECONDS: Final = 1.0


@routes.get("/healthz")
@audience("public")
async def health(context: Context) -> Response:
    if context.relay.draining:
        return json_response({"status": "draining"}, 503)
    # Still 200: the relay answers requests, and a balancer that dropped it would make things worse.
    if problems := context.relay.problems():
        return json_response({"status": "degraded", "problems": problems})
    return json_response({"status": "ok"})


@routes.get(STREAM)
@audience("public")
async def stream(context: Context) -> Response:
    """Two events with a pause between, sent as an answer is."""
    context.relay.check_capacity()
    await context.exchange.start_stream("text/event-stream", more_at_once=True)
    await context.exchange.write(b"data: first\n\n")
    await trio.sleep(PAUSE_SECONDS)
    await context.exchange.end(b"data: last\n\n")
    return already_sent()


@routes.websocket(SOCKET)
@audience("public")
async def socket(context: Context) -> None:
    await context.socket.accept()


@routes.get(WORKERS)
@audience("worker")
async def workers(context: Context) -> Response:
    """For a worker key, which may list no models."""
    serving = sum(bool(worker.engines) for worker in context.relay.fleet.workers.values())
    return json_response({"workers": serving})
