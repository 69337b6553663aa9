"""Usage as it is stored. Never a request's text."""

import secrets
import time
from collections import Counter
from typing import Final, NamedTuple

from msgspec import Struct, field

from tokenferry.pipeline.operation import Unit

#: How long a request's own row is kept. Its day's totals are kept for good.
ROW_DAYS: Final = 30
#: The last fields of both `Row` and `Totals`. Stores keep them apart, unseen by release 0.1.0.
UNITS: Final = tuple(unit.value for unit in Unit)


def day_of(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_time))


class Row(Struct, gc=False):
    """One request. `key` is a key's id, or empty for a caller who had none."""

    time: float
    id: str
    key: str
    dialect: str
    outcome: str
    model: str = ""
    worker: str = ""
    input: int = 0
    output: int = 0
    cached: int = 0
    queue_ms: int = 0
    first_token_ms: int = 0
    total_ms: int = 0
    attempts: int = 0
    seconds: int = 0
    characters: int = 0
    pictures: int = 0


class Group(NamedTuple):
    day: str
    key: str
    model: str
    worker: str


class Totals(Struct, gc=False):
    requests: int = 0
    failed: int = 0
    input: int = 0
    output: int = 0
    cached: int = 0
    total_ms: int = 0
    seconds: int = 0
    characters: int = 0
    pictures: int = 0

    def add(self, more: "Totals") -> None:
        self.requests += more.requests
        self.failed += more.failed
        self.input += more.input
        self.output += more.output
        self.cached += more.cached
        self.total_ms += more.total_ms
        self.seconds += more.seconds
        self.characters += more.characters
        self.pictures += more.pictures


class Credit(Struct):
    earned: int = 0
    spent: int = 0


class Batch(Struct):
    """Stored all at once or not at all, and only once however often it is offered."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    rows: list[Row] = []
    totals: dict[Group, Totals] = {}
    #: By owner.
    credits: dict[str, Credit] = {}
    #: What daily quotas go by: amounts by day and account, as in `access/quotas.py`.
    spent: Counter[tuple[str, str]] = field(default_factory=Counter)
