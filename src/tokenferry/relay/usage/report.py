"""Usage grouped for people: the same rows for the command and the admin API."""

import csv
import io
import time
from collections.abc import Sequence
from typing import Final

import msgspec

from tokenferry.relay.store.base import Store
from tokenferry.relay.store.records import Key
from tokenferry.relay.store.usage import Group, Totals, day_of
from tokenferry.turn.failure import invalid
from tokenferry.turn.request import Json

COUNTS: Final = ("requests", "failed", "input", "output", "cached", "mean_ms")


def columns(by: Sequence[str]) -> list[str]:
    """The report's columns, for words such as `key,day`."""
    names = [name.strip().lower() for words in by for name in words.split(",") if name.strip()]
    if not names or set(names) - set(Group._fields):
        raise invalid("by", f"must be one or more of {', '.join(Group._fields)}")
    # Keys' names need not be unique.
    grouped = (c for name in names for c in (("key", "key_id") if name == "key" else (name,)))
    return [*dict.fromkeys(grouped), *COUNTS]


async def report(store: Store, by: Sequence[str], days: int | None) -> list[Json]:
    """`days` counts back from today, in UTC. None means all time."""
    grouped = columns(by)[: -len(COUNTS)]
    if days is not None and not 1 <= days <= 10_000:
        raise invalid("days", "must be between 1 and 10000")
    names = {key.id: key.name for key in await store.all(Key)} | {"": "(anonymous)"}
    since = day_of(time.time() - (days - 1) * 86400) if days else ""
    sums: dict[tuple[str, ...], Totals] = {}
    for group, totals in (await store.totals(since)).items():
        values = group._asdict() | {"key": names.get(group.key, group.key), "key_id": group.key}
        sums.setdefault(tuple(values[name] for name in grouped), Totals()).add(totals)
    rows = []
    for labels, totals in sorted(sums.items()):
        counts = msgspec.structs.asdict(totals)
        counts["mean_ms"] = counts.pop("total_ms") // totals.requests
        rows.append(dict(zip(grouped, labels, strict=True)) | counts)
    return rows


def as_csv(header: Sequence[str], rows: list[Json]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(header)
    writer.writerows([_as_text(row[name]) for name in header] for row in rows)
    return out.getvalue()


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    starts = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(starts) else cell
