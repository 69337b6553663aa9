"""Multi-turn chats on two real llama-servers, with cache hits taken from the servers' counters."""

import asyncio
import itertools
import random
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field

import aiohttp

from benchmarks.survival import victims
from tests.support.real import Server, llama_server

CHATS, TURNS, OPENING_WORDS, ANSWER = 4, 5, 200, 8
_WORDS = "river boat rope bank stone bridge morning wind sail oar fog bell tide gull dock".split()


@dataclass
class Tally:
    prompt_tokens: int = 0
    #: Of those, the ones that the servers say they had to read.
    read: int = 0
    openings: int = 0
    later_seconds: list[float] = field(default_factory=list)
    workers: Counter = field(default_factory=Counter)

    def __str__(self) -> str:
        return (
            f"the servers read {self.read} of {self.prompt_tokens} prompt tokens "
            f"({1 - self.read / self.prompt_tokens:.0%} cached; first turns alone are "
            f"{self.openings}); later turns took {statistics.mean(self.later_seconds):.2f} s "
            f"on average; turns served: {dict(self.workers)}"
        )


async def _tokens_read(session: aiohttp.ClientSession, server: Server) -> int:
    async with session.get(f"{server.url}/metrics") as response:
        counter = re.search(r"(?m)^llamacpp:prompt_tokens_total (\S+)", await response.text())
    return round(float(counter[1]))


async def _play(servers: list[Server], urls: Iterator[str], key: str, seed: int) -> Tally:
    """The seed gives each chat an opening that neither server has seen."""
    tally = Tally()

    async def chat(number: int) -> None:
        chance = random.Random(f"{seed} {number}")
        messages = [
            {"role": "system", "content": " ".join(chance.choices(_WORDS, k=OPENING_WORDS))}
        ]
        for turn in range(TURNS):
            await asyncio.sleep(chance.expovariate(1 / 2))
            messages.append({"role": "user", "content": f"Describe a {chance.choice(_WORDS)}."})
            body = {"model": "smol", "messages": messages, "max_tokens": ANSWER, "temperature": 0}
            url, began = next(urls), time.monotonic()
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                reply = await response.json()
            tally.workers[response.headers.get("x-tokenferry-worker", url)] += 1
            tally.prompt_tokens += reply["usage"]["prompt_tokens"]
            if turn:
                tally.later_seconds.append(time.monotonic() - began)
            else:
                tally.openings += reply["usage"]["prompt_tokens"]
            answer = reply["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": answer})

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True),
        headers={"authorization": f"Bearer {key}"},
        raise_for_status=True,
    ) as session:
        before = sum([await _tokens_read(session, server) for server in servers])
        await asyncio.gather(*map(chat, range(CHATS)))
        tally.read = sum([await _tokens_read(session, server) for server in servers]) - before
    return tally


async def _both_ways() -> tuple[Tally, Tally]:
    async with AsyncExitStack() as stack:
        flags = ("-np", "4", "-c", "8192")
        servers = [stack.enter_context(llama_server("smol", *flags)) for _ in range(2)]
        rotated = await _play(servers, itertools.cycle(s.url for s in servers), "none", seed=1)

        data = stack.enter_context(tempfile.TemporaryDirectory())
        client_key, worker_key = victims.new_key(data, "client"), victims.new_key(data, "worker")
        relay = stack.enter_context(closing(victims.relay("relay", "--data", data)))
        await relay.start()
        url = relay.process.url
        for name, server in zip("ab", servers, strict=True):
            worker = victims.worker(name, url, server.url, worker_key)
            await stack.enter_context(closing(worker)).start()
        return rotated, await _play(servers, itertools.repeat(url), client_key, seed=2)


def compare() -> bool:
    rotated, relayed = asyncio.run(_both_ways())
    print(f"{CHATS} chats of {TURNS} turns\nround-robin: {rotated}\ntokenferry:  {relayed}")
    return relayed.read / relayed.prompt_tokens < rotated.read / rotated.prompt_tokens
