"""The relay's own routes: its health, and the door for workers."""

from quart import Blueprint, Response

from tokenferry.link import frames
from tokenferry.relay.web.routes.context import audience, current_context, json_response
from tokenferry.relay.workers.link import LinkedWorker, read_hello

routes = Blueprint("service", __name__)


@routes.get("/healthz")
@audience("public")
async def health() -> Response:
    if current_context().relay.draining:
        return json_response({"status": "draining"}, 503)
    # Still 200: the relay answers requests, and a balancer that dropped it would make things worse.
    if problems := current_context().relay.problems():
        return json_response({"status": "degraded", "problems": problems})
    return json_response({"status": "ok"})


@routes.websocket(frames.PATH)
@audience("worker")
async def link() -> None:
    context = current_context()
    with context.relay.door.entering(context.caller) as entry:
        if hello := await read_hello(context.socket):
            worker = LinkedWorker(context.relay.fleet, hello, trusted=entry.trusted)
            entry.admit(worker)
            await worker.serve(context.socket)
