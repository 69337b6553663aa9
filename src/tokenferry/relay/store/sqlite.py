"""The store in one SQLite file."""

import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Final, TypeVar

import trio
from msgspec import json

from tokenferry.relay.store.base import R, Store, StoreError
from tokenferry.relay.store.records import Record
from tokenferry.runtime.settings import UsageError

T = TypeVar("T")
FILE_NAME: Final = "tokenferry.db"
#: Entry N takes the schema from version N to N + 1. A released entry never changes.
_MIGRATIONS: Final = (
    (
        "CREATE TABLE records (kind TEXT, id TEXT, json TEXT NOT NULL, PRIMARY KEY (kind, id))",
        "CREATE TABLE revision (number INTEGER NOT NULL)",
        "INSERT INTO revision VALUES (0)",
    ),
)


def _connect(folder: Path) -> sqlite3.Connection:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / FILE_NAME).touch(mode=0o600)
    database = sqlite3.connect(folder / FILE_NAME, timeout=10, check_same_thread=False)
    try:
        database.execute("PRAGMA journal_mode = WAL")
        with database:
            database.execute("BEGIN IMMEDIATE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > len(_MIGRATIONS):
                raise UsageError(f"{folder} was written by a newer tokenferry; upgrade this one")
            for version, statements in enumerate(_MIGRATIONS[version:], version + 1):  # noqa: B020
                for statement in statements:
                    database.execute(statement)
                database.execute(f"PRAGMA user_version = {version}")
    except BaseException:
        database.close()
        raise
    return database


class SqliteStore(Store):
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._one_at_a_time = trio.CapacityLimiter(1)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run one transaction in a thread."""

        def transact() -> T:
            with self._database:
                return work(self._database)

        try:
            return await trio.to_thread.run_sync(transact, limiter=self._one_at_a_time)
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error

    async def revision(self) -> int:
        return int(await self._run(lambda db: db.execute("SELECT * FROM revision").fetchone()[0]))

    async def all(self, shape: type[R]) -> list[R]:
        query = "SELECT json FROM records WHERE kind = ? ORDER BY rowid"
        rows = await self._run(lambda db: db.execute(query, (shape.kind,)).fetchall())
        return [json.decode(text, type=shape) for (text,) in rows]

    async def put(self, record: Record) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.execute(
                "INSERT INTO records VALUES (?, ?, ?)"
                " ON CONFLICT (kind, id) DO UPDATE SET json = excluded.json",
                (record.kind, record.id, json.encode(record).decode()),
            )
            db.execute("UPDATE revision SET number = number + 1")

        await self._run(write)


@asynccontextmanager
async def open_sqlite(data: str) -> AsyncIterator[SqliteStore]:
    folder = Path(data).expanduser()  # noqa: ASYNC240
    try:
        database = await trio.to_thread.run_sync(_connect, folder)
    except (OSError, sqlite3.Error) as error:
        raise UsageError(f"cannot open the store in {folder} (--data): {error}") from None
    try:
        yield SqliteStore(database)
    finally:
        database.close()
