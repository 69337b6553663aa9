"""The steps of a scripted answer, and what every wire has in common."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]


@dataclass
class Say:
    text: str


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


Step = Say | Think | Call | End


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def data(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named(type: str, **fields: object) -> bytes:
    return f"event: {type}\n".encode() + data({"type": type, **fields})


class Wire(ABC):
    """One streamed reply to the request `body`."""

    content_type = "text/event-stream"

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = body.get("model", "")
        self.calls = 0

    def start(self) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        match step:
            case Say(text):
                return self.say(text)
            case Think(text, signature):
                return self.think(text, signature)
            case Call(name, fragments, id):
                self.calls += 1
                return self.call(name, fragments, id or f"call_{self.calls}")
        return self.end(step)

    def say(self, text: str) -> bytes:
        """Nothing, on a route that has no text. Likewise `think` and `call`."""
        return b""

    def think(self, text: str, signature: str) -> bytes:
        return b""

    def call(self, name: str, fragments: list[str], id: str) -> bytes:
        return b""

    @abstractmethod
    def end(self, end: End) -> bytes: ...

    @abstractmethod
    def error(self, message: str) -> bytes: ...
