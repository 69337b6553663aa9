"""A request and its machine, with no sockets and no clock."""

import json

from tokenferry.dialects import openai
from tokenferry.pipeline.attempts import Arrived, Attempts, Broke, Granted
from tokenferry.pipeline.operation import GENERATE
from tokenferry.pipeline.request import ClientRequest
from tokenferry.scheduler import Demand, Engine, Seat
from tokenferry.turn.failure import Failure
from tokenferry.turn.measure import measure
from tokenferry.turn.models import Model

DEMAND = Demand("m", frozenset(["generate"]))
FIRST_TOKEN, STALL = 20, 5


def client_request(operation=GENERATE, dialect=openai.CHAT, headers=None, **fields):
    fields = {"model": "m", "messages": [{"role": "user", "content": "hi"}], **fields}
    body = json.dumps(fields).encode()
    parsed = operation.read(dialect, body, "")
    return ClientRequest(operation, dialect, body, parsed, measure(parsed), (headers or {}).get, 0)


def seat(*, trusted=True, abilities=("generate", "prefill")):
    return Seat(Engine(None, now=0, trusted=trusted), "m", Model("m", frozenset(abilities)))


class Run:
    def __init__(self, tries=3, **request):
        self.machine = Attempts(client_request(**request), tries, FIRST_TOKEN, STALL)
        self.now = 0.0
        self.action = self.step(Arrived([DEMAND]))

    def step(self, event):
        self.action = self.machine.step(event, self.now)
        return self.action

    def grant(self, on=None, **more):
        self.step(Granted(on or seat(), self.action.demands[0], **more))
        self.machine.transcript.begin_attempt(None)
        return self.action

    def attempt(self, kind, *events, on=None, seen=None, **failure):
        """One attempt that gives `events`, which a streaming client sees, and fails."""
        self.grant(on)
        for event in events:
            self.machine.transcript.admit(event)
        seen = bool(events or self.machine.transcript.text) if seen is None else seen
        return self.step(Broke(Failure(kind, "it broke", **failure), seen))
