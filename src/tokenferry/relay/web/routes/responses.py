"""The Responses API."""

from quart import Blueprint

routes = Blueprint("responses", __name__)
