"""Settings of the whole process, for one that holds thousands of streams."""

import gc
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
