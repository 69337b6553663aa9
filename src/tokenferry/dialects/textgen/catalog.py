"""The `model` route. A client may look at the models, but never load or unload one."""

from typing import Literal

from msgspec import Struct

from tokenferry.dialects.wire import shaped
from tokenferry.turn.failure import uncarried
from tokenferry.turn.models import Listing, model_key, plain_name
from tokenferry.turn.request import Json


class _Order(Struct):
    action: Literal["info", "list", "load", "unload"] = "info"
    model_name: str = ""


def model_reply(body: Json | None, current: str, listings: list[Listing]) -> Json:
    """`body` is None for a GET. Raises `Failure` for an order that would change the model."""
    if body is None:
        return {"result": current}
    order, key = shaped(body, _Order), model_key(current)
    if order.action == "list":
        return {"result": [plain_name(listing.model.name) for listing in listings]}
    if order.action == "unload" or (order.action == "load" and model_key(order.model_name) != key):
        reason = "workers load their own models; choose one by adding ?model=NAME to the URL"
        raise uncarried("action", reason)
    context = next((x.model.context for x in listings if model_key(x.model.name) == key), None)
    settings = {"truncation_length": context} if context else {}
    info = {"model_name": current, "lora_names": [], "shared.settings": settings, "shared.args": {}}
    return {"result": info}
