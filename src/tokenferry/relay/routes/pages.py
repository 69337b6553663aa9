"""The pages."""

from quart import Blueprint, Response

from tokenferry.dialects.ollama.catalog import GREETING
from tokenferry.relay.routes.context import audience

routes = Blueprint("pages", __name__)


@routes.get("/")
@audience("public")
async def home() -> Response:
    return Response(GREETING, content_type="text/plain; charset=utf-8")
