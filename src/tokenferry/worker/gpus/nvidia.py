"""NVIDIA's cards, from the driver's management library."""

import time
from typing import Any, Final

import pynvml

from tokenferry.worker.gpus.card import MOST_CARDS, Card, ProcessUse, or_none

#: The driver samples each process's load about once a second.
_LOAD_SECONDS: Final = 2


def cards() -> list[Card]:
    pynvml.nvmlInit()  # each time, so that the worker never keeps the driver in use
    try:
        count = min(pynvml.nvmlDeviceGetCount(), MOST_CARDS)
        return list(filter(None, map(_card, range(count))))
    finally:
        or_none(pynvml.nvmlShutdown)


def _card(index: int) -> Card | None:
    if (handle := or_none(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))) is None:
        return None  # this user may not touch it
    return Card(
        "NVIDIA",
        str(index),
        name=or_none(lambda: pynvml.nvmlDeviceGetName(handle)),
        memory=or_none(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total),
        memory_used=or_none(lambda: _memory_used(handle)),
        load=or_none(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        processes=or_none(lambda: _processes(handle)) or (),
    )


def _memory_used(handle: Any) -> Any:
    """As nvidia-smi gives it. The call's first version adds what the driver keeps for itself."""
    newer = or_none(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2))
    return (newer or pynvml.nvmlDeviceGetMemoryInfo(handle)).used


def _processes(handle: Any) -> tuple[ProcessUse, ...]:
    """Windows gives no process's memory. With no load to report, that call fails."""
    since = int((time.time() - _LOAD_SECONDS) * 1e6)
    computing = or_none(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) or []
    drawing = or_none(lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)) or []
    samples = or_none(lambda: pynvml.nvmlDeviceGetProcessUtilization(handle, since)) or []
    memory = {each.pid: each.usedGpuMemory or 0 for each in computing + drawing}
    oldest_first = sorted(samples, key=lambda sample: sample.timeStamp)
    load = {each.pid: each.smUtil for each in oldest_first if each.pid and each.smUtil <= 100}
    return tuple(ProcessUse(pid, memory.get(pid, 0), load.get(pid, 0)) for pid in memory | load)
