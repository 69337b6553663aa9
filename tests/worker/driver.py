"""A stand-in for NVIDIA's driver, in place of pynvml's calls."""

from types import SimpleNamespace

import pynvml

GIB = 2**30


class Driver:
    """`cards` are dictionaries of answers. An answer that is an exception is raised."""

    def __init__(self, monkeypatch, *cards):
        usual = {"name": "RTX", "total": 24 * GIB, "used": GIB, "load": 0, "handle": True}
        self.cards = [usual | card for card in cards]
        #: By process, its memory and its load on every card.
        self.processes = {}
        self.readings = 0
        for name in dir(self):
            if name.startswith("nvml"):
                monkeypatch.setattr(pynvml, name, getattr(self, name))

    @staticmethod
    def _answer(card, key):
        if isinstance(card[key], Exception):
            raise card[key]
        return card[key]

    def nvmlInit(self):
        pass

    def nvmlShutdown(self):
        self.readings += 1

    def nvmlDeviceGetCount(self):
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._answer(self.cards[index], "handle") and self.cards[index]

    def nvmlDeviceGetName(self, card):
        return self._answer(card, "name")

    def nvmlDeviceGetMemoryInfo(self, card, version=None):
        return SimpleNamespace(total=self._answer(card, "total"), used=card["used"])

    def nvmlDeviceGetUtilizationRates(self, card):
        return SimpleNamespace(gpu=self._answer(card, "load"))

    def nvmlDeviceGetComputeRunningProcesses(self, card):
        return []

    def nvmlDeviceGetGraphicsRunningProcesses(self, card):
        listed = self.processes.copy().items()
        return [SimpleNamespace(pid=pid, usedGpuMemory=memory) for pid, (memory, _) in listed]

    def nvmlDeviceGetProcessUtilization(self, card, since):
        loads = {pid: load for pid, (_, load) in self.processes.copy().items() if load}
        if not loads:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [SimpleNamespace(pid=pid, smUtil=loads[pid], timeStamp=since) for pid in loads]
