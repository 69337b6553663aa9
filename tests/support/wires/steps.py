"""The steps of a scripted answer, and what every wire has in common."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass
class Say:
    """The `logprob` is sent if the request asks for it, on OpenAI's chat and Ollama's wires."""

    text: str
    logprob: float | None = None


@dataclass
class Think:
    """A signature seals the thinking so far, on the wires that have signatures."""

    text: str
    signature: str = ""


@dataclass
class Call:
    name: str
    fragments: list[str]
    id: str = ""


@dataclass
class End:
    reason: Literal["stop", "length", "tool_calls"] = "stop"
    input: int = 12  # includes `cached`
    output: int = 3
    cached: int = 0
    #: More fields for the last choice, on OpenAI's chat and completions wires.
    choice: Json = field(default_factory=dict)


@dataclass
class Fields:
    """More fields for the message, on OpenAI's chat wire."""

    fields: Json


Step = Say | Think | Call | Fields | End


@dataclass
class Refuse:
    """Answer with this status and JSON in place of a stream."""

    status: int
    body: object
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class InBand:
    """Send the wire's own error, and end the body."""

    message: str


@dataclass
class Raw:
    data: bytes


def joined(steps: list[Step], kind: type[Say | Think]) -> str:
    return "".join(step.text for step in steps if isinstance(step, kind))


def calls_in(steps: list[Step]) -> list[tuple[str, str, str]]:
    """The id, name and arguments of each."""
    calls = enumerate((step for step in steps if isinstance(step, Call)), 1)
    return [(call.id or f"call_{n}", call.name, "".join(call.fragments)) for n, call in calls]


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def data(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named(type: str, **fields: object) -> bytes:
    return f"event: {type}\n".encode() + data({"type": type, **fields})


def scored(text: str, logprob: float) -> Json:
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


class Wire(ABC):
    """One reply to the request `body`."""

    content_type = "text/event-stream"

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = body.get("model", "")
        self.calls = 0

    @property
    def streamed(self) -> bool:
        """If not, the reply is what `whole` makes of all the steps."""
        return True

    def whole(self, steps: list[Step], end: End) -> Json:
        raise NotImplementedError

    def start(self) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        match step:
            case Say(text, logprob) if logprob is not None and self.body.get("logprobs"):
                return self.say_scored(text, logprob)
            case Say(text):
                return self.say(text)
            case Fields(fields):
                return self.fields(fields)
            case Think(text, signature):
                return self.think(text, signature)
            case Call(name, fragments, id):
                self.calls += 1
                return self.call(name, fragments, id or f"call_{self.calls}")
        return self.end(step)

    def say(self, text: str) -> bytes:
        """Nothing, on a route that has no text. Likewise `think` and `call`."""
        return b""

    def say_scored(self, text: str, logprob: float) -> bytes:
        return self.say(text)

    def fields(self, fields: Json) -> bytes:
        return b""

    def think(self, text: str, signature: str) -> bytes:
        return b""

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        return b""

    @abstractmethod
    def end(self, end: End) -> bytes: ...

    @abstractmethod
    def error(self, message: str) -> bytes: ...
