"""OpenAI's and Anthropic's batches."""

from quart import Blueprint

routes = Blueprint("batches", __name__)
