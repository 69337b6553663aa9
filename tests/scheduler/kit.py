"""A scheduler with a clock that the test moves, and short ways to say what happens to it."""

from tokenferry.scheduler import Demand, Engine, Outcome, Scheduler, Ticket
from tokenferry.turn.models import Model

FINE = Outcome(healthy=True)
FAILED = Outcome(healthy=False)


def model(name="m", *can, context=None, loaded=True, slots=None):
    return Model(name, frozenset(can), context, loaded, slots=slots)


def at_speed(writing, cached=0):
    """How an answer of 200 tokens goes on an engine that writes so many a second."""
    return Outcome(True, 200, cached, writing_seconds=199 / writing)


def place(ticket):
    """The name of the engine that a ticket runs on, if it does."""
    return ticket.seat and ticket.seat.engine.handle


class Scene:
    def __init__(self, **limits):
        self.scheduler = Scheduler(**limits)
        self.now = 0.0
        #: Every ticket that was granted, in order.
        self.granted = []

    def _note(self, granted):
        self.granted += granted
        return granted

    def join(self, name, *models, slots=1, speed=None, **kind):
        """With `speed`, it has already been measured."""
        engine = Engine(name, now=self.now, **kind)
        self.offer(engine, *(models or [model()]), slots=slots)
        for seat in engine.seats.values() if speed else ():
            others = self.scheduler.pools[seat.key].seats.values()
            avoid = [other.engine for other in others if other is not seat]
            self.end(self.ask("measurer", seat.key, avoid=avoid), at_speed(speed))
        return engine

    def offer(self, engine, *models, slots=1):
        return self._note(self.scheduler.offer(engine, slots, models, self.now))

    def leave(self, engine):
        return self.offer(engine, slots=0)

    def ask(self, caller="c", name="m", *needs, avoid=(), trusted_only=False, yields=False, **more):
        context = Demand.context_class(more.get("tokens", 0))
        ids = frozenset(engine.id for engine in avoid)
        demand = Demand(name, frozenset(needs), context, trusted_only, ids, yields=yields)
        ticket = Ticket(demand, caller, **more)
        self._note(self.scheduler.submit(ticket, self.now))
        return ticket

    def end(self, ticket, outcome=FINE):
        return self._note(self.scheduler.release(ticket, outcome, self.now))

    def visit(self, *arguments, outcome=FINE, **named):
        """One request from start to end. Returns where it ran."""
        where = place(ticket := self.ask(*arguments, **named))
        self.end(ticket, outcome)
        return where

    def wait(self, seconds):
        self.now += seconds
        return self._note(self.scheduler.tick(self.now))

    @property
    def running(self):
        return [ticket for ticket in self.granted if ticket.seat]

    def turn(self, outcome=FINE):
        """End the oldest running request, and return the one that takes its slot."""
        [successor] = self.end(self.running[0], outcome)
        return successor
