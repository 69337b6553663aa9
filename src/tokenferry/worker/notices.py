"""What a worker tells its owner."""

import contextlib

from tokenferry.runtime.terminal import printable
from tokenferry.turn.models import THINKING, TOOLS, VISION, Model, plain_name


def say(text: str) -> None:
    """Parts of `text` come from a relay or an engine, so nothing in it may steer the terminal."""
    with contextlib.suppress(OSError, ValueError):  # a closed terminal must not stop the answers
        print(printable(text, keep="\n"), flush=True)


def describe_model(model: Model) -> str:
    can = [
        a for a in ("generate", "embed", "rerank", TOOLS, VISION, THINKING) if a in model.abilities
    ]
    context = [f"context {model.context}"] if model.context else []
    return f"{plain_name(model.name)} ({', '.join(can + context)})"
