"""This host's GPUs, as NVIDIA's driver tells them."""

from contextlib import suppress
from typing import Final

import pynvml
import trio

from tokenferry.link.frames import Gpu

_MOST: Final = 64
#: A wedged driver blocks for ever, and the worker has no need of its answer.
_SECONDS: Final = 5.0


def _ask_driver() -> tuple[Gpu, ...]:
    gpus = []
    with suppress(pynvml.NVMLError):  # no driver
        pynvml.nvmlInit()
        try:
            for index in range(min(pynvml.nvmlDeviceGetCount(), _MOST)):
                with suppress(pynvml.NVMLError):  # a card that this user may not touch
                    card, memory = pynvml.nvmlDeviceGetHandleByIndex(index), 0
                    name = "".join(filter(str.isprintable, pynvml.nvmlDeviceGetName(card)))
                    with suppress(pynvml.NVMLError):  # it shares the system's memory
                        memory = pynvml.nvmlDeviceGetMemoryInfo(card).total
                    gpus.append(Gpu(name or "NVIDIA GPU", memory))
        finally:
            pynvml.nvmlShutdown()
    return tuple(gpus)


async def find_gpus() -> tuple[Gpu, ...]:
    with trio.move_on_after(_SECONDS):
        return await trio.to_thread.run_sync(_ask_driver, abandon_on_cancel=True)
    return ()
