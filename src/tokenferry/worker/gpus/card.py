"""One reading of one GPU, whoever made it. None stands for what its driver does not say."""

from collections.abc import Callable
from typing import Final, Literal, TypeVar

from msgspec import Struct

T = TypeVar("T")
#: As many as a link's `Hello` takes.
MOST_CARDS: Final = 64


class ProcessUse(Struct, frozen=True):
    """`memory` is in bytes and `load` in percent. Each is 0 if the driver does not say."""

    pid: int
    memory: int = 0
    load: int = 0


class Card(Struct, frozen=True):
    vendor: Literal["NVIDIA", "AMD", "Apple"]
    #: Tells it from its vendor's other cards, in every reading.
    place: str
    name: str | None = None
    memory: int | None = None
    memory_used: int | None = None
    load: int | None = None
    processes: tuple[ProcessUse, ...] = ()

    @property
    def id(self) -> tuple[str, str]:
        return self.vendor, self.place


def or_none(question: Callable[[], T]) -> T | None:
    """Drivers fail in ways that no library lists: NVIDIA's 555 under WSL2 gives a name that is
    not UTF-8. One such answer must not cost the others."""
    try:
        return question()
    except Exception:
        return None
