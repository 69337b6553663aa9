"""`pythonw -m tokenferry.cli.logged FILE COMMAND...` appends the command's output to a file.

Task Scheduler keeps no output. This is not a flag, because errors in the flags and the settings
must reach the file too.
"""

import os
import sys

from tokenferry.cli import main


def _append_output_to(path: str) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(log, descriptor)
        stream = open(descriptor, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


if __name__ == "__main__":
    _append_output_to(sys.argv.pop(1))
    main()
