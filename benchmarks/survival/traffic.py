"""The requests that load a slow link in each of the ways that could make it look dead."""

import random
import time
from dataclasses import dataclass, replace

import aiohttp

from benchmarks.survival.answers import MODEL, vector_of
from benchmarks.survival.clients import Stream, fetch, streams

THINKER = "thinker"
#: About 100 KB of vectors, which fill a slow uplink for 7 s.
_BATCH = 16
#: These fill a slow downlink for 7 to 20 s.
_LARGE_BYTES = (100_000, 300_000)


@dataclass
class Outcome:
    kind: str
    #: The one that began the answer. Empty if none did, or if the relay did not say.
    worker: str
    fault: str | None
    seconds: float


class Traffic:
    """Each public method makes one request and judges the answer."""

    def __init__(self, session: aiohttp.ClientSession, url: str, seed: int) -> None:
        self._session, self._url = session, url
        self._chance, self._streams = random.Random(seed), streams(seed, tools=True)
        #: The worker whose engine took each question up first. A late reply's headers lack it.
        self.takers: dict[str, str] = {}

    async def tokens(self) -> Outcome:
        return await self._stream("tokens", next(self._streams))

    async def large_prompt(self) -> Outcome:
        stream = next(self._streams)
        padding = self._chance.randbytes(self._chance.randint(*_LARGE_BYTES) // 2).hex()
        return await self._stream(
            "large prompt", replace(stream, question=padding + stream.question)
        )

    async def thinking(self) -> Outcome:
        return await self._stream("thinking", replace(next(self._streams), model=THINKER))

    async def embeddings(self) -> Outcome:
        texts = [self._chance.randbytes(100).hex() for _ in range(_BATCH)]
        body, began, worker = {"model": MODEL, "input": texts}, time.monotonic(), ""
        try:
            async with self._session.post(self._url + "/v1/embeddings", json=body) as response:
                worker = response.headers.get("x-tokenferry-worker", "")
                if response.status == 200:
                    vectors = [each["embedding"] for each in (await response.json())["data"]]
                    fault = None if vectors == list(map(vector_of, texts)) else "wrong vectors"
                else:
                    fault = f"{response.status} {await response.text()}"
        except (aiohttp.ClientError, TimeoutError) as error:
            fault = repr(error)
        return Outcome("embeddings", worker, fault, time.monotonic() - began)

    async def _stream(self, kind: str, stream: Stream) -> Outcome:
        await fetch(self._session, self._url, stream)
        worker = self.takers.pop(stream.question, "")
        return Outcome(kind, worker, stream.fault, stream.ended - stream.started)
