"""What a client has been told so far, and the checking of what a worker adds to it."""

from typing import assert_never

from msgspec import structs

from tokenferry.pipeline.request import ClientRequest
from tokenferry.turn.events import (
    ArgumentsDelta,
    CallStart,
    Choice,
    Done,
    Dropped,
    Event,
    Extra,
    Failed,
    Opaque,
    Signature,
    TextDelta,
    ThinkingDelta,
    Usage,
    Vector,
)
from tokenferry.turn.failure import Failure, Kind


def _misbehaved(how: str) -> Failure:
    return Failure(Kind.ENGINE_ERROR, f"the worker sent {how}")


class Transcript:
    def __init__(self, ask: ClientRequest) -> None:
        self._ask = ask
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
        self._earlier = (0, 0)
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
        generating = self._ask.operation == "generate"
        if type(event) is TextDelta and generating:
            self.text.append(event.text)
            self.tokens += event.tokens
            if self._in_call:
                self._in_call.discard(self._choice)
            return event
        match event:
            case Failed():
                raise event.failure()
            case Done():
                return self._complete(event)
            case Dropped(fields):
                self.dropped = fields
                return None
            case Vector(data):
                self._vectors += 1
                if self._vectors > self._ask.vectors or len(data) % 8:
                    raise _misbehaved("an embedding that was not asked for")
            case Opaque():
                if self._ask.operation != "rerank":
                    raise _misbehaved("a reply of the wrong kind")
            case _ if not generating:
                raise _misbehaved("a reply of the wrong kind")
            case _:
                return self._admit_generated(event)
        return event

    def _admit_generated(
        self,
        event: TextDelta | ThinkingDelta | CallStart | ArgumentsDelta | Choice | Signature | Extra,
    ) -> Event | None:
        match event:
            case TextDelta() | ThinkingDelta():
                self.tokens += event.tokens
                self._other_tokens += event.tokens
                self._in_call.discard(self._choice)
            case CallStart():
                self.cannot_resume = True
                self._in_call.add(self._choice)
            case ArgumentsDelta():
                if self._choice not in self._in_call:
                    raise _misbehaved("arguments outside a tool call")
                self.tokens += event.tokens
                self._other_tokens += event.tokens
            case Choice(index):
                if index >= self._ask.choices:
                    raise _misbehaved("more choices than were asked for")
                self._choice, self.cannot_resume = index, True
                return event if self._ask.choices > 1 else None
            case Signature(origin) | Extra(origin):
                if origin != self._ask.dialect.name:
                    return None
                self.cannot_resume |= isinstance(event, Extra) and not event.incidental
                if not (isinstance(event, Extra) and event.incidental):
                    self._in_call.discard(self._choice)
            case _:
                assert_never(event)
        return event

    def _complete(self, done: Done) -> Done:
        """Count the whole answer: to the engine that continued it, its start was prompt."""
        if self._vectors != self._ask.vectors:
            raise _misbehaved("too few embeddings")
        text_before, before = self._earlier
        told = done.usage or Usage()
        prompt = max(told.input - text_before, 0) or self._ask.measure.tokens
        self.usage = Usage(
            input=prompt,
            output=before + told.output if told.output else self.tokens,
            cached=min(told.cached, prompt),
            thinking=min(told.thinking, told.output),
        )
        native = done.extra and done.extra.origin == self._ask.dialect.name and not before
        return structs.replace(done, usage=self.usage, extra=done.extra if native else None)
