"""This host's GPUs. Whatever a driver does, nothing here raises or takes more than 5 s."""

import threading
from typing import Final

import trio
from msgspec import Struct, structs

from tokenferry.link.frames import Gpu
from tokenferry.worker.gpus import amd, apple, nvidia
from tokenferry.worker.gpus.card import MOST_CARDS, Card, or_none

#: A wedged driver blocks for ever, and the worker can do without its answer.
_SECONDS: Final = 5.0
#: Held while the drivers are asked, so that a wedged one keeps one thread and no more.
_asking: Final = threading.Lock()
_MOST_MEMORY: Final = 2**50
_LONGEST_NAME: Final = 128
#: The cards that `find_gpus` last gave.
_found: list[Card] = []


class GpuUse(Struct, frozen=True):
    """Bytes and percent. None is what the driver does not say."""

    memory_used: int | None = None
    load: int | None = None


async def find_gpus() -> tuple[Gpu, ...]:
    _found[:] = await read_cards()
    return tuple(Gpu(card.name or f"{card.vendor} GPU", card.memory or 0) for card in _found)


async def gpu_use() -> tuple[GpuUse, ...]:
    """One for each of `find_gpus`, in its order, even if a card has since stopped answering."""
    cards = await read_cards() if _found else []
    use = {card.id: GpuUse(card.memory_used, card.load) for card in cards}
    return tuple(use.get(card.id, GpuUse()) for card in _found)


async def read_cards() -> list[Card]:
    with trio.move_on_after(_SECONDS):
        return await trio.to_thread.run_sync(_ask_drivers, abandon_on_cancel=True)
    return []


def _ask_drivers() -> list[Card]:
    if not _asking.acquire(timeout=_SECONDS):
        return []
    try:
        cards = [card for vendor in (nvidia, amd, apple) for card in or_none(vendor.cards) or ()]
    finally:
        _asking.release()
    return list(map(_believable, cards[:MOST_CARDS]))


def _believable(card: Card) -> Card:
    """The relay drops a link that tells it anything else."""

    def within(value: object, most: int) -> int | None:
        return value if isinstance(value, int) and 0 <= value <= most else None

    name = card.name if isinstance(card.name, str) else ""
    return structs.replace(
        card,
        name="".join(filter(str.isprintable, name)).strip()[:_LONGEST_NAME] or None,
        memory=within(card.memory, _MOST_MEMORY),
        memory_used=within(card.memory_used, _MOST_MEMORY),
        load=within(card.load, 100),
    )
