"""How to start one engine. It comes from the local file alone; a relay has no say in it."""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from tokenferry.runtime.settings import PREFIX, UsageError

PORT: Final = "{port}"
_SHELL_ONLY: Final = frozenset("| || & && ; < > >> 2> 2>&1".split())


class Launch(Struct, kw_only=True):
    model: str
    argv: list[str]
    env: dict[str, str] = {}
    preload: bool = False
    idle_timeout: float
    start_timeout: float
    #: Its standard error goes straight to the terminal, for the sake of progress bars.
    echo: bool = False

    def command(self, port: int) -> list[str]:
        return [word.replace(PORT, str(port)) for word in self.argv]

    def environment(self, port: int) -> dict[str, str]:
        """The worker's own, without its settings, among which are its keys."""
        kept = {k: v for k, v in os.environ.items() if not k.upper().startswith(PREFIX)}
        return kept | {name: value.replace(PORT, str(port)) for name, value in self.env.items()}


def runner_command(model: str) -> list[str]:
    # With -P, a folder named like a package cannot stand in for that package.
    return [sys.executable, "-P", "-m", "tokenferry.runner", f"--model={model}", "--port", PORT]


def split_command(command: str | Sequence[object], where: str) -> list[str]:
    """A string is split as a shell would split it, but no shell ever sees it."""
    if isinstance(command, str):
        lexer = shlex.shlex(command.replace("\\\n", " "), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        if sys.platform == "win32":  # a backslash is part of a path there
            lexer.escape = ""
        try:
            words = list(lexer)
        except ValueError as error:
            raise UsageError(f"{where}: `command` cannot be split: {str(error).lower()}") from None
        if odd := _SHELL_ONLY.intersection(words):
            raise UsageError(f"{where}: `command` is not run by a shell, so {min(odd)} won't work")
        if words and words[0].partition("=")[0].isidentifier() and "=" in words[0]:
            raise UsageError(f"{where}: `command` is not run by a shell; set variables in `env`")
    else:
        words = list(map(str, command))
    if not words or any("\0" in word for word in words):
        raise UsageError(f"{where}: `command` is empty, or holds a null character")
    home = ("~/", f"~{os.sep}")
    return [os.path.expanduser(word) if word.startswith(home) else word for word in words]
