"""Which model an agent gets, and whether it is up to the work."""

import re
import sys
from typing import Final
from urllib.parse import quote

from msgspec import Struct
from rich.console import Console
from rich.prompt import IntPrompt

from tokenferry.cli.remote import Remote
from tokenferry.runtime.settings import UsageError
from tokenferry.turn.models import TOOLS, Name

#: Claude Code and OpenCode ask for no more of their own accord.
_MOST_OUTPUT: Final = 32_000
#: Workers name their models. OpenCode would read a file for `{file:PATH}`, and on Windows cmd.exe
#: would run what follows `&`.
_UNSAFE: Final = re.compile(r"""["'`{}$%&|<>^!]""")


class Offered(Struct):
    id: Name
    abilities: list[str] = []
    context_length: int | None = None
    max_completion_tokens: int | None = None


class _List(Struct):
    data: list[Offered]


def choose(relay: Remote, name: str | None) -> Offered:
    if name := (name or "").strip():
        model = relay.get(f"/v1/models/{quote(name, safe='')}", Offered)
    else:
        model = _pick([x for x in relay.get("/v1/models", _List).data if TOOLS in x.abilities])
    if unsafe := _UNSAFE.search(model.id):
        raise UsageError(
            f"an agent may take the {unsafe[0]} in the name {model.id!r} for a command. "
            "Give the model a plainer name, or an alias on the relay."
        )
    return model


def _pick(able: list[Offered]) -> Offered:
    if not able:
        raise UsageError("the relay has no model with tools just now, and an agent needs them")
    if len(able) == 1:
        return able[0]
    lines = (
        f"{number:>3}. {model.id}"
        + (f" ({size:,} tokens)" if (size := model.context_length) else "")
        for number, model in enumerate(able, 1)
    )
    menu = "These models have tools:\n" + "\n".join(lines)
    if not sys.stdin.isatty():  # what is piped in is the agent's
        raise UsageError(f"choose a model with --model. {menu}")
    print(menu, file=sys.stderr)
    numbers = [str(number) for number in range(1, len(able) + 1)]
    try:
        answer = IntPrompt.ask(
            "Which one?", console=Console(stderr=True), choices=numbers, show_choices=False
        )
    except EOFError:
        raise UsageError("no model was chosen") from None
    return able[answer - 1]


def output_limit(model: Offered) -> int | None:
    """Agents set this much of the context aside for each answer, so it is at most a quarter."""
    quarter = min(model.context_length // 4, _MOST_OUTPUT) if model.context_length else None
    return min(filter(None, (model.max_completion_tokens, quarter)), default=None)


def doubts(model: Offered, agent: str, least_context: int) -> list[str]:
    found = []
    if TOOLS not in model.abilities:
        found.append(f"{model.id} is not known to have tools, and {agent} needs them.")
    if not model.context_length:
        found.append(
            f"{model.id} does not state its context, so {agent} will assume a large one. "
            "Give the real one with --context."
        )
    elif model.context_length < least_context:
        found.append(
            f"{model.id} has a context of {model.context_length:,} tokens, and {agent} needs about "
            f"{least_context:,}. Give its engine more: for Ollama, with the worker's --context."
        )
    return found
