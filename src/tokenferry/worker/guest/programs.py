"""Names the processes on a GPU, and tells the worker's engines and the desktop from the rest."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Final

import psutil

from tokenferry.worker.gpus.card import or_none
from tokenferry.worker.guest.contention import Program, Role

_DESKTOP: Final = (
    "dwm csrss explorer system x xorg xwayland gnome-shell mutter* kwin* plasmashell cinnamon "
    "xfwm4 picom sway hyprland niri weston cosmic-comp"
).split()
_BROWSERS: Final = "chrome chromium* firefox* msedge* brave* opera vivaldi* steamwebhelper".split()
#: By kind, what an engine's programs are called. The system does not say who listens on a port
#: if that is another user, as Ollama's service is, or if a container's port is forwarded.
_ENGINES: Final = {
    "ollama": ["ollama*"],
    "llama.cpp": ["llama-server*"],
    "lmstudio": ["lm studio*", "lm-studio*", "llmster*"],
    "vllm": ["vllm*"],
    "sglang": ["sglang*"],
    "transformers": ["transformers", "transformers.*"],
    "whisper.cpp": ["whisper-server*"],
    "stable-diffusion.cpp": ["sd-server*"],
    "piper": ["piper*"],
}


def identify(
    pids: Iterable[int], *, ports: Collection[int], kinds: Iterable[str], ignored: Collection[str]
) -> dict[int, Program]:
    """Blocks. Leaves out a process that has ended, or that the system or a container hides.

    A process is an engine's if it, or one that it descends from, is this worker, listens on one
    of `ports`, or has the name of an engine of one of `kinds`.
    """
    engine_pids = {os.getpid(), *_listeners(ports)}
    engine_names = [name for kind in kinds for name in _ENGINES.get(kind, ())]
    programs = {}
    for pid in pids:
        with suppress(psutil.Error, OSError, ValueError):
            process = psutil.Process(pid)
            family, name = [process, *(or_none(process.parents) or ())], _name(process)
            if any(p.pid in engine_pids or _among(_name(p), engine_names) for p in family):
                role = Role.ENGINE
            elif _among(name, [*_DESKTOP, *ignored]):
                role = Role.IGNORED
            else:
                role = Role.BROWSER if _among(name, _BROWSERS) else Role.OTHER
            if name or role is Role.ENGINE:
                programs[pid] = Program(name, role)
    return programs


def _listeners(ports: Collection[int]) -> set[int]:
    """Never process 1, which may listen for a service and from which every program descends."""
    with suppress(psutil.Error, OSError):
        sockets = psutil.net_connections("tcp") if ports else []
        listening = (each for each in sockets if each.status == psutil.CONN_LISTEN)
        return {s.pid for s in listening if s.pid and s.laddr and s.laddr.port in ports} - {1}
    return set()


def _name(process: psutil.Process) -> str:
    """For Python, that of the script or module that it runs."""
    name = ""
    with suppress(psutil.Error, OSError):
        name = process.name()
        if name.lower().startswith("python") and "-c" not in (words := process.cmdline()[1:4]):
            name = next((os.path.basename(w) for w in words if not w.startswith("-")), name)
    return "".join(filter(str.isprintable, name))[:64]


def _among(name: str, patterns: Iterable[str]) -> bool:
    def plain(text: str) -> str:
        return re.sub(r"\.exe$", "", text.lower())

    return any(fnmatchcase(plain(name), plain(pattern)) for pattern in patterns)
