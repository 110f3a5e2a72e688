"""Reading a whole database, and changing one.

A change is made on a copy, under a lock, and the copy then replaces the file. So readers need no
lock and no write access, which SQLite's own journals cannot offer, and a writer that is killed
leaves the file as it was.
"""

from __future__ import annotations

import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

import sqlite_utils

from tuning_db import exports, files, locks, migrations, schema, searches
from tuning_db.rows import Gpu, Key, Row, canonical_json, now
from tuning_db.searches import KeptSearch

_KIND = files.Kind("a tuning database", lambda head: head.startswith(b"SQLite"))
# How far the clock of the machine that tuned a row may be ahead of ours.
_CLOCK_SKEW = timedelta(minutes=10)


def read(path: Path) -> list[Row]:
    """Every row, in key order. A missing file has none."""
    if not _has_content(path):
        return []
    with closing(schema.open_snapshot(path)) as connection:
        schema.check_integrity(connection, path)
        return sorted(schema.select(connection, path), key=Row.identity)


def read_any(path: Path) -> list[Row]:
    """The rows of a database or of an export, which must exist. An export may be a pipe."""
    if _has_content(path):
        try:
            with path.open("rb") as file:
                if _KIND.recognises(file.read(16)):
                    return read(path)
        except OSError as error:
            raise schema.DatabaseError(f"{path} cannot be read: {error.strerror}") from error
    return exports.read(path)


def read_searches(path: Path, of: tuple[Gpu, Key] | None = None) -> list[KeptSearch]:
    """The kept search of every key, or of one."""
    if not _has_content(path):
        return []
    with closing(schema.open_snapshot(path)) as connection:
        try:
            return searches.select(connection, of)
        except sqlite3.Error as error:
            raise schema.DatabaseError(f"{path} is damaged: {error}") from error


def find_search(path: Path, gpu: Gpu, key: Key) -> KeptSearch | None:
    return next(iter(read_searches(path, (gpu, key))), None)


def save(path: Path, rows: Iterable[Row], kept: Iterable[KeptSearch] = ()) -> None:
    """Stores the rows and searches, all or none, each in place of any with its GPU and key."""
    with _rewriting(path) as database:
        _insert(database, rows)
        searches.insert(database.conn, kept)


def merge(
    path: Path,
    rows: Iterable[Row],
    is_stale: Callable[[Row], bool] = lambda row: False,
    check_loss: Callable[[Row, Row], None] | None = None,
) -> list[Row]:
    """Stores, all or none, the rows that outrank their rivals. Returns those.

    A current row beats a stale one, then one with a possible date beats one from the future, and
    then the later wins. That is one total order, so the order of merges, and repeating one, do not
    matter. `check_loss` sees each stored row beside the one that displaces it, and may raise.
    """
    latest = now(_CLOCK_SKEW)

    def rank(row: Row) -> tuple[bool, bool, str, float, str]:
        return not is_stale(row), row.tuned_at <= latest, row.tuned_at, -row.time_us, _text(row)

    with _rewriting(path) as database:
        held = {row.identity(): row for row in schema.select(database.conn, path)}
        taken: dict[tuple[str, ...], Row] = {}
        for row in rows:
            rival = taken.get(row.identity()) or held.get(row.identity())
            if rival is None or (_text(row) != _text(rival) and rank(row) > rank(rival)):
                taken[row.identity()] = row
        if check_loss:
            for identity in sorted(taken.keys() & held.keys()):
                check_loss(held[identity], taken[identity])
        _insert(database, taken.values())
    return list(taken.values())


def remove(path: Path, is_doomed: Callable[[Row], bool]) -> list[Row]:
    """Deletes the rows that match and their searches, all or none, and returns the rows."""
    if not _has_content(path):
        return []
    with _rewriting(path) as database:
        doomed = [row for row in schema.select(database.conn, path) if is_doomed(row)]
        keys = [(row.gpu, row.key) for row in doomed]
        statement = f"DELETE FROM {schema.TABLE} WHERE {schema.OF_KEY}"
        database.conn.executemany(statement, (schema.identity(*each) for each in keys))
        searches.delete(database.conn, keys)
    return sorted(doomed, key=Row.identity)


def remove_searches(path: Path, is_doomed: Callable[[KeptSearch], bool]) -> None:
    if doomed := list(filter(is_doomed, read_searches(path))):
        with _rewriting(path) as database:
            searches.delete(database.conn, ((each.gpu, each.key) for each in doomed))


def _text(row: Row) -> str:
    return canonical_json(row.flat())


def _insert(database: sqlite_utils.Database, rows: Iterable[Row]) -> None:
    database.table(schema.TABLE).insert_all(map(schema.to_record, rows), replace=True)


@contextmanager
def _rewriting(path: Path) -> Iterator[sqlite_utils.Database]:
    try:
        if files.is_stream(path):
            raise schema.DatabaseError(f"{path} cannot be written: it is not a regular file")
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with locks.writing(path), _scratch() as (connection, contents):
            if _has_content(path):
                with closing(schema.open_snapshot(path)) as original:
                    schema.check_integrity(original, path)
                    original.backup(connection)
                migrations.upgrade(connection)
            else:
                schema.create(connection)
            yield sqlite_utils.Database(connection)
            connection.commit()
            files.write(path, contents.read(), _KIND)
    except OSError as error:
        raise schema.DatabaseError(f"{path} cannot be written: {error.strerror}") from error
    except (sqlite3.Error, ValueError) as error:
        raise schema.DatabaseError(f"{path} cannot be changed: {error}") from error


@contextmanager
def _scratch() -> Iterator[tuple[sqlite3.Connection, BinaryIO]]:
    """An empty database with no name, and its bytes. SQLite before 3.36 may lack `serialize`."""
    with ExitStack() as cleanup:
        with tempfile.TemporaryDirectory() as folder:
            connection = cleanup.enter_context(closing(sqlite3.connect(Path(folder, "copy"))))
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("PRAGMA synchronous = OFF")
            contents = cleanup.enter_context(Path(folder, "copy").open("rb"))
        yield connection, contents


def _has_content(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size > 0
    except OSError as error:
        raise schema.DatabaseError(f"{path} cannot be read: {error.strerror}") from error
