"""The memory that a large recording takes: python -m benchmarks.uploads [MEGABYTES]"""

import os
import re
import sys
import tempfile
from pathlib import Path

import httpx2
import trio

from tests.support.engine import ScriptedEngine
from tests.support.processes import started
from tests.support.standins.media import wav

PATH = "/v1/audio/transcriptions"


def memory(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def measure(engine_url, size, uploads=3):
    """By process, how far its resident memory peaked above where it began, over `size`."""
    with (
        tempfile.TemporaryDirectory() as data,
        started("relay", "--open", "--bind", "127.0.0.1:0", "--data", data) as relay,
        started("worker", relay.url, "--engine", engine_url) as worker,
        httpx2.Client(base_url=relay.url, trust_env=False, timeout=None) as http,
    ):

        def upload(sound):
            return http.post(PATH, data={"model": "m"}, files={"file": ("a.wav", sound)})

        while not upload(wav()).is_success:
            worker.expect("Connected")
        pids = {"relay": relay.pid, "worker": worker.pid}
        before = {name: memory(pid, "VmRSS") for name, pid in pids.items()}
        sound = wav(os.urandom(size))
        for _ in range(uploads):
            upload(sound).raise_for_status()
        return {name: (memory(pid, "VmHWM") - before[name]) / size for name, pid in pids.items()}


async def run(size):
    engine = ScriptedEngine("routes", routes={PATH: (200, {"text": "Hi"})})
    async with trio.open_nursery() as nursery:
        await nursery.start(engine.serve)
        ratios = await trio.to_thread.run_sync(measure, engine.url, size)
        engine.stop()
    return ratios


if __name__ == "__main__":
    megabytes = int(sys.argv[1]) if sys.argv[1:] else 60
    for name, ratio in trio.run(run, megabytes * 10**6).items():
        print(f"{name}: {ratio * megabytes:.0f} MB at its peak, {ratio:.2f} times the recording")
