"""Asking a model's own Ollama to describe it."""

from typing import Final

import trio

from tokenferry.dialects import ollama
from tokenferry.dialects.ollama.show import ShowWriter
from tokenferry.dialects.wire import dumps
from tokenferry.link.frames import Start
from tokenferry.relay.requests.budget import Hold
from tokenferry.relay.requests.local_attempt import LocalAttempt
from tokenferry.relay.workers.fleet import Fleet, Port
from tokenferry.scheduler import Seat
from tokenferry.turn.events import Done, Event, Failed, Opaque
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

_SECONDS: Final = 10.0
#: A verbose description holds the model's whole vocabulary.
_MAX_SIZE: Final = 32 * 2**20


class _Description:
    def __init__(self, hold: Hold) -> None:
        self.reply = Reply()
        self.finished = False
        self._hold = hold

    def add(self, events: list[Event], weight: int) -> None:
        self._hold.grow(weight)
        for event in events:
            if isinstance(event, Failed) or self._hold.size > _MAX_SIZE:
                raise Failure(Kind.ENGINE_ERROR, "the model could not be described")
            if isinstance(event, Opaque):
                self.reply.add(event)
            self.finished |= isinstance(event, Done)

    def flush_nowait(self, now: float) -> bool:
        return True


async def describe(fleet: Fleet, seat: Seat, hold: Hold, *, verbose: bool) -> Json | None:
    """It takes no slot. None if the worker fails or is slow, since the offer then has to do."""
    port: Port = seat.engine.handle
    body, description = dumps({"verbose": verbose}), _Description(hold)
    with trio.move_on_after(_SECONDS):
        async with port.counting:
            job = LocalAttempt(fleet, port.worker, None)
            try:
                job.start(Start(0, ollama.SHOW.name, port.engine, seat.model.name, len(body)), body)
                while not description.finished:
                    if received := await job.receive(description, float("inf")):
                        description.add(*received)
                return ShowWriter(Request(), "", 0).whole(description.reply)
            except Failure:
                return None
            finally:
                job.close()
    return None
