"""tokenferry as an operator runs it: real processes, keys and limits on, logs to a file."""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import environment, fetch
from benchmarks.rig import Rig
from tests.support.programs import run
from tests.support.real import free_port
from tokenferry.link.frames import MAX_SLOTS

COMMAND = (sys.executable, "-m", "tokenferry")
#: Checked on every request, and never reached.
LIMITS = "--concurrent 100000 --requests-per-minute 10000000 --tokens-per-day 100000000000"


@functools.cache
def _keys() -> tuple[tempfile.TemporaryDirectory[str], dict[str, str]]:
    """A data folder for every trial to copy, and its secrets by role."""
    data = tempfile.TemporaryDirectory(prefix="bench-keys-")

    def add(role: str, *flags: str) -> str:
        argv = [*COMMAND, "key", "add", role, "--role", role, "--data", data.name, *flags]
        return run(argv, environment(Path(data.name))).strip()

    return data, {"client": add("client", *LIMITS.split()), "worker": add("worker")}


def worker_key() -> str:
    return _keys()[1]["worker"]


def start_relay(rig: Rig, *flags: object) -> None:
    template, secrets = _keys()
    data = shutil.copytree(template.name, rig.processes.folder / "data")
    rig.port, rig.key = free_port(), secrets["client"]
    argv = [*COMMAND, "relay", "--bind", f"127.0.0.1:{rig.port}", "--data", data, *flags]
    rig.parts["proxy"] = rig.processes.spawn("relay", argv).pid
    rig.processes.wait_until("relay", lambda: fetch(rig.port, "/healthz"))


def spawn_worker(
    rig: Rig, *flags: object, name: str = "worker", url: str = "", env: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    argv = [*COMMAND, "worker", url or f"http://127.0.0.1:{rig.port}", "--key", worker_key()]
    argv += ["--name", name, "--engine", f"http://127.0.0.1:{rig.engine_port}"]
    return rig.processes.spawn(name, [*argv, *flags], env)


def await_worker(rig: Rig) -> None:
    rig.parts["worker"] = rig.processes.running["worker"].pid
    rig.processes.wait_until("worker", lambda: b'"id"' in fetch(rig.port, "/v1/models", rig.key))


def tokenferry(rig: Rig, slots: int = MAX_SLOTS, relay_flags: tuple[object, ...] = ()) -> None:
    start_relay(rig, *relay_flags)
    spawn_worker(rig, "--slots", slots)
    await_worker(rig)
