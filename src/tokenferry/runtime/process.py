"""Settings of the whole process, for one that holds thousands of streams."""

import ctypes
import gc
import platform
import signal
import sys
from collections.abc import Callable
from typing import Final, NoReturn

import trio

#: A full collection pauses for about 0.2 ms per open stream, so it runs by the clock, rarely.
_COLLECT_SECONDS: Final = 60.0
#: Between them only the youngest objects are looked at, once there are this many.
_YOUNG_OBJECTS: Final = 2000
_QUIET_STREAMS: Final = 200
_LONGEST_WAIT: Final = 15
#: glibc's names for two settings of its allocator.
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_LARGE_BUFFER: Final = 2 * 2**20


def raise_file_limit() -> int:
    """Return how many files the process may open."""
    if sys.platform == "win32":
        return 2**14
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, yet refuses more than this.
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)


def map_large_buffers() -> None:
    """Give each large buffer a mapping of its own, which grows without being copied.

    Once glibc has freed a large buffer, it keeps those of up to 32 MB on its heap instead. Moving
    one of them stops every stream for up to 100 ms.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, _LARGE_BUFFER)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE_BUFFER)  # the proportion that glibc itself keeps


async def collect_garbage(open_streams: Callable[[], int]) -> NoReturn:
    """Take over full collections: each minute while quiet, and each quarter hour regardless."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 2**30, 2**30)
    while True:
        for _ in range(_LONGEST_WAIT):
            await trio.sleep(_COLLECT_SECONDS)
            if open_streams() < _QUIET_STREAMS:
                break
        gc.collect()


async def watch_signals(
    drain: Callable[[], object],
    stop: Callable[[], object],
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """The first SIGTERM or Ctrl-C drains. The second stops at once."""
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        task_status.started()
        action = drain
        async for _ in signals:
            action()
            action = stop
