"""A backup's file. It is a SQLite store, marked as a backup, whichever store it came from."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from tokenferry.relay.store.sqlite import SCHEMA
from tokenferry.runtime.settings import UsageError

#: SQLite's `application_id`, which a file holds at byte 68.
_MARK: Final = b"tfBk"
_MARK_AT: Final = 68


def _opened(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(path, timeout=10, isolation_level=None))


def copy_file(source: Path, target: Path) -> None:
    """As `source` is at one moment, whoever is writing to it. `target` gets all or nothing.

    It is not migrated, so the release that wrote `source` can still open the copy.
    """
    target.touch(mode=0o600)
    with _opened(source) as old, _opened(target) as new:
        if old.execute("PRAGMA user_version").fetchone()[0] > SCHEMA:
            raise UsageError(f"{source} was written by a newer tokenferry; upgrade this one")
        old.backup(new)


def seal(draft: Path) -> None:
    """Make a copy of a store into a backup: one file, with no kept response left in it."""
    with _opened(draft) as database:
        database.execute("PRAGMA journal_mode = DELETE")
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'responses'").fetchone():
            database.execute("DELETE FROM responses")
        database.execute(f"PRAGMA application_id = {int.from_bytes(_MARK)}")
        database.execute("VACUUM")


def unseal(backup: Path, store_file: Path) -> None:
    """Make a store's file from a backup, or from a copy of a store. Raises if it is not whole."""
    try:
        copy_file(backup, store_file)
        with _opened(store_file) as database:
            whole = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
            database.execute("SELECT kind, id, json FROM records LIMIT 1")
            database.execute("PRAGMA application_id = 0")
    except sqlite3.Error as error:
        raise UsageError(f"{backup} cannot be read as a tokenferry backup: {error}") from None
    if not whole:
        raise UsageError(f"{backup} is damaged")


def is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_MARK_AT + len(_MARK))[_MARK_AT:] == _MARK


def holds_nothing(store_file: Path) -> bool:
    with _opened(store_file) as database:
        used = "SELECT 1 FROM records UNION ALL SELECT 1 FROM totals"
        has_tables = database.execute("PRAGMA user_version").fetchone()[0]
        return not (has_tables and database.execute(used).fetchone())


def contents(store_file: Path) -> str:
    """What it holds, for a person."""
    with _opened(store_file) as database:
        kinds = "SELECT kind, count(*) FROM records WHERE kind != 'batch' GROUP BY kind"
        counts = [f"{kind}: {count:,}" for kind, count in database.execute(kinds)]
        (requests,) = database.execute("SELECT total(requests) FROM totals").fetchone()
    return f"Records: {', '.join(counts) or 'none'}. Requests in usage: {requests:,.0f}."


@contextlib.contextmanager
def drafting(path: Path, name: str) -> Iterator[Path]:
    """A file called `name` in a private folder, which becomes `path` if the block ends well."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        yield (draft := Path(folder, name))
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
