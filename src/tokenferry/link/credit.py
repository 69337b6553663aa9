"""Credit: how far a worker may run ahead of one stream's client.

A worker may send an event while the stream's credit is above zero, and each event costs its weight.
The relay gives credit back as the client takes events. So the link's reader never has to wait for a
client, and what it holds for one is bounded.
"""

from collections.abc import Iterator
from typing import Final

from tokenferry.turn.events import (
    DELTAS,
    Done,
    Event,
    Extra,
    Opaque,
    Signature,
    Vector,
)
from tokenferry.turn.failure import Failure, Kind

#: About 7,000 tokens: a minute of a fast engine, and 5 MB/s of embeddings at a 50 ms round trip.
WINDOW: Final = 256 * 1024
#: Charged for each token, so that merging two deltas leaves their total weight alone.
OVERHEAD: Final = 32
PIECE: Final = 64 * 1024
MAX_INDIVISIBLE: Final = 2 * 2**20


def weight(event: Event) -> int:
    if isinstance(event, DELTAS):
        return len(event.text) + OVERHEAD * event.tokens
    if isinstance(event, Signature | Extra | Vector | Opaque):
        return len(event.data) + OVERHEAD
    if isinstance(event, Done) and event.extra:
        return weight(event.extra)
    return 16 * OVERHEAD


def divide(event: Event) -> Iterator[Event]:
    """Cut an event into ones that fit in a message."""
    if isinstance(event, DELTAS):
        for start in range(0, len(event.text), PIECE):
            yield type(event)(event.text[start : start + PIECE])
    elif isinstance(event, Opaque):
        for start in range(0, len(event.data), PIECE):
            yield Opaque(event.data[start : start + PIECE])
    elif weight(event) > MAX_INDIVISIBLE:
        raise Failure(Kind.ENGINE_ERROR, "the engine sent a field of more than 2 MiB")
    else:
        yield event
