"""The real commands, as processes of their own."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

TOKENFERRY = [sys.executable, "-m", "tokenferry"]


def environment(more=None):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("TOKENFERRY_")}
    return kept | {"COLUMNS": "200"} | (more or {})


def run(*arguments, env=None, program=TOKENFERRY):
    """Run a tokenferry command, or another program, to its end."""
    command = [*map(str, program), *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=120
    )


class Process:
    def __init__(self, popen, log):
        self.popen, self.pid, self._log = popen, popen.pid, log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def expect(self, pattern, seconds=120):
        """Wait for the process to print something, and return the match."""
        deadline = time.monotonic() + seconds
        while True:
            ended = self.popen.poll() is not None
            if found := re.search(pattern, self.output):
                return found
            assert not ended and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.output}"
            time.sleep(0.02)

    @property
    def url(self):
        return self.expect(r"(?:listening on|Running on|Ready at) (https?://[\w.-]+:\d+)")[1]


@contextmanager
def started(*arguments, env=None, program=TOKENFERRY, cwd=None):
    """Run a tokenferry command, or another program, until the block ends."""
    with tempfile.NamedTemporaryFile() as log:
        popen = subprocess.Popen(
            [*map(str, program), *map(str, arguments)],
            env=environment(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            yield Process(popen, Path(log.name))
        finally:
            popen.kill()
            popen.wait()
