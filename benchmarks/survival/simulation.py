"""Multi-turn chats on a mixed fleet, in simulated time, under three ways of placing them.

Each slot of an engine reads and writes at the engine's whole speed. A request beyond the slots
waits at its engine under the two baselines, and in the scheduler's queue under tokenferry.
"""

import heapq
import itertools
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tokenferry.scheduler import Demand, Engine, Outcome, Scheduler, Ticket
from tokenferry.scheduler.holds import LONGEST_HOLD
from tokenferry.turn.measure import measure
from tokenferry.turn.models import Model
from tokenferry.turn.request import Message, Request, Text

SPEEDS = (1, 1, 1, 3, 3, 10)
READING, WRITING = 500, 20  # tokens a second, at a speed of 1
SLOTS, CACHE = 4, 64_000
TURNS, OPENING, QUESTION, ANSWER = 8, 2000, 50, 200


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run(self, until: float = float("inf")) -> None:
        while self._due and self._due[0][0] <= until:
            self.now, _, action = heapq.heappop(self._due)
            action()


@dataclass
class Turn:
    chat: int
    number: int
    asked: float
    then: Callable[[], None]
    first_token: float = 0.0
    cached: int = 0

    @property
    def prompt(self) -> int:
        return OPENING + self.number * (QUESTION + ANSWER) + QUESTION

    def request(self) -> Request:
        def message(role, label, tokens):  # `measure` counts 4 bytes a token, and 4 tokens more
            return Message(role, [Text(f"{self.chat} {label}".ljust((tokens - 4) * 4))])

        messages = [message("system", "opening", OPENING)]
        for number in range(self.number + 1):
            messages += message("user", number, QUESTION), message("assistant", number, ANSWER)
        return Request(messages=messages[:-1])


class Machine:
    def __init__(self, clock: Clock, speed: int) -> None:
        self.connections = 0
        self._clock, self._speed = clock, speed
        self._running = 0
        self._line: deque[tuple[Turn, Callable[[Outcome], None]]] = deque()
        #: Tokens held for each chat, the least recently used first.
        self._cache: OrderedDict[int, int] = OrderedDict()

    def serve(self, turn: Turn, ended: Callable[[Outcome], None] = lambda outcome: None) -> None:
        self.connections += 1
        self._line.append((turn, ended))
        self._advance()

    def _advance(self) -> None:
        while self._line and self._running < SLOTS:
            turn, ended = self._line.popleft()
            self._running += 1
            turn.cached = self._cache.pop(turn.chat, 0)
            self._cache[turn.chat] = turn.prompt + ANSWER
            while sum(self._cache.values()) > CACHE:
                self._cache.popitem(last=False)
            token = 1 / (WRITING * self._speed)
            first = (turn.prompt - turn.cached) / (READING * self._speed) + token
            turn.first_token = self._clock.now + first - turn.asked
            outcome = Outcome(True, ANSWER, turn.cached, first, (ANSWER - 1) * token)
            seconds = first + outcome.writing_seconds
            self._clock.after(seconds, partial(self._finish, turn, partial(ended, outcome)))

    def _finish(self, turn: Turn, ended: Callable[[], None]) -> None:
        self._running -= 1
        self.connections -= 1
        ended()
        self._advance()
        turn.then()


Place = Callable[[Turn], None]
Policy = Callable[[Clock, list[Machine], random.Random], Place]


def round_robin(clock: Clock, machines: list[Machine], chance: random.Random) -> Place:
    rotation = itertools.cycle(machines)
    return lambda turn: next(rotation).serve(turn)


def least_connections(clock: Clock, machines: list[Machine], chance: random.Random) -> Place:
    return lambda turn: min(machines, key=lambda m: (m.connections, chance.random())).serve(turn)


def tokenferry(clock: Clock, machines: list[Machine], chance: random.Random) -> Place:
    """The scheduler is told what a relay would tell it, and has to find the speeds for itself."""
    scheduler = Scheduler()
    for machine in machines:
        scheduler.offer(Engine(machine, now=0), SLOTS, [Model("m", frozenset(["generate"]))], 0)

    def start(granted: list[Ticket]) -> None:
        for ticket in granted:
            ticket.seat.engine.handle.serve(ticket.handle, partial(release, ticket))

    def release(ticket: Ticket, outcome: Outcome) -> None:
        start(scheduler.release(ticket, outcome, clock.now))

    def place(turn: Turn) -> None:
        size = measure(turn.request())
        demand = Demand("m", size.needs, Demand.context_class(size.tokens))
        ticket = Ticket(demand, str(turn.chat), handle=turn, tokens=size.tokens, marks=size.marks)
        start(scheduler.submit(ticket, clock.now))
        if ticket.seat is None:  # a relay ticks each second, which matters only to one that waits
            clock.after(math.ceil(clock.now + LONGEST_HOLD) - clock.now + 1e-6, tick)

    def tick() -> None:
        start(scheduler.tick(clock.now))

    return place


@dataclass
class World:
    policy: Policy
    seed: int
    #: The mean of the exponential time between an answer and the next question.
    thinking: float
    clock: Clock = field(default_factory=Clock)
    answered: list[Turn] = field(default_factory=list)

    def __post_init__(self) -> None:
        chance = random.Random(f"fleet {self.seed}")
        machines = [Machine(self.clock, speed) for speed in chance.sample(SPEEDS, len(SPEEDS))]
        self._place = self.policy(self.clock, machines, chance)
        self._chats = itertools.count()

    def chat(self, then: Callable[[], None] = lambda: None) -> None:
        chat = next(self._chats)
        chance = random.Random(f"chat {self.seed} {chat}")  # the same under every policy

        def ask(number: int) -> None:
            def go_on() -> None:
                self.answered.append(turn)
                if number + 1 == TURNS:
                    then()
                else:
                    pause = self.thinking * chance.expovariate(1)
                    self.clock.after(pause, partial(ask, number + 1))

            self._place(turn := Turn(chat, number, self.clock.now, go_on))

        ask(0)


def capacity(thinking: float) -> float:
    """The most chats a second that least-connections finishes, with any number of them open."""

    def carried(open_chats: int, seconds: float = 2000) -> float:
        world = World(least_connections, 0, thinking)

        def again() -> None:
            world.chat(again)

        for _ in range(open_chats):
            again()
        world.clock.run(until=seconds)
        return len(world.answered) / TURNS / seconds

    return max(map(carried, (24, 32, 48, 64, 96, 128, 192, 256)))


def play(policy: Policy, seed: int, thinking: float, rate: float, chats: int) -> list[Turn]:
    """Every turn of so many chats, which begin at Poisson times. None is left out as a warm-up."""
    world, chance, when = World(policy, seed, thinking), random.Random(seed), 0.0
    for _ in range(chats):
        when += chance.expovariate(rate)
        world.clock.after(when, world.chat)
    world.clock.run()
    assert len(world.answered) == chats * TURNS
    return world.answered
