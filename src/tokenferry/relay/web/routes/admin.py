"""The admin API, the metrics and the redeeming of invites. All are for admins unless they say."""

import time

from prometheus_client import CONTENT_TYPE_LATEST
from quart import Blueprint, Response

from tokenferry.dialects.wire import parse_body, shaped
from tokenferry.relay.admin import manage
from tokenferry.relay.admin.orders import CancelRequest, DrainWorker, Order
from tokenferry.relay.store.base import Store
from tokenferry.relay.store.records import RECORDS, Ban, Claim
from tokenferry.relay.usage.report import as_csv, columns, report
from tokenferry.relay.web.routes.context import audience, current_context, json_response
from tokenferry.turn.failure import Failure, Kind, invalid
from tokenferry.turn.models import model_key
from tokenferry.turn.request import Json

routes = Blueprint("admin", __name__)


def _store() -> Store:
    return current_context().relay.store


async def _fields() -> Json:
    return parse_body(await current_context().small_body())


async def _in_force(value: object, status: int = 200) -> Response:
    """Answer only once this relay acts on the change."""
    await current_context().relay.gate.refresh()
    response = json_response(value, status)
    response.headers["cache-control"] = "no-store"
    return response


@routes.get("/metrics")
async def metrics() -> Response:
    return Response(current_context().relay.metrics.text(), content_type=CONTENT_TYPE_LATEST)


@routes.get("/admin/status")
async def status() -> Response:
    return json_response(await current_context().relay.overview())


@routes.get("/admin/usage")
async def usage() -> Response:
    query = current_context().incoming.args
    by, style = query.getlist("by") or ["key"], query.get("format", "json").lower()
    rows = await report(_store(), by, shaped(query.get("days"), int | None, "days"))  # type: ignore[arg-type]
    if style == "csv":
        return Response(as_csv(columns(by), rows), content_type="text/csv; charset=utf-8")
    if style != "json":
        raise invalid("format", "must be json or csv")
    return json_response(rows)


@routes.get("/admin/requests")
async def latest_requests() -> Response:
    limit = shaped(current_context().incoming.args.get("limit", 100), int, "limit")
    if not 1 <= limit <= 10_000:
        raise invalid("limit", "must be between 1 and 10000")
    return json_response(await _store().rows(limit))


@routes.get("/admin/keys")
async def keys() -> Response:
    return json_response([manage.describe(key) for key in await manage.list_keys(_store())])


@routes.post("/admin/keys")
async def add_key() -> Response:
    key, secret = await manage.add_key(_store(), await _fields())
    return await _in_force(manage.describe(key) | {"secret": secret}, 201)


@routes.patch("/admin/keys/<path:name>")
async def change_key(name: str) -> Response:
    key = await manage.change_key(_store(), name, await _fields())
    return await _in_force(manage.describe(key))


@routes.delete("/admin/keys/<path:name>")
async def revoke_key(name: str) -> Response:
    return await _in_force(manage.describe(await manage.revoke_key(_store(), name)))


@routes.get("/admin/invites")
async def invites() -> Response:
    return json_response(await manage.list_invites(_store()))


@routes.post("/admin/invites")
async def add_invite() -> Response:
    invite, secret = await manage.add_invite(_store(), await _fields())
    return await _in_force({"id": invite.id, "path": f"/join/{secret}"}, 201)


@routes.post("/join/<secret>")
@audience("public")
async def redeem(secret: str) -> Response:
    context = current_context()
    context.relay.gate.check_failures(context.caller.address)
    name = shaped((await _fields()).get("name"), str, "name")
    if (made := await manage.redeem(_store(), secret, name)) is None:
        raise context.relay.gate.refusal(
            context.caller.address, "this invite is unknown, expired or used"
        )
    return await _in_force(made, 201)


async def _order(order: Order, what: str) -> Response:
    if not await current_context().relay.order(order):
        raise Failure(Kind.NOT_FOUND, f"no such {what} is here")
    return json_response({})


@routes.post("/admin/workers/<id>/<any(drain, resume):action>")
async def drain_worker(id: str, action: str) -> Response:
    return await _order(DrainWorker(id, action == "drain"), "worker")


@routes.delete("/admin/requests/<id>")
async def cancel_request(id: str) -> Response:
    return await _order(CancelRequest(id), "request")


@routes.post("/admin/workers/<id>/ban")
async def ban_worker(id: str) -> Response:
    workers = (await current_context().relay.overview()).workers
    if (worker := next((each for each in workers if each.id == id), None)) is None:
        raise Failure(Kind.NOT_FOUND, "no such worker is here")
    await _store().put(ban := Ban(id=worker.caller, worker=worker.name, created=time.time()))
    return await _in_force(ban)


@routes.get("/admin/<any(bans, claims):kind>")
async def records(kind: str) -> Response:
    found = await (_store().all(Ban) if kind == "bans" else _store().all(Claim))
    return json_response(found)


@routes.delete("/admin/<any(bans, claims, invites):kind>/<path:id>")
async def delete_record(kind: str, id: str) -> Response:
    shape = next(shape for shape in RECORDS if f"{shape.kind}s" == kind)
    if not await _store().delete(shape, model_key(id)):
        raise Failure(Kind.NOT_FOUND, f"no such {shape.kind} is here")
    return await _in_force({})
