"""A batch on a fleet that is being killed, beside an interactive client. See README.md."""

import argparse
import asyncio
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import aiohttp
from aiohttp import web

from benchmarks.survival import victims
from benchmarks.survival.answers import MODEL, QUESTION_MARK
from benchmarks.survival.engine import Engine
from tests.support.processes import Process, started
from tests.support.real import free_port, llama_server

TOKENS_PER_SECOND = 10
LEAST_BUSY, MOST_SLOWDOWN = 0.9, 1.2
#: Who is killed once each part of the batch is done. The relay is 0.
KILLS = ((0.15, 1), (0.35, 0), (0.55, 2), (0.75, 1))
_ROUTE = "/v1/chat/completions"


class TimedEngine(Engine):
    """It holds to its slots, so a displaced answer that stops late delays the next."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._free = asyncio.Semaphore(self.slots)
        #: When each answer took a slot and left it, and whether it was a batch's.
        self.spans: list[tuple[float, float, bool]] = []

    async def _answer(self, dialect: str, body: dict, response: web.StreamResponse) -> None:
        async with self._free:
            began = time.monotonic()
            try:
                await super()._answer(dialect, body, response)
            finally:
                self.spans.append((began, time.monotonic(), body.get("user") == "batch"))


@dataclass
class Site:
    folder: Path
    url: str
    model: str
    keys: dict[str, str]
    #: The relay, and then the workers.
    victims: list[victims.Victim]
    session: aiohttp.ClientSession
    stack: AsyncExitStack

    def body(self, text: str, tokens: int, **more: object) -> dict:
        messages = [{"role": "user", "content": text + QUESTION_MARK}]
        return {"model": self.model, "messages": messages, "max_tokens": tokens, **more}

    def _as(self, who: str) -> dict[str, str]:
        return {"authorization": f"Bearer {self.keys[who]}"}

    async def get(self, path: str) -> bytes:
        async with self.session.get(self.url + path, headers=self._as("batch")) as reply:
            return await reply.read()

    async def batch(self) -> dict | None:
        with suppress(aiohttp.ClientError):
            return next(iter(json.loads(await self.get("/v1/batches"))["data"]), None)
        return None

    async def until_done(self, lines: float, command: Process) -> None:
        while not ((now := await self.batch()) and now["request_counts"]["completed"] >= lines):
            victims.require_running(command)
            await asyncio.sleep(0.25)

    def submit(self, bodies: list[dict]) -> Process:
        with (path := self.folder / "night.jsonl").open("w") as file:
            for number, body in enumerate(bodies):
                line = {"custom_id": str(number), "method": "POST", "url": _ROUTE, "body": body}
                print(json.dumps(line), file=file)
        command = started("batch", path, self.url, env={"TOKENFERRY_KEY": self.keys["batch"]})
        return self.stack.enter_context(command)

    async def first_token_seconds(self) -> AsyncIterator[float | None]:
        """One question after another, each new to the engine. None is one that failed."""
        while True:
            await asyncio.sleep(random.uniform(0.2, 0.6))
            body = self.body(f"{random.randrange(10**8):08} is a number. Name a river", 2)
            began, first = time.monotonic(), None
            with suppress(aiohttp.ClientError):
                async with self.session.post(
                    self.url + _ROUTE, json=body | {"stream": True}, headers=self._as("person")
                ) as reply:
                    async for line in reply.content:
                        if first is None and _has_text(line):
                            first = time.monotonic() - began
            yield first

    async def sample(self, count: int) -> list[float | None]:
        times = self.first_token_seconds()
        return [await anext(times) for _ in range(count)]


def _has_text(line: bytes) -> bool:
    event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
    return any(choice["delta"].get("content") for choice in event.get("choices", ()))


@asynccontextmanager
async def _site(engine_urls: list[str], model: str) -> AsyncIterator[Site]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data, port = folder / "data", free_port()
        keys = {name: victims.add_key(name, "--data", data) for name in ("batch", "person")}
        url, worker_key = f"http://127.0.0.1:{port}", victims.new_key(data, "worker")
        fleet = [victims.relay("relay", "--data", data, port=port)]
        fleet += (victims.worker(f"w{n}", url, at, worker_key) for n, at in enumerate(engine_urls))
        for victim in fleet:
            await stack.enter_context(closing(victim)).start()
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            yield Site(folder, url, model, keys, fleet, session, stack)


def _slowdown(idle: list[float | None], loaded: list[float | None]) -> float:
    medians = []
    for name, times in (("idle", idle), ("beside the batch", loaded)):
        ms = [1000 * seconds for seconds in times if seconds is not None]
        medians.append(median(ms))
        print(
            f"first token, {name}: median {median(ms):.0f} ms, "
            f"p90 {quantiles(ms, n=10)[-1]:.0f} ms; {len(ms)} of {len(times)} answered"
        )
    print(f"first token, ratio of medians: {medians[1] / medians[0]:.2f}")
    return medians[1] / medians[0]


def _busy_share(engines: list[TimedEngine], tokens: int, lines: int) -> float:
    spans = [span for engine in engines for span in engine.spans]
    start = min(began for began, _, of_batch in spans if of_batch)
    end = max(ended for _, ended, of_batch in spans if of_batch)
    capacity = (end - start) * sum(engine.slots for engine in engines)
    busy = sum(max(min(ended, end) - max(began, start), 0) for began, ended, _ in spans) / capacity
    kept = tokens / TOKENS_PER_SECOND / capacity
    tries = sum(of_batch for *_, of_batch in spans)
    print(f"slots busy: {busy:.1%} over {end - start:.0f} s, outages included")
    print(f"slots on answers that were kept: {kept:.1%}; {tries} starts for {lines} lines")
    return busy


async def _audit(site: Site, lines: int) -> tuple[bool, int]:
    """Whether each line was answered once and charged once, and the tokens written."""
    batch = await site.batch()
    ids = filter(None, (batch["output_file_id"], batch["error_file_id"]))
    files = [await site.get(f"/v1/files/{id}/content") for id in ids]
    results = [json.loads(line) for file in files for line in file.splitlines()]
    wanted = list(map(str, range(lines)))
    once = Counter(result["custom_id"] for result in results) == Counter(wanted)
    ordered = (site.folder / "night.results.jsonl").read_bytes().splitlines()
    in_order = [json.loads(line)["custom_id"] for line in ordered] == wanted
    usages = [r["response"]["body"].get("usage", {}) for r in results if r["response"]]
    read, written = (
        sum(u.get(n, 0) for u in usages) for n in ("prompt_tokens", "completion_tokens")
    )
    report = victims.output_of("usage", "--data", site.folder / "data", "--format", "json")
    [row] = (row for row in json.loads(report) if row["key"] == "batch")
    charged, owed = (row["requests"], row["input"], row["output"]), (lines, read, written)
    failed = batch["request_counts"]["failed"]
    print(f"each id once: {once}; in the input's order: {in_order}; failed: {failed}")
    print(f"requests, tokens read and tokens written: charged {charged}, in the results {owed}")
    return once and in_order and not failed and charged == owed, written


async def scripted(lines: int, workers: int, slots: int) -> bool:
    engines = [TimedEngine(f"w{n}", slots, TOKENS_PER_SECOND) for n in range(workers)]
    async with AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(engine.serving()) for engine in engines]
        site = await stack.enter_async_context(_site(urls, MODEL))
        idle, loaded = (await site.sample(25))[5:], []
        lengths = zip(range(lines), itertools.cycle(range(4, 12)))
        command = site.submit([site.body(f"line {n}", size, user="batch") for n, size in lengths])

        async def ask() -> None:
            async for seconds in site.first_token_seconds():
                loaded.append(seconds)

        await site.until_done(1, command)
        asking = asyncio.create_task(ask())
        for part, whom in KILLS:
            await site.until_done(part * lines, command)
            await site.victims[min(whom, workers)].suffer("kill")
        await asyncio.to_thread(command.popen.wait)
        asking.cancel()
        print(command.output.splitlines()[-1])
        exact, written = await _audit(site, lines)
        busy, slowdown = _busy_share(engines, written, lines), _slowdown(idle, loaded)
    return exact and busy >= LEAST_BUSY and slowdown <= MOST_SLOWDOWN


async def on_llama_server(slots: int) -> None:
    with llama_server("smol", "-np", str(slots)) as server:
        async with _site([server.url], "smol") as site:
            idle = (await site.sample(23))[3:]
            bodies = [site.body(f"Tell story {n}", 48, ignore_eos=True) for n in range(2000)]
            await site.until_done(1, site.submit(bodies))
            _slowdown(idle, await site.sample(20))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches", description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--slots", type=int, help="on each engine: 16, or 2 with --llama")
    parser.add_argument("--llama", action="store_true", help="time first tokens on llama-server")
    options = parser.parse_args()
    if options.llama:
        asyncio.run(on_llama_server(options.slots or 2))
    elif not asyncio.run(scripted(options.lines, options.workers, options.slots or 16)):
        sys.exit(1)


if __name__ == "__main__":
    main()
