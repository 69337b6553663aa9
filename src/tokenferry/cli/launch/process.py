"""Handing the terminal to an agent, so that its signals and its exit status are the command's."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Final, NoReturn

from tokenferry.runtime.addresses import Address, is_loopback
from tokenferry.runtime.settings import PREFIX, UsageError

#: What cmd.exe acts on in an argument: the first set always, the second outside quotes. Python
#: quotes an argument only if it holds white space.
_READ_BY_CMD: Final = re.compile(r'["%\r\n]|\A[^ \t]*[&|<>^][^ \t]*\Z')


def environment(
    relay: Address, cleared: tuple[str, ...], ours: Mapping[str, str]
) -> dict[str, str]:
    """The user's variables but those that start with one of `cleared`, and then ours."""
    cleared = (*cleared, f"{PREFIX}KEY")
    kept = {k: v for k, v in os.environ.items() if not k.upper().startswith(cleared)}
    if is_loopback(relay.host):  # a proxy could read the key, and could not reach the relay
        for name in ("NO_PROXY",) if sys.platform == "win32" else ("NO_PROXY", "no_proxy"):
            others = os.environ.get(name) or os.environ.get(name.swapcase())
            kept[name] = others if others == "*" else ",".join(filter(None, (others, relay.host)))
    return kept | dict(ours)


def become(command: list[str], variables: Mapping[str, str]) -> NoReturn:
    try:
        if sys.platform == "win32":
            sys.exit(run_to_its_end(command, variables))
        else:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would it
                signal.signal(number, signal.SIG_DFL)
            os.execve(command[0], command, variables)
    except OSError as error:
        raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None


def run_to_its_end(command: list[str], variables: Mapping[str, str]) -> int:
    """For Windows, where one process cannot become another. Returns a status for `sys.exit`."""
    # npm installs each command as a batch file.
    if command[0].lower().endswith((".cmd", ".bat")):
        for argument in filter(_READ_BY_CMD.search, command[1:]):
            raise UsageError(
                f"Windows would not pass {argument!r} to {command[0]} as it is. "
                "Type it in the agent, or pipe it in."
            )
    # The console sends these to the agent too, and it is the agent that decides whether to stop.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, lambda *_: None)
    return ctypes.c_int32(subprocess.call(command, env=variables)).value
