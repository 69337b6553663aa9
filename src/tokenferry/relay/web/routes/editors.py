"""The routes for autocomplete, tokens and Cohere's reranking."""

from quart import Blueprint

routes = Blueprint("editors", __name__)
