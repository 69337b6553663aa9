"""Streaming clients in six dialects, which judge each answer and note when its pieces came."""

import asyncio
import json
import random
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice

import aiohttp

from benchmarks.survival.engine import MODEL, QUESTION_MARK, tokens_after

#: What one event says: text, the answer's id, and its length in tokens if this is its proper end.
Reading = tuple[str | None, str | None, int | None]
_STREAM_SECONDS = 180


def _read_openai(event: dict) -> Reading:
    choice = (event.get("choices") or [{}])[0]
    text = choice.get("text") or choice.get("delta", {}).get("content")
    return text, event.get("id"), (event.get("usage") or {}).get("completion_tokens")


def _read_responses(event: dict) -> Reading:
    text = event["delta"] if event["type"] == "response.output_text.delta" else None
    response = event.get("response", {})
    ended = event["type"] in ("response.completed", "response.incomplete")
    return text, response.get("id"), response["usage"]["output_tokens"] if ended else None


def _read_anthropic(event: dict) -> Reading:
    tokens = event["usage"]["output_tokens"] if event["type"] == "message_delta" else None
    return event.get("delta", {}).get("text"), event.get("message", {}).get("id"), tokens


def _read_gemini(event: dict) -> Reading:
    candidate = (event.get("candidates") or [{}])[0]
    text = "".join(part.get("text", "") for part in candidate.get("content", {}).get("parts", ()))
    tokens = event["usageMetadata"]["candidatesTokenCount"] if "finishReason" in candidate else None
    return text, event.get("responseId"), tokens


def _read_ollama(event: dict) -> Reading:
    return event.get("message", {}).get("content"), None, event.get("eval_count")


READERS: dict[str, Callable[[dict], Reading]] = {
    "chat": _read_openai,
    "completions": _read_openai,
    "responses": _read_responses,
    "anthropic": _read_anthropic,
    "gemini": _read_gemini,
    "ollama": _read_ollama,
}


@dataclass
class Stream:
    dialect: str
    question: str
    max_tokens: int
    text: str = ""
    #: For each piece, when it came and how long the text then was.
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)
    tokens: int | None = None
    error: str | None = None
    #: The connection failed, so `error` is the client's own and no dialect's.
    cut_off: bool = False
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    started: float = 0.0
    ended: float = 0.0

    def request(self) -> tuple[str, dict]:
        question, limit = self.question, self.max_tokens
        body = {"model": MODEL, "stream": True}
        chat = body | {"messages": [{"role": "user", "content": question}]}
        counted = {"max_tokens": limit, "stream_options": {"include_usage": True}}
        contents = [{"role": "user", "parts": [{"text": question}]}]
        return {
            "chat": ("/v1/chat/completions", chat | counted),
            "completions": ("/v1/completions", body | counted | {"prompt": question}),
            "responses": ("/v1/responses", body | {"input": question, "max_output_tokens": limit}),
            "anthropic": ("/v1/messages", chat | {"max_tokens": limit}),
            "gemini": (
                f"/v1beta/models/{MODEL}:streamGenerateContent?alt=sse",
                {"contents": contents, "generationConfig": {"maxOutputTokens": limit}},
            ),
            "ollama": ("/api/chat", chat | {"options": {"num_predict": limit}}),
        }[self.dialect]

    def take(self, line: bytes) -> None:
        if not (payload := line.removeprefix(b"data: ")).startswith(b"{"):
            return
        event = json.loads(payload)
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            self.error = payload.decode().strip()
            return
        text, id, tokens = READERS[self.dialect](event)
        if text:
            self.text += text
            self.arrivals.append((time.monotonic(), len(self.text)))
        if id:
            self.ids.add(id)
        if tokens is not None:
            self.tokens = tokens

    @property
    def fault(self) -> str | None:
        """None for an exact answer: the right text and token count, one id, and a proper end."""
        expected = list(islice(tokens_after(self.question), self.max_tokens))
        if self.error:
            return self.error
        if self.text != "".join(expected):
            return f"{self.text!r} in place of {''.join(expected)!r}"
        if self.tokens != len(expected):
            return f"ended with a count of {self.tokens} tokens, not {len(expected)}"
        return f"{len(self.ids)} ids" if len(self.ids) > 1 else None

    def pause_at(self, offset: int) -> float | None:
        """The time between the piece that ended at `offset` and the next."""
        before = [when for when, length in self.arrivals if length <= offset]
        after = [when for when, length in self.arrivals if length > offset]
        return after[0] - before[-1] if before and after else None


def streams(seed: int) -> Iterator[Stream]:
    """Without end. About half of them run into their token limit."""
    chance = random.Random(seed)
    for number, dialect in enumerate(cycle(READERS)):
        yield Stream(dialect, f"What is {seed}.{number}{QUESTION_MARK}", chance.randint(20, 70))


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

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        headers={"authorization": f"Bearer {key}"},
        timeout=aiohttp.ClientTimeout(total=_STREAM_SECONDS),
    ) as session:
        await asyncio.gather(*(client() for _ in range(at_once)))
    return done
