"""Reading a whole database, and changing one.

A change is made on a copy, under a lock, and the copy is then renamed over the file. So readers
need no lock and no write access, which SQLite's own journals cannot offer, and a writer that is
killed leaves the file as it was.
"""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlite_utils
from filelock import FileLock

from tuning_db import schema
from tuning_db.rows import Row


def read(path: Path) -> list[Row]:
    """Every row, in key order. A missing file has none."""
    if not _has_content(path):
        return []
    with closing(schema.open_snapshot(path)) as connection:
        return schema.select(connection, path, f"ORDER BY gpu, {', '.join(schema.PRIMARY_KEY)}")


def save(path: Path, rows: Iterable[Row]) -> None:
    """Stores the rows, all or none, each in place of any with its GPU and key."""
    with _rewriting(path) as database:
        database.table(schema.TABLE).insert_all(map(schema.to_record, rows), replace=True)


@contextmanager
def _rewriting(path: Path) -> Iterator[sqlite_utils.Database]:
    target = path.resolve()
    draft = target.with_name(f"{target.name}.new")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            try:
                with closing(_open_draft(target, draft)) as database:
                    yield database
                    database.conn.commit()
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise schema.DatabaseError(f"{path} cannot be written: {error}") from error
    except sqlite3.Error as error:
        raise schema.DatabaseError(f"{path} cannot be changed: {error}") from error


def _open_draft(path: Path, draft: Path) -> sqlite_utils.Database:
    draft.unlink(missing_ok=True)
    exists = _has_content(path)
    if exists:
        schema.open_snapshot(path).close()
        shutil.copy(path, draft)
    database = sqlite_utils.Database(draft)
    # The draft is thrown away on any failure, so it needs no journal.
    database.execute("PRAGMA journal_mode = OFF")
    if not exists:
        _create(database)
    return database


def _create(database: sqlite_utils.Database) -> None:
    database.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {schema.VERSION}")
    table = database.create_table(
        schema.TABLE,
        schema.COLUMNS,
        pk=schema.PRIMARY_KEY,
        not_null=schema.COLUMNS.keys() - {"torch_us"},
    )
    for columns in schema.NEIGHBOUR_INDEXES:
        table.create_index(columns)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
