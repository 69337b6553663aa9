"""The path through the codecs that relay and worker take, with no I/O."""

import copy
import json
from collections.abc import Iterable
from typing import Any

from tests.support.wires import WIRES, Step
from tokenferry.dialects.table import DIALECTS, read_leniently, read_request
from tokenferry.dialects.wire import dumps
from tokenferry.turn.events import Done, Event, Extra, Signature, Usage
from tokenferry.turn.failure import Failure
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

CHAT, RESPONSES, OLLAMA = "openai.chat", "openai.responses", "ollama.chat"
MESSAGES, GEMINI = "anthropic.messages", "gemini.generate"
#: The dialects that hold a conversation, on either side.
TALKERS = (CHAT, RESPONSES, MESSAGES, GEMINI, OLLAMA)
STREAMERS = (*TALKERS, "openai.completions", "ollama.generate")
CLIENTS = (*STREAMERS, "textgen.generate", "textgen.chat")

USER = {"role": "user", "content": "Hi"}
HELLO: dict[str, Json] = {
    CHAT: {"messages": [USER], "stream_options": {"include_usage": True}},
    RESPONSES: {"input": [USER]},
    MESSAGES: {"messages": [USER], "max_tokens": 100},
    GEMINI: {
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
        "generationConfig": {"thinkingConfig": {"includeThoughts": True}},
    },
    OLLAMA: {"messages": [USER]},
    "openai.completions": {"prompt": "Hi", "stream_options": {"include_usage": True}},
    "ollama.generate": {"prompt": "Hi", "raw": True},
    "textgen.generate": {"prompt": "Hi"},
    "textgen.chat": {"user_input": "Hi"},
}


def hello(client: str, **more: Any) -> Json:
    return copy.deepcopy(HELLO[client]) | more


def asking(client: str, part: Json) -> Json:
    if client == GEMINI:
        return {"contents": [{"parts": [part]}]}
    return {"input" if client == RESPONSES else "messages": [{"role": "user", "content": [part]}]}


def read(client: str, body: Json | None = None) -> Request:
    _, request = read_request(DIALECTS[client], dumps(hello(client) if body is None else body))
    request.model = "m"
    return request


def forward(
    client: str, body: Json, engine: str, continuation: str = "", **overrides: Any
) -> tuple[Json, Request]:
    """What an engine is sent for a client's body."""
    reading = read_leniently if client == engine else read_request
    fields, request = reading(DIALECTS[client], dumps(body))
    for name, value in ({"model": "m"} | overrides).items():
        setattr(request, name, value)
    if continuation:
        request.continue_from(continuation)
    side = DIALECTS[engine].engine
    if client == engine:
        sent = side.adopt(fields, request, continuation)
    else:
        request.dropped += request.hints
        sent = side.write(request)
    return json.loads(dumps(sent)), request


def sent(client: str, body: Json, engine: str, continuation: str = "", **overrides: Any) -> Json:
    return forward(client, body, engine, continuation, **overrides)[0]


def understood(client: str, body: Json, engine: str, continuation: str = "") -> Request:
    """What an engine is sent, in a form that is the same for every engine."""
    return read(engine, sent(client, body, engine, continuation))


def render(engine: str, steps: Iterable[Step], body: Json | None = None) -> bytes:
    wire = WIRES[engine](body or {"stream_options": {"include_usage": True}})
    return wire.start() + b"".join(map(wire.step, steps))


def decode(engine: str, *pieces: bytes, request: Request | None = None) -> list[Event]:
    reader = DIALECTS[engine].engine.reader(request or Request())
    for piece in pieces:
        reader.feed(piece)
    reader.end()
    return reader.events


def added_up(events: Iterable[Event]) -> Reply:
    reply = Reply()
    for event in events:
        reply.add(event)
    return reply


def content(events: Iterable[Event]) -> list[tuple[str, str]]:
    blocks = added_up(events).blocks
    return [(block.name or block.kind, block.text) for block in blocks if block.kind != "extra"]


def _shown(client: str, events: Iterable[Event]) -> Iterable[Event]:
    for event in events:
        if isinstance(event, Done):
            extra = event.extra if event.extra and event.extra.origin == client else None
            usage = event.usage or Usage()
            yield Done(event.reason, usage, event.stop_sequence, event.other_reasons, extra)
        elif not isinstance(event, Extra | Signature) or event.origin == client:
            yield event


def stream(
    client: str,
    events: Iterable[Event],
    request: Request | None = None,
    *,
    failure: Failure | None = None,
    restless: bool = False,
) -> bytes:
    """`restless` puts a keep-alive before every event."""
    writer = DIALECTS[client].writer(request or read(client), "id1", 1700000000.0)
    out = writer.start()
    for event in _shown(client, events):
        out += (writer.keep_alive() if restless else b"") + writer.write(event)
    return out + (writer.fail(failure) if failure else b"")


def whole(client: str, events: Iterable[Event], request: Request | None = None) -> Json:
    writer = DIALECTS[client].writer(request or read(client), "id1", 1700000000.0)
    return json.loads(dumps(writer.whole(added_up(_shown(client, events)))))


def payloads(data: bytes) -> list[Json]:
    lines = (line.removeprefix(b"data: ") for line in data.split(b"\n"))
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def sse(*values: Json) -> bytes:
    return b"".join(b"data: %b\n\n" % dumps(value) for value in values)


def chat_stream(*deltas: Json, reason: str = "stop") -> bytes:
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    return sse(*({"choices": [choice]} for choice in choices)) + b"data: [DONE]\n\n"
