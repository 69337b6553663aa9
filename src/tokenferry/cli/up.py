"""`tokenferry up`."""

import contextlib
import importlib.util
import json
import shlex
import socket
import sys
from typing import Annotated, Any

import trio
from msgspec import Struct

from tokenferry.cli.options import combine, part, with_settings
from tokenferry.relay.serve import Serving, listen, run_as_process, serving
from tokenferry.relay.settings import RelaySettings
from tokenferry.relay.store.records import Key
from tokenferry.runner import DEFAULT_MODEL
from tokenferry.runtime.addresses import Address, is_loopback, parse_bind
from tokenferry.runtime.settings import UsageError, about
from tokenferry.turn.models import plain_name
from tokenferry.worker.children import Child, free_port, open_child
from tokenferry.worker.core import Worker, stations_of
from tokenferry.worker.settings import SharingSettings, WorkerSettings
from tokenferry.worker.station import Station


class _Own(Struct, kw_only=True):
    model: Annotated[
        str | None, about("A Hugging Face id or a folder, to run on the built-in runner.")
    ] = None


UpSettings = combine(_Own, RelaySettings, SharingSettings, without=("open",))


@with_settings(UpSettings)
def up(settings: Any) -> None:
    """Run a relay and a worker together, on a local engine or else the built-in runner."""
    if settings.model and settings.engine:
        raise UsageError("--model runs the built-in runner, so it cannot go with --engine")
    if settings.bind.startswith("unix:"):
        raise UsageError("`up` listens on a TCP address; use `tokenferry relay` for a unix socket")
    trio.run(_run, settings)


async def _run(settings: Any) -> None:
    relay, sharing = part(settings, RelaySettings), part(settings, WorkerSettings)
    host = parse_bind(relay.bind)[0]
    relay.open = is_loopback(host)
    relay.hosts = [*relay.hosts, "localhost", "127.0.0.1", "[::1]", host]
    listening = listen(relay.bind)  # before any download, so that a busy port is found at once
    port = listening[1].insecure_sockets[0].getsockname()[1]
    near = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    sharing.relay_url = Address(False, near, port, "").url

    async with serving(relay, listening=listening) as server, contextlib.AsyncExitStack() as stack:
        secret = None
        if not relay.open:
            key, secret = Key.make("up", "client")
            await server.relay.store.put(key)
            own, sharing.key = Key.make("up", "worker")
            server.relay.gate.lend(own)
        stations, child = [] if settings.model else await _running_engines(sharing), None
        if not stations:
            station, child = await _start_runner(stack, settings.model or DEFAULT_MODEL, sharing)
            stations = [station]
        public = Address(False, host if host == near else socket.gethostname(), port, "")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Worker(sharing, stations).run)
            nursery.start_soon(_invite, server, public.url, secret)
            if child:
                nursery.start_soon(_mourn, child)
            await run_as_process(server)
            nursery.cancel_scope.cancel()


async def _running_engines(sharing: WorkerSettings) -> list[Station]:
    """The stations to watch, or none if no local engine has a model."""
    stations = stations_of(sharing)
    found = [await station.has_models() for station in stations]
    return stations if sharing.engine or any(found) else []


async def _start_runner(
    stack: contextlib.AsyncExitStack, model: str, sharing: WorkerSettings
) -> tuple[Station, Child]:
    if importlib.util.find_spec("mlx_lm") is None:
        raise UsageError(
            "no local engine is in use, and the built-in runner is not installed. Start Ollama, "
            "llama-server, vLLM or LM Studio, or install tokenferry with its `runner` extra."
        )
    print(f"Starting the built-in runner with {model}.", flush=True)
    port = free_port()
    command = [sys.executable, "-m", "tokenferry.runner", "--model", model, "--port", str(port)]
    child = await stack.enter_async_context(open_child(command, echo=True))
    station = Station(0, Address(False, "127.0.0.1", port, ""), sharing)
    station.quiet = True
    return station, child


async def _mourn(child: Child) -> None:
    raise UsageError(f"the built-in runner stopped with status {await child.wait()}")


async def _invite(server: Serving, url: str, secret: str | None) -> None:
    fleet = server.relay.fleet
    while not (listings := [x for key in fleet.scheduler.pools if (x := fleet.listing(key))]):  # noqa: ASYNC110
        await trio.sleep(0.05)
    model = max(listings, key=lambda x: ("generate" in x.model.abilities, x.model.loaded)).model
    body: dict[str, object] = {"model": plain_name(model.name)}
    if "generate" in model.abilities:
        question = {"role": "user", "content": "Why is the sky blue? Answer briefly."}
        path, body = "chat/completions", body | {"stream": True, "messages": [question]}
    else:
        path, body = "embeddings", body | {"input": "Hello"}
    command = ["curl", "-N", f"{url}/v1/{path}"]
    if secret:
        print(f"\nThis address is not loopback, so it needs a key. Here is a new one: {secret}")
        command += ["-H", f"Authorization: Bearer {secret}"]
    print(
        f"\nReady at {url}. Try it:\n\n{shlex.join([*command, '-d', json.dumps(body)])}", flush=True
    )
