"""Runs a command, and ends its whole process tree when standard input closes.

A worker that is killed outright can clean up nothing, but the kernel closes its end of this pipe.
A parent-death signal alone would not do: only Linux has one, and it spares grandchildren.

This is a script that uses only the standard library, so that it starts fast and stays small. The
first line it prints is the command's process id (on Windows, its own). It exits with the command's
status, which for a signal is 128 plus the signal's number.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

#: Seconds between asking and killing. It is what Ollama allows its own runners.
GRACE = 5.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _descendants() -> list[int]:
    """On Linux, everything below this process, even what has left the command's group."""
    if sys.platform != "linux":
        return []
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(pid))
    found = [os.getpid()]
    for each in found:
        found += children.pop(each, ())
    return found[1:]


def _signal_tree(group: int, number: int) -> bool:
    """Signal each process once, and say whether there were any."""
    reached = False
    with suppress(OSError):
        os.killpg(group, number)
        reached = True
    for pid in _descendants():
        with suppress(OSError):
            if os.getpgid(pid) != group:
                os.kill(pid, number)
                reached = True
    return reached


def _end_tree(group: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(group)], capture_output=True)
        return
    deadline = time.monotonic() + GRACE
    _signal_tree(group, signal.SIGTERM)
    while _signal_tree(group, 0 if time.monotonic() < deadline else signal.SIGKILL):
        time.sleep(0.02)


def _wait_for(command: "subprocess.Popen[bytes]", ended: list[int], over: threading.Event) -> None:
    """Note the command's status, and collect the orphans that this process inherits."""
    if sys.platform == "win32":
        ended.append(command.wait())
        over.set()
        return
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command.pid:
                command.returncode = code = os.waitstatus_to_exitcode(status)
                ended.append(code if code >= 0 else 128 - code)
                over.set()


def _wait_for_worker(over: threading.Event) -> None:
    os.read(0, 1)
    over.set()


def _tell(text: str) -> None:
    with suppress(OSError):  # the worker may be gone already
        os.write(1, f"{text}\n".encode(errors="replace"))


def main(argv: list[str]) -> int:
    over = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: over.set())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def prepare() -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case this process is killed as well
        _tell(str(os.getpid()))  # said here, so that none of the command's output can come first

    windows = sys.platform == "win32"
    if windows:  # there is no step between fork and exec in which to learn the id
        _tell(str(os.getpid()))
    try:
        command = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=None if windows else prepare,
        )
    except OSError as error:
        _tell(f"cannot run {argv[0]!r}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126

    ended: list[int] = []
    reaper = threading.Thread(target=_wait_for, args=(command, ended, over), daemon=True)
    reaper.start()
    threading.Thread(target=_wait_for_worker, args=(over,), daemon=True).start()
    over.wait()
    _end_tree(command.pid)
    reaper.join()
    return ended[0]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
