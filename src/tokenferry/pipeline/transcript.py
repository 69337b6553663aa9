"""What a client has been told so far, and the checking of what a worker adds to it."""

import itertools
from collections.abc import Iterator
from typing import assert_never

from msgspec import structs

from tokenferry.pipeline.request import ClientRequest
from tokenferry.turn import events
from tokenferry.turn.events import Done, Event, Extra, TextDelta, Usage, Vector
from tokenferry.turn.failure import Failure, Kind


def _misbehaved(how: str) -> Failure:
    return Failure(Kind.ENGINE_ERROR, f"the worker sent {how}")


class Transcript:
    """With `holds_calls`, the first tool call and all that follows it are held to the answer's end.

    No engine can be made to go on after a call, so one that the client had could be followed only
    by a repetition or by a different plan. Held, all can be written afresh after the text.
    """

    def __init__(self, request: ClientRequest, *, holds_calls: bool = False) -> None:
        self._request = request
        self._holds_calls = holds_calls
        self._held: list[Event] = []
        self._before_held = (0, 0, False)
        self._takes_text = TextDelta in request.operation.events
        self.text: list[str] = []
        self.tokens = 0
        self._other_tokens = 0  # those that are not text
        self.dropped: list[str] = []
        #: It holds something that another engine could not carry on from.
        self.cannot_resume = False
        self.usage: Usage | None = None
        self._vectors = 0
        self._choice = 0
        self._in_call: set[int] = set()  # the choices whose latest block is a tool call
        self._earlier = (0, 0)  # tokens from earlier attempts: of text, and in all
        self._served: dict[str, int] = {}
        self._owner: str | None = None

    def begin_attempt(self, owner: str | None) -> None:
        """`owner` is the worker's, who earns what is written from here on."""
        self._served = self.served()
        self._owner = owner
        self._earlier = self.tokens - self._other_tokens, self.tokens

    def served(self) -> dict[str, int]:
        """Tokens by the owner of the worker that wrote them."""
        if self._owner is None:
            return self._served
        total = self._served.get(self._owner, 0) + self.tokens - self._earlier[1]
        return self._served | {self._owner: total}

    def admit(self, event: Event) -> Event | None:
        """Return the event as the client should have it, if at all. Raises for a failed attempt."""
        if type(event) is TextDelta and self._takes_text and not self._held:
            self.add_text(event)
            if self._in_call:
                self._in_call.discard(self._choice)
            return event
        match event:
            case events.Failed():
                raise event.failure()
            case Done():
                return self._complete(event)
            case events.Dropped(fields):
                self.dropped = fields
                return None
            case _ if type(event) not in self._request.operation.events:
                raise _misbehaved("a reply of the wrong kind")
            case Vector(data):
                self._vectors += 1
                if self._vectors > self._request.inputs or len(data) % 8:
                    raise _misbehaved("an embedding that was not asked for")
            case events.Opaque():
                pass
            case TextDelta() | events.ThinkingDelta():
                self.tokens += event.tokens
                self._other_tokens += event.tokens
                self._in_call.discard(self._choice)
            case events.CallStart():
                if not self._held:
                    self._before_held = self.tokens, self._other_tokens, self.cannot_resume
                self.cannot_resume = True
                self._in_call.add(self._choice)
            case events.ArgumentsDelta():
                if self._choice not in self._in_call:
                    raise _misbehaved("arguments outside a tool call")
                self.tokens += event.tokens
                self._other_tokens += event.tokens
            case events.Choice(index):
                if index >= self._request.choices:
                    raise _misbehaved("more choices than were asked for")
                self._choice, self.cannot_resume = index, True
                return event if self._request.choices > 1 else None
            case events.Signature(origin) | Extra(origin):
                if origin != self._request.dialect.name:
                    return None
                if not (isinstance(event, Extra) and event.incidental):
                    self.cannot_resume |= isinstance(event, Extra)
                    self._in_call.discard(self._choice)
            case _:
                assert_never(event)
        if self._held or (self._holds_calls and type(event) is events.CallStart):
            self._held.append(event)
            return None
        return event

    def add_text(self, event: TextDelta) -> None:
        """All that `admit` does with text while `is_in_text` holds."""
        self.text.append(event.text)
        self.tokens += event.tokens

    @property
    def is_in_text(self) -> bool:
        return self._takes_text and not (self._held or self._in_call)

    @property
    def holds_events(self) -> bool:
        return bool(self._held)

    def release_calls(self) -> Iterator[Event]:
        """What was held, for the client to have just before `Done`."""
        held, self._held = self._held, []
        for kind, run in itertools.groupby(held, type):
            if kind is events.ArgumentsDelta:
                yield kind("".join(e.text for e in run if isinstance(e, events.ArgumentsDelta)))
            else:
                yield from run

    def discard_calls(self) -> None:
        """Their attempt has failed, so the answer is back where the client has it."""
        if self._held:
            self.tokens, self._other_tokens, self.cannot_resume = self._before_held
            self._held, self._in_call = [], set()

    def _complete(self, done: Done) -> Done:
        """Count the whole answer: to the engine that continued it, its start was prompt."""
        if Vector in self._request.operation.events and self._vectors != self._request.inputs:
            raise _misbehaved("too few embeddings")
        text_before, before = self._earlier
        told = done.usage or Usage()
        prompt = max(told.input - text_before, 0) or self._request.measure.tokens
        self.usage = Usage(
            input=prompt,
            output=before + told.output if told.output else self.tokens,
            cached=min(told.cached, prompt),
            thinking=min(told.thinking, told.output),
            units=told.units or self._request.units,
        )
        native = done.extra and done.extra.origin == self._request.dialect.name and not before
        return structs.replace(done, usage=self.usage, extra=done.extra if native else None)
