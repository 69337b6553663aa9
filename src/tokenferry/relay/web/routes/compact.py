"""The route that trades a Responses conversation for a summary."""

from quart import Blueprint, Response

from tokenferry.dialects.responses import RESPONSES
from tokenferry.pipeline.operation import COMPACT
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.replies import WholeReply
from tokenferry.relay.web.routes.context import Context, already_sent, audience
from tokenferry.relay.web.routes.inference import serve_request

routes = Blueprint("compact", __name__)


@routes.post("/responses/compact")
@routes.post("/v1/responses/compact")
@audience("client")
async def compact(context: Context) -> Response:
    async def whole_conversation(hold: Hold) -> bytes:
        """The body, with all that is to be summarised in its `input`."""
        body = await context.body(hold)
        return await context.relay.responses.standalone(body, context.caller, hold)

    await serve_request(
        context,
        (COMPACT, RESPONSES),
        whole_conversation,
        lambda parsed: None,
        lambda request: WholeReply(request, context.exchange),
    )
    return already_sent()
