"""An engine whose text is predictable, and which describes itself as llama-server does.

Each token is a function of the question and of all the text before it. A continuation that is
given one character too few or too many therefore goes on differently from the true answer.
"""

import asyncio
import json
import socket
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from types import SimpleNamespace

from aiohttp import web

from tests.support.personas import LlamaCpp
from tests.support.wires import WIRES, End

MODEL = "oracle"
PROMPT_TOKENS = 10
#: Ends every question, so that a text completion can be told from its prompt.
QUESTION_MARK = "?"
_WORDS = (
    *" the| ferry| crosses| a| wide| river| at| dawn|ing|s|,|.| Fähre| 渡し| ⛴| 🌊".split("|"),
    *(" ", "\n", "\n\n", "\r\n", "\t", ' "', "\\", "\u2028", " data: ", " [DONE]"),
)


def tokens_after(question: str, text: str = "") -> Iterator[str]:
    """The rest of the answer that begins with `text`. Whole ones have 80 to 200 characters."""
    state = zlib.crc32(question.encode())
    left = 80 + state % 121 - len(text)
    state = zlib.crc32(text.encode(), state)
    while left > 0:
        word = _WORDS[state % len(_WORDS)]
        yield word
        state, left = zlib.crc32(word.encode(), state), left - len(word)


def tokens_in(question: str, text: str) -> int | None:
    """How many tokens of the true answer `text` is. None if the answer does not begin so."""
    starts = list(accumulate(tokens_after(question), initial=""))
    return starts.index(text) if text in starts else None


@dataclass
class Attempt:
    worker: str
    started: float
    #: Characters of the answer that it was given to go on from.
    offset: int


class Oracle:
    """Serves every worker, each on a port of its own, and notes who asked for what."""

    def __init__(self, slots: int, tokens_per_second: float) -> None:
        self.urls: dict[str, str] = {}
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        self._gap = 1 / tokens_per_second
        self._persona = LlamaCpp(SimpleNamespace(models=[MODEL]), slots=slots, can=())

    def continued(self, question: str) -> bool:
        return any(attempt.offset for attempt in self.attempts[question])

    @asynccontextmanager
    async def serving(self, workers: list[str]) -> AsyncIterator[None]:
        runners = []
        try:
            for worker in workers:
                server = web.Server(lambda request, worker=worker: self._handle(worker, request))
                runners.append(runner := web.ServerRunner(server, shutdown_timeout=0.1))
                await runner.setup()
                listener = socket.create_server(("127.0.0.1", 0))
                await web.SockSite(runner, listener, backlog=1024).start()
                self.urls[worker] = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield
        finally:
            for runner in runners:
                await runner.cleanup()

    async def _handle(self, worker: str, request: web.BaseRequest) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):  # its worker was killed
            raw = await request.read()
            body = json.loads(raw) if raw else None
            asked = SimpleNamespace(path=request.path, raw=raw, body=body)
            if (dialect := self._persona.dialect_of(asked)) is None:
                status, value = self._persona.reply(asked)
                return web.json_response(value, status=status)
            await response.prepare(request)
            await self._answer(worker, dialect, body, response)
        return response

    async def _answer(
        self, worker: str, dialect: str, body: dict, response: web.StreamResponse
    ) -> None:
        whole = body.get("prompt") or "".join(message["content"] for message in body["messages"])
        question, mark, begun = whole.partition(QUESTION_MARK)
        question += mark
        self.attempts[question].append(Attempt(worker, time.monotonic(), len(begun)))
        wire, rest = WIRES[dialect](body), tokens_after(question, begun)
        tokens = list(islice(rest, body.get("max_tokens")))
        await response.write(wire.start())
        for token in tokens:
            await asyncio.sleep(self._gap)
            await response.write(wire.say(token))
        reason = "length" if next(rest, None) else "stop"
        # As a real engine does, it counts the answer so far as part of its prompt.
        prompt = PROMPT_TOKENS + (tokens_in(question, begun) or 0)
        await response.write_eof(wire.end(End(reason, prompt, len(tokens))))
