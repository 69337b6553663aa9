"""Things that one request asks to be done to others, on whichever relay they are."""

from __future__ import annotations

from typing import TYPE_CHECKING, assert_never

from msgspec import Struct

from tokenferry.dialects import textgen
from tokenferry.turn.failure import Failure, Kind

if TYPE_CHECKING:
    from tokenferry.relay.core import Relay


class DrainWorker(Struct, tag=True):
    id: str
    drained: bool


class CancelRequest(Struct, tag=True):
    id: str


class StopStreams(Struct, tag=True):
    """text-generation-webui's `stop-stream`, for one caller."""

    caller: str


Order = DrainWorker | CancelRequest | StopStreams


def obey(relay: Relay, order: Order) -> bool:
    """Carry an order out on this relay. Returns whether what it names is here."""
    match order:
        case DrainWorker(id, drained):
            if (worker := relay.fleet.workers.get(id)) is None or worker.remote:
                return False
            worker.drained = drained
            relay.fleet.offer(worker, worker.offers)
        case CancelRequest(id):
            if (flight := relay.flights.get(id)) is None:
                return False
            flight.stop(Failure(Kind.CANCELLED, "the relay's operator cancelled this request"))
        case StopStreams(caller):
            for flight in list(relay.flights.values()):
                if flight.caller.id == caller and flight.ask.dialect in (
                    textgen.GENERATE,
                    textgen.CHAT,
                ):
                    flight.cut_short()
        case _:
            assert_never(order)
    return True
