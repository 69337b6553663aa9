"""`python -m benchmarks.load`: load a deployment of your own, with its real models."""

import asyncio
import itertools
import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import quote

import aiohttp
import uvloop
from cyclopts import App, Parameter, validators
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from benchmarks.dialects import DIALECTS, Dialect, DialectName
from benchmarks.meter import quantiles
from tokenferry.runtime.addresses import RELAY_PORT, parse_url
from tokenferry.runtime.process import raise_file_limit
from tokenferry.runtime.settings import UsageError

_MOST_OPEN = 10_000
_LONGEST_LINE = 8 * 2**20

app = App(name="python -m benchmarks.load", version_flags=[])
console = Console(markup=False, highlight=False)


@dataclass
class Tally:
    firsts: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)


class Broken(Exception):
    """An answer did not finish. The message says how."""


async def _read(reply: aiohttp.ClientResponse, api: Dialect, began: float, tally: Tally) -> None:
    if reply.status != 200:
        said = (await reply.content.read(300)).decode(errors="replace")
        raise Broken(f"status {reply.status}: {said}")
    last, finished = None, False
    async for line in reply.content:
        now = time.monotonic()
        finished = finished or bool(re.search(api.terminal, line))
        if not (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
            continue
        event = json.loads(data)
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            error = event.get("error") or event.get("response", {}).get("error") or event
            raise Broken(f"error in the stream: {json.dumps(error)[:300]}")
        if api.has_output(event):
            (tally.gaps if last else tally.firsts).append(now - (last or began))
            last = now
    if not finished:
        raise Broken("the stream ended without its terminal event")
    tally.durations.append(time.monotonic() - began)


@dataclass
class Load:
    url: str
    headers: dict[str, str]
    api: Dialect
    body: dict
    requests: int
    seconds: float
    timeout: float

    async def run(self, streams: int | None, rate: float | None) -> Tally:
        """With a rate, arrivals do not wait for answers, so a slow server cannot hide its queue."""
        tally, room = Tally(), asyncio.Semaphore(streams or _MOST_OPEN)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self.timeout),
            headers=self.headers,
            read_bufsize=_LONGEST_LINE // 2,
        )
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
            bar = progress.add_task("Requests", total=self.requests)

            async def one() -> None:
                await self._call(session, tally)
                room.release()
                progress.advance(bar)

            async with session, asyncio.TaskGroup() as group:
                began = time.monotonic()
                for index in itertools.count():
                    due = index / rate if rate else 0
                    if index == self.requests or due >= self.seconds:
                        break
                    await asyncio.sleep(began + due - time.monotonic())
                    await room.acquire()
                    if time.monotonic() - began >= self.seconds:
                        break
                    group.create_task(one())
                progress.update(bar, total=index)
        return tally

    async def _call(self, session: aiohttp.ClientSession, tally: Tally) -> None:
        began = time.monotonic()
        try:
            async with session.post(self.url, json=self.body, allow_redirects=False) as reply:
                await _read(reply, self.api, began, tally)
        except TimeoutError:
            tally.errors[f"not finished in {self.timeout:g} s"] += 1
        except (Broken, aiohttp.ClientError) as error:
            tally.errors[str(error) or type(error).__name__] += 1
        except (ValueError, AttributeError, TypeError):
            tally.errors["an event that is not of this dialect"] += 1


def _report(tally: Tally, seconds: float) -> None:
    table = Table("ms", "p50", "p90", "p99", "max", "count")
    lines = {"First token": tally.firsts, "Token gap": tally.gaps, "Whole answer": tally.durations}
    for name, values in lines.items():
        cells = (f"{q * 1000:,.1f}" if values else "" for q in quantiles(values, 0.5, 0.9, 0.99, 1))
        table.add_row(name, *cells, f"{len(values):,}")
    console.print(table)
    console.print(
        f"{len(tally.durations)} finished, {tally.errors.total()} failed, {seconds:.1f} s"
    )
    for error, count in tally.errors.most_common(10):
        console.print(f"{count:>6} × {error!r}", style="red")  # repr: a server wrote this text


def _upto(most: float) -> Parameter:
    return Parameter(validator=validators.Number(gt=0, lte=most))


@app.default
def main(
    url: str,
    *,
    model: str,
    key: Annotated[str, Parameter(env_var="TOKENFERRY_KEY", show_default=False)] = "",
    dialect: DialectName = "openai",
    streams: Annotated[int | None, _upto(_MOST_OPEN)] = None,
    rate: Annotated[float | None, _upto(10_000)] = None,
    requests: Annotated[int, _upto(1_000_000)] = 100,
    seconds: Annotated[float, _upto(3600)] = 60,
    timeout: Annotated[float, _upto(3600)] = 120,
    tokens: Annotated[int, _upto(100_000)] = 100,
    prompt: str = "Tell a long story about a ferry.",
) -> int:
    """Load a deployment of your own, and report time to first token, token gaps and errors.

    Parameters
    ----------
    url
        The relay's URL.
    model
        The model to ask.
    key
        A client key.
    dialect
        The API to speak.
    streams
        Keep this many requests open. The default is one.
    rate
        Start this many requests a second, however many are open.
    requests
        Stop after this many requests.
    seconds
        Start no request after this long.
    timeout
        Seconds for one request.
    tokens
        The most tokens in an answer.
    prompt
        What to ask.
    """
    try:
        if streams and rate:
            raise UsageError("give --streams or --rate, not both")
        address = parse_url(url, "the URL", RELAY_PORT)
    except UsageError as error:
        console.print(str(error), style="red")
        return 2
    raise_file_limit()
    api = DIALECTS[dialect]
    target = address.url + api.path.format(model=quote(model))
    headers = {"authorization": f"Bearer {key.strip()}"} if key else {}
    body = api.body(model, prompt, tokens)
    load, began = Load(target, headers, api, body, requests, seconds, timeout), time.monotonic()
    tally = uvloop.run(load.run(streams or (None if rate else 1), rate))
    _report(tally, time.monotonic() - began)
    return 1 if tally.errors else 0


if __name__ == "__main__":
    app()
