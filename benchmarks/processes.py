"""Starting the programs of one trial, and ending them with it."""

import os
import signal
import ssl
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
_START_SECONDS = 120
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(port: int, path: str, key: str = "", tls: ssl.SSLContext | None = None) -> bytes:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    url = f"https://localhost:{port}" if tls else f"http://127.0.0.1:{port}"
    request = urllib.request.Request(url + path, headers=headers)
    opener = _NO_PROXY
    if tls:
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        opener = urllib.request.build_opener(*handlers)
    with opener.open(request, timeout=30) as reply:
        return reply.read()


def environment(home: Path) -> dict[str, str]:
    """None of the caller's settings or proxies, but PYTHONPATH may name another tree to measure."""
    return {"HOME": str(home), "PATH": os.defpath, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


class Processes(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def spawn(
        self, name: str, argv: Sequence[object], env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Its output stays in results/logs/ until the next program of that name."""
        self.log(name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.log(name), "wb") as log:
            process = self.running[name] = subprocess.Popen(
                list(map(str, argv)),
                cwd=ROOT,
                env=environment(self.folder) | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_end, process)
        return process

    def log(self, name: str) -> Path:
        return RESULTS / "logs" / f"{name}.log"

    def wait_until(self, name: str, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.running[name].poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if ready():
                    return
            time.sleep(0.05)
        said = self.log(name).read_text(errors="replace")[-2000:]
        raise RuntimeError(f"{name} did not start:\n{said}")


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:  # once it has been waited for, its id may be another's
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
