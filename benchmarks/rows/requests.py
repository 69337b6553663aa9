"""What a proxy adds to a request's duration, and how many small ones it can carry."""

import time

from benchmarks.client import Client, Request
from benchmarks.engine import cue
from benchmarks.meter import Stopwatch, quantiles
from benchmarks.ours import OLD, longest_pause
from benchmarks.rows.overload import requests_a_second
from benchmarks.rows.row import (
    NONE_FAILS,
    SHORT_PAUSES,
    US,
    Lines,
    Options,
    Row,
    Target,
    contender,
    losses,
    ratio,
)

_CODE = 'def área(r):\n\treturn 3.14 * r ** 2  # "close enough"\n'
_KINDS = ("small", "agent")


def agent_request(client: Client, tokens: int = 1, rate: float = 0) -> Request:
    """About 200 KB, as a coding agent sends: instructions, 20 tools, and 40 calls with results."""
    properties = {f"option_{n}": {"type": "string", "description": "word " * 25} for n in range(6)}
    schema = {"type": "object", "properties": properties, "required": ["option_0"]}
    tool = {"description": "word " * 100, "parameters": schema}
    tools = [{"type": "function", "function": {"name": f"tool_{n}"} | tool} for n in range(20)]
    messages: list[dict] = [
        {"role": "system", "content": "word " * 4000},
        {"role": "user", "content": cue(rate)},
    ]
    for n in range(40):
        function = {"name": f"tool_{n % 20}", "arguments": '{"option_0": "src/main.py"}'}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": _CODE * 59})
    return client.request(tokens, messages=messages, tools=tools)


async def _measure(options: Options) -> Lines:
    direct: dict[str, float] = {}
    for name in options.contenders("nginx", "vllm-router", "litellm", OLD):
        with contender(name) as rig:
            client = await rig.warm_client()
            requests = client.request(1, cue(0)), agent_request(client)
            for kind, request in zip(_KINDS, requests, strict=True):
                await client.call(request)
                client.reset()
                deadline = time.monotonic() + options.size(3, 0.4)
                with Stopwatch(rig.parts) as watch:
                    while time.monotonic() < deadline or len(client.replies) < 10:
                        await client.call(request, 5)
                took = ((r.ended - r.began) / 1000 for r in client.replies if r.outcome == "ok")
                median, p99 = quantiles(took, 0.5, 0.99)
                count = len(client.replies)
                figures = {
                    "added ms": median - direct.setdefault(kind, median),
                    "p50 ms": median,
                    "p99 ms": p99,
                    **{f"{part} CPU ms": cpu * 1000 / count for part, cpu in watch.cpu.items()},
                    "requests": count,
                }
                yield f"{kind}: {name}", figures | longest_pause(rig) | losses(client)


async def _crowd(options: Options) -> Lines:
    for name in options.contenders("vllm-router", OLD):
        with contender(name) as rig:
            client = await rig.warm_client()
            client.record_until = 0
            with Stopwatch(rig.parts) as watch:
                rate = await requests_a_second(
                    client, client.request(1, cue(0)), options.size(4, 1)
                )
            figures = {"requests/s": rate, "cores busy": watch.cores_busy} | longest_pause(rig)
            yield name, figures | losses(client)


def _added(kind: str, other: str, limit: float) -> Target:
    value = ratio("added ms", f"{kind}: {other}", f"{kind}: {US}")
    return Target(f"{kind}: added time ÷ {other}'s", value, limit)


ROW = Row(
    "requests",
    "One small request at a time, then a 200 KB agent request with 20 tools",
    _measure,
    ("added ms",),
    [
        _added("small", OLD, 0.4),
        _added("small", "litellm", 1 / 15),
        _added("agent", "vllm-router", 3),
        SHORT_PAUSES,
        NONE_FAILS,
    ],
)
CROWD = Row(
    "requests-32",
    "Small requests from 32 clients",
    _crowd,
    ("requests/s",),
    [
        Target(f"requests a second ÷ {OLD}'s", ratio("requests/s", OLD), 2, at_least=True),
        SHORT_PAUSES,
        NONE_FAILS,
    ],
)
