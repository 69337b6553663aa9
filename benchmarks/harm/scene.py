"""What a stress case runs in: a relay, workers, and an engine each for bystanders and for bulk."""

import http.client
import os
import sys
from contextlib import closing, suppress

from msgspec import json

from benchmarks import ours
from benchmarks.harm.engine import MODEL
from benchmarks.processes import environment, fetch
from benchmarks.rig import Rig
from tests.support.programs import run
from tests.support.real import free_port

_BLOCK = 2**20


class Scene:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.data = rig.processes.folder / "data"
        self._bulk_port = free_port()
        rig.processes.spawn(
            "bulk", [sys.executable, "-m", "benchmarks.harm.engine", self._bulk_port]
        )
        rig.processes.wait_until("bulk", lambda: fetch(self._bulk_port, "/v1/models"))

    def start(
        self, *relay_flags: object, workers: int = 1, keyed: bool = True, uplink: float = 0
    ) -> None:
        """Each worker shares both engines. `uplink` is in bits a second."""
        rig, processes = self.rig, self.rig.processes
        ours.start_relay(rig, *relay_flags)
        port = self._shape(uplink) if uplink else rig.port
        config = processes.folder / "worker.toml"
        table = '[[engines]]\nengine = "http://127.0.0.1:{}"\nslots = 32\n'
        config.write_text(table.format(rig.engine_port) + table.format(self._bulk_port))
        self.admin_key = self._add_admin()
        for name in ("worker", "worker2")[:workers]:
            argv = [*ours.COMMAND, "worker", f"http://127.0.0.1:{port}", "--config", config]
            argv += ["--name", name, *(["--key", ours.worker_key()] if keyed else [])]
            rig.parts[name] = processes.spawn(name, argv).pid
        processes.wait_until("worker", lambda: self._offers() == [2] * workers)

    def _shape(self, rate: float) -> int:
        processes = self.rig.processes
        processes.spawn(
            "uplink", [sys.executable, "-m", "benchmarks.harm.uplink", self.rig.port, rate]
        )
        processes.wait_until("uplink", processes.log("uplink").read_text)
        return int(processes.log("uplink").read_text())

    def _add_admin(self) -> str:
        argv = [*ours.COMMAND, "key", "add", "admin", "--role", "admin", "--data", self.data]
        return run(argv, environment(self.data)).strip()

    def _offers(self) -> list[int]:
        status = json.decode(fetch(self.rig.port, "/admin/status", self.admin_key))
        return [len(worker["models"]) for worker in status["workers"]]

    def log_to_a_pipe(self) -> None:
        """Programs that start from now on write to a pipe that nobody reads."""
        processes = self.rig.processes
        os.mkfifo(pipe := processes.folder / "log")
        self._pipe = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        processes.callback(os.close, self._pipe)
        processes.log = lambda name: pipe

    def fill_the_pipe(self) -> None:
        with suppress(BlockingIOError):
            while True:
                os.write(self._pipe, b"\n")

    def send(
        self, path: str, body: bytes | None = None, key: str = ""
    ) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.rig.port, timeout=30)
        headers = {"authorization": f"Bearer {key or self.rig.key}"}
        connection.request("POST" if body else "GET", path, body, headers)
        return connection

    def ask(self, path: str, body: bytes | None = None, key: str = "", status: int = 200) -> bytes:
        """Returns the reply's end. Reading it in blocks leaves the bystanders undisturbed."""
        with closing(self.send(path, body, key)) as connection:
            reply, end = connection.getresponse(), b""
            while block := reply.read(_BLOCK):
                end = (end + block[-300:])[-300:]
        if reply.status != status:
            raise RuntimeError(f"status {reply.status}: {end.decode(errors='replace')}")
        return end


def request(**fields: object) -> bytes:
    return json.encode({"model": MODEL} | fields)
