"""Reading a whole database, and changing one.

A change is made on a copy, under a lock, and the copy is then renamed over the file. So readers
need no lock and no write access, which SQLite's own journals cannot offer, and a writer that is
killed leaves the file as it was.
"""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlite_utils
from filelock import FileLock

from tuning_db import exports, migrations, schema
from tuning_db.rows import Row, canonical_json


def read(path: Path) -> list[Row]:
    """Every row, in key order. A missing file has none."""
    if not _has_content(path):
        return []
    with closing(schema.open_snapshot(path)) as connection:
        schema.check_integrity(connection, path)
        return sorted(schema.select(connection, path), key=Row.identity)


def read_any(path: Path) -> list[Row]:
    """The rows of a database or of an export, which must exist."""
    try:
        with path.open("rb") as file:
            is_sqlite = file.read(6) == b"SQLite"
    except OSError as error:
        raise schema.DatabaseError(f"{path} cannot be read: {error.strerror}") from error
    return read(path) if is_sqlite else exports.read(path)


def save(path: Path, rows: Iterable[Row]) -> None:
    """Stores the rows, all or none, each in place of any with its GPU and key."""
    with _rewriting(path) as database:
        _insert(database, rows)


def merge(path: Path, rows: Iterable[Row]) -> list[Row]:
    """Stores, all or none, the rows that were tuned later than their rivals. Returns those.

    Rivals are ranked by one total order, so the order of merges, and repeating one, do not matter.
    """
    with _rewriting(path) as database:
        held = {row.identity(): row for row in schema.select(database.conn, path)}
        taken = {}
        for row in rows:
            if row.identity() not in held or _rank(row) > _rank(held[row.identity()]):
                held[row.identity()] = taken[row.identity()] = row
        _insert(database, taken.values())
    return list(taken.values())


def remove(path: Path, is_doomed: Callable[[Row], bool]) -> list[Row]:
    """Deletes the rows that match, all or none, and returns them."""
    if not _has_content(path):
        return []
    with _rewriting(path) as database:
        doomed = [row for row in schema.select(database.conn, path) if is_doomed(row)]
        where = " AND ".join(f"{column} = :{column}" for column in schema.PRIMARY_KEY)
        records = map(schema.to_record, doomed)
        database.conn.executemany(f"DELETE FROM {schema.TABLE} WHERE {where}", records)
    return sorted(doomed, key=Row.identity)


def _rank(row: Row) -> tuple[str, float, str]:
    return row.tuned_at, -row.time_us, canonical_json(row.flat())


def _insert(database: sqlite_utils.Database, rows: Iterable[Row]) -> None:
    database.table(schema.TABLE).insert_all(map(schema.to_record, rows), replace=True)


@contextmanager
def _rewriting(path: Path) -> Iterator[sqlite_utils.Database]:
    target = path.resolve()
    draft = target.with_name(f"{target.name}.new")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            try:
                with closing(_open_draft(path, draft)) as connection:
                    yield sqlite_utils.Database(connection)
                    connection.commit()
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise schema.DatabaseError(f"{path} cannot be written: {error}") from error
    except sqlite3.Error as error:
        raise schema.DatabaseError(f"{path} cannot be changed: {error}") from error


def _open_draft(path: Path, draft: Path) -> sqlite3.Connection:
    draft.unlink(missing_ok=True)
    exists = _has_content(path)
    if exists:
        with closing(schema.open_snapshot(path)) as original:
            schema.check_integrity(original, path)
        shutil.copy(path, draft)
    connection = sqlite3.connect(draft)
    # The draft is thrown away on any failure, so it needs no journal on disk.
    connection.execute("PRAGMA journal_mode = MEMORY")
    if exists:
        migrations.upgrade(connection)
    else:
        schema.create(connection)
    return connection


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
