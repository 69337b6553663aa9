"""Reading a request that asks for a compaction, or holds one, as the generation that it is."""

from tokenferry.dialects.large.dumping import dump
from tokenferry.dialects.responses import RESPONSES, compaction
from tokenferry.dialects.table import read_leniently
from tokenferry.dialects.wire import parse_body
from tokenferry.turn.failure import invalid
from tokenferry.turn.request import Json, Request


def read_restated(body: bytes, echo: Json) -> Request:
    """For a Responses body with compaction's items. `echo` is from reading it as it came."""
    fields = parse_body(body)
    asks = compaction.restate(fields)
    request = _read(fields)
    request.reply_options["echo"] = echo
    if asks:  # a client that sends the trigger keeps its own instructions
        request.reply_options["summary"] = []
    return request


def read_compact(body: bytes) -> Request:
    """For a body of `/responses/compact`, whose reply is to replace the client's whole input."""
    fields = parse_body(body)
    if not fields.get("model"):
        raise invalid("model", "is missing")
    fields["stream"] = False
    read_leniently(RESPONSES, dump(fields))  # so that a fault is named by its place as it came
    if not (given := fields.get("input")):
        raise invalid("input", "must not be empty")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    fields["input"] = [*items, {"type": compaction.TRIGGER}]
    compaction.restate(fields)
    request = _read(fields)
    request.reply_options["summary"] = compaction.standing_instructions(fields["input"])
    return request


def _read(fields: Json) -> Request:
    body = dump(fields)
    request = read_leniently(RESPONSES, body)[1]
    request.restated = body
    return request
