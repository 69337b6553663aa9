"""What a runner says of itself."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from tokenferry.dialects.mlx.keys import decode_folded, fold
from tokenferry.dialects.mlx.template import Template
from tokenferry.turn.events import Count


class Status(Struct, frozen=True):
    early: bool
    context: int | None = None
    #: Only the built-in runner tells its model's name and template.
    model: str = ""
    template: Template | None = None


class _Body(Struct, rename=fold):
    status: int
    progress: float
    context_length: Count | None = None
    model: str = ""
    chat_template: str = ""
    bos_token: str = ""
    eos_token: str = ""


def read_status(body: bytes) -> Status:
    """Raises `ValueError` if this is not the body of a runner's `/v1/status`."""
    try:
        said = decode_folded(body, _Body)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not the status of an MLX runner: {error}") from None
    template = None
    if said.chat_template:
        with suppress(ValueError):  # the runner can still continue text, or use its owner's file
            template = Template(said.chat_template, said.bos_token, said.eos_token)
    return Status(said.context_length is None, said.context_length or None, said.model, template)
