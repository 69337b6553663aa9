"""The slots that yielding tickets hold, and which of them to take back."""

import math
from collections.abc import Collection

from tokenferry.scheduler.engines import Engine, Seat
from tokenferry.scheduler.tickets import Ticket


class Loans:
    def __init__(self) -> None:
        #: Only the engines that have lent a slot, so a fleet that lends none pays nothing.
        self.by_engine: dict[Engine, list[Ticket]] = {}

    def add(self, ticket: Ticket, engine: Engine) -> None:
        self.by_engine.setdefault(engine, []).append(ticket)

    def remove(self, ticket: Ticket, engine: Engine) -> None:
        self.by_engine[engine].remove(ticket)
        self.review(engine)

    def review(self, engine: Engine) -> None:
        """List an engine for as long as it lends to a ticket here, or to another relay's."""
        if not (self.by_engine.setdefault(engine, []) or engine.lent_elsewhere):
            del self.by_engine[engine]

    def borrowers(self, seat: Seat) -> list[Ticket]:
        """The yielding tickets on slots that `seat` could use. They may be of other models."""
        tickets = self.by_engine.get(seat.engine, ())
        return [ticket for ticket in tickets if ticket.seat and ticket.seat.place == seat.place]

    def to_displace(self, seat: Seat) -> list[Ticket] | None:
        """Those that must go for `seat` to take one more. None if that would not be enough.

        Where other relays have borrowed, none goes here: the engine's own relay chooses.
        """
        busy, slots = seat.load
        excess = max(busy + 1 - slots - seat.engine.lent_elsewhere.get(seat.place, 0), 0)
        if excess > len(borrowers := self.borrowers(seat)):
            return None
        newest_first = borrowers[::-1]
        return sorted(newest_first, key=lambda ticket: ticket.loss())[:excess]

    def cheapest(self, seats: Collection[Seat], cached: dict[int, int]) -> Seat | None:
        """Where to take a slot back. `cached` is how much of the new prompt each seat holds."""
        choices = []
        for seat in seats:
            if (displaced := self.to_displace(seat)) is not None:
                loss = sum(ticket.loss() for ticket in displaced)
                suits = not seat.loaded, seat.engine.share < 1, -cached.get(seat.id, 0)
                choices.append(
                    ((math.isinf(loss), *suits, seat.engine.remote, loss, seat.id), seat)
                )
        return min(choices)[1] if choices else None
