"""CPU, memory and open files, each for a whole process tree."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

MB = 2**20


def _tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def _clock_of(pid: int) -> int:
    """What clock_getcpuclockid(3) returns on Linux."""
    return ~pid << 3 | 2


def cpu_seconds(pid: int) -> float:
    """From each process's own clock, which is finer than the ticks that /proc gives."""
    return sum(time.clock_gettime(_clock_of(process.pid)) for process in _tree(pid))


def memory(pid: int) -> float:
    """Resident megabytes."""
    return sum(process.memory_info().rss for process in _tree(pid)) / MB


def peak_memory(pid: int) -> float:
    """The kernel's high-water mark, which no sampling can miss."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in _tree(pid))
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) / 1024


def open_files(pid: int) -> int:
    return sum(process.num_fds() for process in _tree(pid))


def quantiles(values: Iterable[float], *shares: float) -> list[float]:
    """By nearest rank. With no values they are NaN, which meets no target."""
    ranked = sorted(values)
    return [ranked[math.ceil(q * len(ranked)) - 1] if ranked else math.nan for q in shares]


def _machine_seconds() -> float:
    times = psutil.cpu_times()
    return sum(times) - times.idle - times.iowait


class Stopwatch:
    """The time and CPU spent between entering and leaving."""

    def __init__(self, parts: Mapping[str, int]) -> None:
        self._parts = parts

    def _read(self) -> tuple[float, float, dict[str, float]]:
        cpu = {name: cpu_seconds(pid) for name, pid in self._parts.items()}
        return time.monotonic(), _machine_seconds(), cpu

    def __enter__(self) -> "Stopwatch":
        self._start = self._read()
        return self

    def __exit__(self, *_: object) -> None:
        (began, busy_before, before), (now, busy, cpu) = self._start, self._read()
        self.seconds = now - began
        self.cpu = {name: cpu[name] - before[name] for name in cpu}
        #: The whole machine's. Near the number of cores, delays measure the machine.
        self.cores_busy = (busy - busy_before) / self.seconds
