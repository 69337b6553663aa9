"""Streaming clients, which judge each answer and note when its pieces came."""

import asyncio
import json
import random
import ssl
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

import aiohttp

from benchmarks.survival import dialects
from benchmarks.survival.answers import MODEL, QUESTION_MARK, calls_after, tokens_after
from benchmarks.survival.dialects import CALL_REASONS, READERS, CallPiece

_STREAM_SECONDS = 180
#: More than any answer with calls has.
_NO_LIMIT = 1000


class Arrival(NamedTuple):
    when: float
    #: How many characters of calls' arguments it brought.
    arguments: int = 0


@dataclass
class Stream:
    dialect: str
    question: str
    max_tokens: int
    text: str = ""
    #: It offers tools, so its answer ends in calls.
    tools: bool = False
    model: str = MODEL
    #: Each call, with its pieces added up.
    calls: list[CallPiece] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)
    tokens: int | None = None
    reason: str | None = None
    error: str | None = None
    #: The connection failed, so `error` is the client's own and no dialect's.
    cut_off: bool = False
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    started: float = 0.0
    ended: float = 0.0

    def request(self) -> tuple[str, dict]:
        return dialects.request(
            self.dialect, self.model, self.question, self.max_tokens, self.tools
        )

    def take(self, line: bytes) -> None:
        if not (payload := line.removeprefix(b"data: ").lstrip()).startswith(b"{"):
            return
        event = json.loads(payload)
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            self.error = payload.decode().strip()
            return
        reading = READERS[self.dialect](event)
        if reading.text or reading.calls:
            arguments = sum(len(piece.arguments) for piece in reading.calls)
            self.arrivals.append(Arrival(time.monotonic(), arguments))
        self.text += reading.text or ""
        for piece in reading.calls:
            self._add(piece)
        if reading.id:
            self.ids.add(reading.id)
        if reading.tokens is not None:
            self.tokens = reading.tokens
        self.reason = reading.reason or self.reason

    def _add(self, piece: CallPiece) -> None:
        """As the SDKs do, so a name that is sent twice shows as a wrong name."""
        for call in self.calls:
            if piece.index is not None and call.index == piece.index:
                call.name += piece.name
                call.arguments += piece.arguments
                return
        self.calls.append(piece)

    @property
    def fault(self) -> str | None:
        """None for an exact answer: the right text and calls, one id, and a proper end."""
        expected = list(islice(tokens_after(self.question, tools=self.tools), self.max_tokens))
        if self.error:
            return self.error
        if self.text != "".join(expected):
            return f"{self.text!r} in place of {''.join(expected)!r}"
        calls = [(call.name, call.arguments) for call in self.calls]
        if calls != (wanted := calls_after(self.question, self.text) if self.tools else []):
            return f"the calls {calls} in place of {wanted}"
        if len(self.ids) > 1:
            return f"{len(self.ids)} ids"
        if self.tools:
            return self._fault_after_calls()
        if self.tokens != len(expected):
            return f"ended with a count of {self.tokens} tokens, not {len(expected)}"
        return None

    def _fault_after_calls(self) -> str | None:
        """The count of tokens is not judged, since a call may have been written twice."""
        ids = [call.id for call in self.calls if call.id]
        if len(set(ids)) < len(ids):
            return "two calls have one id"
        if self.tokens is None or self.reason != CALL_REASONS.get(self.dialect):
            return f"ended with the reason {self.reason} and a count of {self.tokens} tokens"
        return None


def streams(seed: int, *, tools: bool = False) -> Iterator[Stream]:
    """Without end. About half of those that are only text run into their token limit.

    With `tools` a third end in calls: two in five, in the five dialects that have them.
    """
    chance = random.Random(seed)
    for number, dialect in enumerate(cycle(READERS)):
        question, limit = f"What is {seed}.{number}{QUESTION_MARK}", chance.randint(20, 70)
        calls = tools and dialect != "completions" and number % 5 < 2
        yield Stream(dialect, question, _NO_LIMIT if calls else limit, tools=calls)


def open_session(
    key: str, tls: ssl.SSLContext | None = None, seconds: float = _STREAM_SECONDS
) -> aiohttp.ClientSession:
    """`seconds` is the longest that a request may take."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        headers={"authorization": f"Bearer {key}"},
        timeout=aiohttp.ClientTimeout(total=seconds),
    )


async def fetch(session: aiohttp.ClientSession, url: str, stream: Stream) -> None:
    """Ask once. Nothing is sent again, so every recovery is the relay's."""
    path, body = stream.request()
    stream.started = time.monotonic()
    try:
        async with session.post(url + path, json=body) as response:
            stream.status, stream.headers = response.status, dict(response.headers)
            if response.status != 200:
                stream.error = f"{response.status} {await response.text()}"
            async for line in response.content:
                stream.take(line)
    except (aiohttp.ClientError, TimeoutError) as error:
        stream.error, stream.cut_off = repr(error), True
    stream.ended = time.monotonic()


async def fetch_all(
    url: str, key: str, wanted: Iterable[Stream], at_once: int, tls: ssl.SSLContext | None = None
) -> list[Stream]:
    wanted, done = iter(wanted), []

    async def client() -> None:
        for stream in wanted:
            await fetch(session, url, stream)
            done.append(stream)

    async with open_session(key, tls) as session:
        await asyncio.gather(*(client() for _ in range(at_once)))
    return done
