"""Standard output and error that never make a server wait.

A write blocks when a pipe is not read or a terminal is stopped with Ctrl-S. Making the descriptor
non-blocking would do the same to every process that shares it, such as the user's shell, and does
nothing for a slow disk. So a thread does the writing, from a bounded buffer.
"""

import atexit
import contextlib
import functools
import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final

#: About 4,000 of the relay's lines.
_MOST_BYTES: Final = 2**20
#: A pipe keeps a write of this size whole, among those of other processes.
_ATOMIC: Final = 4096
#: Lines gather for this long between writes, since waking a thread for each would cost more.
_GATHER_SECONDS: Final = 0.02
#: How long each stream may put off the process's exit.
_LAST_SECONDS: Final = 1.0
#: What becomes of a character that the output's encoding lacks.
_ESCAPE: Final = "backslashreplace"


class BufferedOutput(io.RawIOBase):
    """Lines that do not fit the buffer or cannot be written are lost, and counted."""

    def __init__(self, descriptor: int, tell_lost: Callable[[int], object]) -> None:
        """`tell_lost` is given that count once writing works again."""
        self._descriptor = descriptor
        # Not `os.write`: a Windows console would show UTF-8 as text in its own code page.
        self._file = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._tell_lost = tell_lost
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._size = 0  # includes what is being written
        self._lost = 0
        #: Once full, it takes nothing until half is free, so that a loss is one gap and not many.
        self._overflowed = False
        threading.Thread(target=self._keep_writing, name="console", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        lines = bytes(data)
        with self._changed:
            self._overflowed |= self._size > _MOST_BYTES
            if self._overflowed:
                self._lost += lines.count(b"\n")
            elif lines:
                self._waiting.append(lines)
                self._size += len(lines)
                self._changed.notify_all()
        return len(lines)

    def finish(self, seconds: float) -> None:
        """Wait so long at most for all to be written, and then tell of what was not."""
        with self._changed:
            self._changed.wait_for(lambda: not self._size, seconds)
            self._lost += sum(lines.count(b"\n") for lines in self._waiting)
        self._tell()

    def _tell(self) -> None:
        with self._changed:
            lost, self._lost = self._lost, 0
        if lost:
            self._tell_lost(lost)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                batch = self._waiting.popleft()
                while self._waiting and len(batch) + len(self._waiting[0]) <= _ATOMIC:
                    batch += self._waiting.popleft()
            unwritten = self._send(batch)
            with self._changed:
                self._size -= len(batch)
                self._lost += unwritten.count(b"\n")
                self._overflowed &= self._size > _MOST_BYTES // 2
                if not (self._overflowed or unwritten):
                    self._tell()
                caught_up = not self._waiting
                self._changed.notify_all()
            if caught_up:
                time.sleep(_GATHER_SECONDS)

    def _send(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        with contextlib.suppress(OSError):  # a full disk or a closed pipe
            while data:
                if written := self._file.write(data):
                    data = data[written:]
                else:  # whoever shares the descriptor has made it non-blocking
                    time.sleep(_GATHER_SECONDS)
        return data


_outputs: Final[dict[str, BufferedOutput]] = {}


def escape_unencodable() -> None:
    """Redirected output on Windows has a code page such as 1252, and `print` would raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=_ESCAPE)


def never_block(tell_lost: Callable[[str, int], object]) -> None:
    """From now until the process ends, whatever writes to `sys.stdout` and `sys.stderr`."""
    for name in ("stderr", "stdout"):
        stream = getattr(sys, name)
        # It is None if it is closed, and another if someone has redirected it, or this has.
        if stream is None or stream is not getattr(sys, f"__{name}__"):
            continue
        output = _outputs[name] = BufferedOutput(
            stream.fileno(), functools.partial(tell_lost, name)
        )
        raw: Any = output
        setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, _ESCAPE, line_buffering=True))
        atexit.register(output.finish, _LAST_SECONDS)  # stderr's runs last


def write_error(line: bytes) -> None:
    if output := _outputs.get("stderr"):
        output.write(line)
    elif sys.stderr is not None:
        with contextlib.suppress(OSError):
            os.write(2, line)
