"""`python -m benchmarks.collector_watch FILE ARGUMENTS` runs `tokenferry ARGUMENTS`.

FILE holds the longest pause of the garbage collector so far, in milliseconds of CPU time. Full
collections, which run by the clock, are left out, and so is start-up. `WITHOUT`, in the
environment, lists the fast paths to take out.
"""

import gc
import os
import sys
import time
from pathlib import Path

from tokenferry.cli import main

_FULL = 2


class Watch:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._began = self._longest = 0.0
        self._serving = False
        file.write_text("0")

    def __call__(self, phase: str, about: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.thread_time()
            return
        pause = time.thread_time() - self._began
        # A process freezes what it has imported once it serves.
        self._serving = self._serving or gc.get_freeze_count() > 10_000
        if self._serving and about["generation"] != _FULL and self._longest < pause:
            self._longest = pause
            self._file.write_text(f"{self._longest * 1000:.3f}")


if __name__ == "__main__":
    gc.callbacks.append(Watch(Path(sys.argv.pop(1))))
    for name in filter(None, os.environ["WITHOUT"].split(",")):
        from benchmarks.tricks import take_out  # only now, since it would count as our memory

        take_out(name)
    main()
