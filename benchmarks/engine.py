"""A paced stand-in for an engine: `python -m benchmarks.engine PORT openai|ollama`.

A token is the monotonic clock in microseconds, so a reader on this machine can tell how long it
travelled. As with continuous batching, each tick gives every stream that is due one token, in a
write of its own. The prompt's cue sets the pace.
"""

import asyncio
import gc
import re
import sys
import time
from collections import defaultdict
from typing import Any, NamedTuple

import httptools
import msgspec
import uvloop
from msgspec.json import encode

MODEL = "bench"
TICK = 0.02
_BURST = 100
_CUE = re.compile(rb"cue (\d+) (\w+) (\w*);")


def cue(rate: float = 50, *, silent: bool = False, tag: str = "") -> str:
    """How a prompt starts.

    A rate of 0 is as fast as the reader takes tokens. A silent engine never answers. `/stats` gives
    the times at which a tagged request arrived and its socket closed.
    """
    return f"cue {round(1 / rate / TICK) if rate else 0} {'silent' if silent else 'talk'} {tag};"


def now_us() -> int:
    return time.monotonic_ns() // 1000


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _completion(kind: str, choice: dict[str, Any], **more: Any) -> bytes:
    head = {"id": "chatcmpl-0123456789abcdef", "object": kind, "created": 1, "model": MODEL}
    return encode(head | {"choices": [{"index": 0, "finish_reason": None} | choice]} | more)


def _event(choice: dict[str, Any], **more: Any) -> bytes:
    return b"data: %b\n\n" % _completion("chat.completion.chunk", choice, **more)


def _line(text: str, **more: Any) -> bytes:
    message = {"role": "assistant", "content": text}
    head = {"model": MODEL, "created_at": "2025-01-01T00:00:00.000000000Z", "message": message}
    return encode(head | more) + b"\n"


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": 8, "completion_tokens": tokens, "total_tokens": 8 + tokens}


class Wire(NamedTuple):
    head: bytes
    token: bytes
    end: Any  # the count of tokens -> bytes
    pages: dict[bytes, Any]


_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
_WHOLE = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_TAGS = {"models": [{"name": MODEL, "digest": "0" * 64, "context_length": 2**17}]}
WIRES = {
    "openai": Wire(
        _STREAM % b"text/event-stream"
        + _chunk(_event({"delta": {"role": "assistant", "content": ""}})),
        _event({"delta": {"content": "~%d~"}}),
        lambda n: (
            _event({"delta": {}, "finish_reason": "length"}, usage=_usage(n)) + b"data: [DONE]\n\n"
        ),
        {b"/v1/models": {"object": "list", "data": [{"id": MODEL, "object": "model"}]}},
    ),
    "ollama": Wire(
        _STREAM % b"application/x-ndjson",
        _line("~%d~", done=False),
        lambda n: _line("", done=True, done_reason="length", prompt_eval_count=8, eval_count=n),
        {b"/api/tags": _TAGS, b"/api/ps": _TAGS, b"/api/show": {"capabilities": ["completion"]}},
    ),
}


class _Options(msgspec.Struct):
    num_predict: int = 0


class _Ask(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 0
    max_completion_tokens: int = 0
    options: _Options = msgspec.field(default_factory=_Options)


class Engine:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.tick = 0
        self.held = False
        self.due: defaultdict[int, list[Connection]] = defaultdict(list)
        self.stats: dict[str, Any] = {"tokens": 0, "arrived": {}, "closed": {}}

    async def serve(self, port: int) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_server(lambda: Connection(self), "127.0.0.1", port, backlog=8192)
        deadline = time.monotonic()
        while True:
            deadline = max(deadline + TICK, time.monotonic())
            await asyncio.sleep(deadline - time.monotonic())
            if self.held:
                continue
            self.tick += 1
            for connection in self.due.pop(self.tick, ()):
                connection.step()


class Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parser: Any = httptools.HttpRequestParser(self)
        self._pieces: list[bytes] = []
        self._path = b""
        self._tag = ""
        self._every = self._sent = self._stamp = self.left = 0
        self._paused = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.left, self._parser = 0, None
        if self._tag:
            self._engine.stats["closed"][self._tag] = now_us()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        if not self._every:
            self._pour()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        engine, path, body = self._engine, self._path, b"".join(self._pieces)
        self._path, self._pieces = b"", []
        if path in (b"/v1/chat/completions", b"/api/chat"):
            self._chat(body)
        elif path in engine.wire.pages:
            self._reply(encode(engine.wire.pages[path]))
        elif path == b"/stats":
            self._reply(encode(engine.stats))
        elif path == b"/finish":  # makes every paced stream's next token its last
            for connections in engine.due.values():
                for connection in connections:
                    connection.left = min(connection.left, 1)
            self._reply(b"{}")
        elif path in (b"/hold", b"/go"):  # stops every paced stream, and lets them go on
            engine.held = path == b"/hold"
            self._reply(b"{}")
        elif path == b"/health":
            self._reply(b'{"ok":true}')
        else:
            self._reply(b'{"error":{"message":"not found"}}', b"404 Not Found")

    def _reply(self, data: bytes, status: bytes = b"200 OK") -> None:
        self._transport.write(_WHOLE % (status, len(data), data))

    def _chat(self, body: bytes) -> None:
        if (found := _CUE.search(body)) is None:
            return self._reply(b'{"error":{"message":"no cue"}}', b"400 Bad Request")
        self._every, self._tag, self._sent = int(found[1]), found[3].decode(), 0
        if self._tag:
            self._engine.stats["arrived"][self._tag] = now_us()
        if found[2] == b"silent":
            return None
        ask = msgspec.json.decode(body, type=_Ask)
        tokens = ask.max_tokens or ask.max_completion_tokens or ask.options.num_predict
        if not ask.stream:
            start = now_us()
            text = "".join(f"~{start + n}~" for n in range(tokens))
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "length"}
            return self._reply(_completion("chat.completion", choice, usage=_usage(tokens)))
        self.left = tokens
        self._transport.write(self._engine.wire.head)
        return self.step() if self._every else self._pour()

    def step(self) -> None:
        if self.left:
            engine = self._engine
            self._send(_chunk(engine.wire.token % now_us()), 1)
            if self.left:
                engine.due[engine.tick + self._every].append(self)

    def _pour(self) -> None:
        if self.left and not self._paused:
            count, token = min(self.left, _BURST), self._engine.wire.token
            start = max(now_us(), self._stamp)  # readers count only stamps that rise
            self._stamp = start + count
            self._send(b"".join(_chunk(token % n) for n in range(start, self._stamp)), count)
            if self.left:
                asyncio.get_running_loop().call_soon(self._pour)

    def _send(self, data: bytes, count: int) -> None:
        self._engine.stats["tokens"] += count
        self._sent += count
        self.left -= count
        if not self.left:
            data += _chunk(self._engine.wire.end(self._sent)) + b"0\r\n\r\n"
        self._transport.write(data)


if __name__ == "__main__":
    gc.disable()  # a collection would look like the proxy's delay, and nothing here makes cycles
    uvloop.run(Engine(WIRES[sys.argv[2]]).serve(int(sys.argv[1])))
