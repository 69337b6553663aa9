"""The row that records a request."""

import secrets
import time
from typing import Final

import trio

from tokenferry.pipeline.request import ClientRequest
from tokenferry.relay.access.caller import Caller
from tokenferry.relay.requests.attempt_log import storable_names
from tokenferry.relay.requests.handler import RequestHandler
from tokenferry.relay.store.usage import Details, Row
from tokenferry.relay.usage.end_users import end_user_of
from tokenferry.runtime.terminal import printable
from tokenferry.turn.causes import cause_of
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import plain_name

#: The outcome of a request that has not ended. No stored row has it.
RUNNING: Final = "running"


def row_of(handler: RequestHandler, *, running: bool = False) -> Row:
    request, caller, usage = handler.request, handler.caller, handler.usage
    first = handler.first_token
    row = Row(
        time.time(),
        request.id,
        caller.key.id if caller.key else "",
        request.dialect.name,
        RUNNING if running else handler.outcome,
        model=handler.model,
        worker=handler.worker,
        input=usage.input,
        output=usage.output,
        cached=usage.cached,
        queue_ms=round(handler.slot.seconds * 1000),
        first_token_ms=0 if first is None else max(round(first * 1000), 1),
        total_ms=round((trio.current_time() - handler.arrived) * 1000),
        attempts=handler.attempts,
    )
    if unit := request.operation.unit:
        setattr(row, unit, usage.units)
    attempts, dropped = handler.log.records(row.outcome, always=running), handler.dropped
    if attempts or dropped or handler.log.cause or caller.terms.end_users or not row.model:
        row.details = details = _details(request, caller, served=bool(row.model))
        details.cause, details.attempts = handler.log.cause, attempts
        details.dropped = storable_names(dropped)
    if running and not handler.log.has_attempt:  # the wait that it is in has not been added yet
        row.queue_ms = row.total_ms - sum(each.ended_ms - each.sent_ms for each in attempts)
    return row


def refusal_row(
    caller: Caller, dialect: str, request: ClientRequest | None, error: BaseException
) -> Row:
    """For a request that never came as far as a queue. `request` is None if it was not read."""
    row = Row(time.time(), secrets.token_hex(12), caller.key.id if caller.key else "", dialect, "")
    row.details = _details(request, caller, served=False) if request else Details()
    if isinstance(error, Failure):
        row.outcome, row.details.cause = error.kind.value, cause_of(error)
    else:
        row.outcome = Kind.INTERNAL.value if isinstance(error, Exception) else "hung_up"
    return row


def _details(request: ClientRequest, caller: Caller, *, served: bool) -> Details:
    return Details(
        model="" if served else printable(plain_name(request.model)[:256]),
        user=end_user_of(request) if caller.terms.end_users else "",
    )
