"""The items of a kept conversation: packed into bytes, unpacked, and listed a page at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tokenferry.dialects.large.dumping import dump
from tokenferry.dialects.responses.request import kind_of
from tokenferry.dialects.wire import loads
from tokenferry.relay.store.shelf import Turn
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json


def pack(items: list[Json]) -> bytes:
    """Item by item, since cutting the brackets off a large list would copy it in one long call."""
    return join(map(dump, items))


def join(packed: Iterable[bytes]) -> bytes:
    return b",".join(filter(None, packed))


def packed_history(turns: Iterable[Turn]) -> list[bytes]:
    return [part for turn in turns for part in (turn.input, turn.output)]


def calls_in(items: Iterable[Json]) -> list[str]:
    calls = (item.get("call_id") for item in items if kind_of(item).endswith("_call"))
    return [call for call in calls if isinstance(call, str)]


def finished(output: Iterable[Json]) -> list[Json]:
    """Without any tool call that was cut short, which no later turn could answer."""
    return [
        item
        for item in output
        if not (kind_of(item).endswith("_call") and item.get("status") == "incomplete")
    ]


def named_items(turn: Turn, *, with_output: bool = True) -> list[tuple[str, Json]]:
    """Each item with its id. One that came without an id gets one from its place."""
    packed = join([turn.input, turn.output if with_output else b""])
    return [
        (str(item.get("id") or f"item_{turn.request_id}_in{index}"), item)
        for index, item in enumerate(loads(b"".join([b"[", packed, b"]"])))
    ]


def input_page(turns: Sequence[Turn], after: str | None, limit: int, *, descending: bool) -> bytes:
    """Of all that the last turn's model was given. Turns beyond the page are not unpacked."""

    def in_order() -> Iterator[tuple[str, Json]]:
        for turn in reversed(turns) if descending else turns:
            items = named_items(turn, with_output=turn is not turns[-1])
            yield from reversed(items) if descending else items

    items = in_order()
    if after and not any(id == after for id, _ in items):
        raise Failure(Kind.NOT_FOUND, "`after` names no item of this list", field="after")
    page = [_as_listed(id, item) for id, item in itertools.islice(items, limit)]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    more = next(items, None) is not None
    return dump(
        {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": more}
    )


def _as_listed(id: str, item: Json) -> Json:
    """A request may use short forms, which a typed client cannot read back."""
    listed = {"status": "completed", **item, "id": id, "type": kind_of(item)}
    if listed["type"] == "message" and isinstance(text := item.get("content"), str):
        said: Json = {"type": "output_text", "annotations": [], "logprobs": []}
        part = said if item.get("role") == "assistant" else {"type": "input_text"}
        listed["content"] = [part | {"text": text}]
    return listed
