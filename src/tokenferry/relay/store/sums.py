"""Daily totals added up and sorted by SQLite, in a thread, and handed over a page at a time.

A year of totals is more than the event loop can walk, and more than is worth holding in memory.
"""

import contextlib
import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Final, TypeVar

import trio
from msgspec.structs import astuple

from tokenferry.relay.store.base import StoreError
from tokenferry.relay.store.usage import Group, Totals

T = TypeVar("T")
_PAGE: Final = 1000
_COLUMNS: Final = (*Group._fields, *Totals.__struct_fields__)
_LABELS: Final = {
    "day": "day",
    "key": "coalesce(names.name, key)",
    "key_id": "key",
    "model": "model",
    "worker": "worker",
}


class Sums:
    """One report's own connection, so that saving usage and reading keys never wait for it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    async def fill(self, part: dict[Group, Totals]) -> None:
        """For a store that is not SQLite itself."""
        insert = f"INSERT INTO whole_totals VALUES ({', '.join('?' * len(_COLUMNS))})"
        rows = (group + astuple(totals) for group, totals in part.items())
        await _in_thread(lambda: self._database.executemany(insert, rows))

    async def add_up(self, labels: Sequence[str], since_day: str, names: Mapping[str, str]) -> None:
        """`labels` are `Group`'s fields, or `key_id`. `key` is the key's name in `names`."""
        by = ", ".join(_LABELS[label] for label in labels)
        sums = ", ".join(f"sum({name})" for name in Totals.__struct_fields__)
        query = (
            f"SELECT {by}, {sums} FROM whole_totals LEFT JOIN names ON names.id = key"
            f" WHERE day >= ? GROUP BY {by} ORDER BY {by}"
        )

        def run() -> sqlite3.Cursor:
            self._database.execute("CREATE TEMP TABLE names (id TEXT PRIMARY KEY, name TEXT)")
            self._database.executemany("INSERT INTO names VALUES (?, ?)", names.items())
            return self._database.execute(query, (since_day,))

        self._cursor = await _in_thread(run)

    async def page(self) -> list[tuple[Any, ...]]:
        """The next rows of labels and then `Totals`' counts, or none at the end."""
        return await _in_thread(lambda: self._cursor.fetchmany(_PAGE))


async def _in_thread(work: Callable[[], T]) -> T:
    try:
        return await trio.to_thread.run_sync(work)
    except sqlite3.Error as error:
        raise StoreError(str(error)) from error


@contextlib.asynccontextmanager
async def open_sums(path: str = "") -> AsyncIterator[Sums]:
    """Of the SQLite store at `path`, or else of a temporary file that is to be filled."""

    def connect() -> sqlite3.Connection:
        database = sqlite3.connect(path, timeout=10, check_same_thread=False)
        if not path:
            database.execute(f"CREATE TABLE whole_totals ({', '.join(_COLUMNS)})")
        return database

    database = await _in_thread(connect)
    try:
        yield Sums(database)
    finally:
        with trio.CancelScope(shield=True):
            await _in_thread(database.close)
