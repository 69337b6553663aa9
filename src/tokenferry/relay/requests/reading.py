"""From a client's bytes to a `ClientRequest`, without holding up other requests."""

import time
from collections.abc import Callable

from tokenferry.dialects.dialect import Dialect
from tokenferry.pipeline.operation import Operation
from tokenferry.pipeline.request import ClientRequest
from tokenferry.relay.access.caller import Caller
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.settings import MIB
from tokenferry.relay.workers.routing import Router
from tokenferry.runtime.bodies import in_thread, is_light, run_aside, turn_for
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.measure import Measure, measure
from tokenferry.turn.request import Request

Route = tuple[Operation, Dialect]
#: Adds what the route says and the body does not, such as a model in the URL.
Amend = Callable[[Request], None]
#: A header's value by its name in lower case.
Header = Callable[[str], str | None]


async def read_request(
    route: Route,
    body: bytes,
    hold: Hold,
    caller: Caller,
    router: Router,
    header: Header = lambda name: None,
    amend: Amend = lambda request: None,
) -> ClientRequest:
    """`hold` already counts `body`. It grows by what parsing takes, for as long as that lasts."""
    operation, dialect = route

    def parse() -> tuple[Request, Measure]:
        parsed = operation.read(dialect, body, header("content-type") or "")
        return parsed, measure(parsed)

    def keep(parsed: Request, size: Measure) -> ClientRequest:
        amend(parsed)
        parsed.model = router.named(parsed.model, caller)
        return ClientRequest(operation, dialect, body, parsed, size, header, time.time())

    if is_light(body):
        return keep(*parse())
    weight = await run_aside(len(body), operation.weigh, body)
    if weight > hold.budget.limit:
        needs = f"reading the request would take {weight / MIB:.0f} MiB of memory"
        raise Failure(Kind.TOO_LARGE, f"{needs}, which is more than the relay allows")
    async with turn_for(weight):
        held = hold.size
        hold.grow(max(weight - held, 0))
        request = keep(*await in_thread(parse))
        hold.shrink_to(held)  # only the body's own bytes are kept
        return request
