"""What starts a worker at login on macOS and Windows. Its key stays in its settings file."""

import os
import plistlib
import subprocess
import sys
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import Final

from tokenferry.cli.deploy.rendering import render
from tokenferry.runtime.settings import UsageError

_CONFIG: Final = "~/.tokenferry/worker.toml"
_RESTART_SECONDS: Final = 10


def launchd_agent(python: str | None, config: str | None, drain: float, stop: int) -> str:
    program = _path(PurePosixPath, python or sys.executable, "--python")
    settings = _path(PurePosixPath, config or _CONFIG, "--config")
    log = str(settings.with_suffix(".log"))
    agent = {
        "Label": "tokenferry.worker",
        "ProgramArguments": [str(program), "-I", "-m", "tokenferry", *_worker(settings, drain)],
        "WorkingDirectory": str(settings.parent),
        # launchd's own PATH has no Homebrew, where engines such as llama-server are.
        "EnvironmentVariables": {"PATH": os.environ.get("PATH", os.defpath)},
        "RunAtLoad": True,
        "KeepAlive": True,
        "ThrottleInterval": _RESTART_SECONDS,
        "ExitTimeOut": stop,
        "ProcessType": "Interactive",  # or launchd throttles it, and the engines that it starts
        "StandardOutPath": log,
        "StandardErrorPath": log,
    }
    return plistlib.dumps(agent, sort_keys=False).decode()


def windows_task(python: str | None, config: str | None, user: str | None, drain: float) -> str:
    program = _path(PureWindowsPath, python or sys.executable, "--python")
    settings = _path(PureWindowsPath, config or _CONFIG, "--config")
    if not user and sys.platform != "win32":
        raise UsageError("run this on the Windows machine, or name its user with --user")
    user = user or "{USERDOMAIN}\\{USERNAME}".format_map(os.environ)
    if not user.isprintable():
        raise UsageError(f"--user must be the name of a user, not {user!r}")
    logged = ["-I", "-m", "tokenferry.cli.logged", str(settings.with_suffix(".log"))]
    return render(
        "task.xml",
        user=user,
        program=program.with_name("pythonw.exe"),  # which opens no window
        arguments=subprocess.list2cmdline([*logged, *_worker(settings, drain)]),
        folder=settings.parent,
    )


def _worker(settings: PurePath, drain: float) -> list[str]:
    return ["worker", "--config", str(settings), "--drain-timeout", f"{drain:g}"]


def _path(kind: type[PurePath], text: str, flag: str) -> PurePath:
    """A file's full path on the target, which need not be the system that this runs on."""
    text = text.strip()
    native = isinstance(PurePath(), kind)
    path = kind(os.path.abspath(os.path.expanduser(text)) if native else text)
    if not (path.is_absolute() and path.name and str(path).isprintable()):
        raise UsageError(f"{flag} must be a file's full path on the worker's system, not {text!r}")
    # Task Scheduler replaces %NAME% and $(NAME), and has no way to escape them.
    if kind is PureWindowsPath and any(mark in str(path) for mark in ("%", "$(", '"')):
        raise UsageError(f'{flag}: a task cannot use a path with %, $( or " in it: {path}')
    if native and not os.path.isfile(path):
        print(f"tokenferry: the worker will need {path}, which does not exist.", file=sys.stderr)
    return path
