"""Dispatch's view of a database: it only reads, never waits and never raises."""

from __future__ import annotations

import os
import sqlite3
import threading
import warnings
from pathlib import Path

from tuning_db import exports, schema
from tuning_db.rows import Gpu, Key, Row

SHIPPED = Path(__file__).parent / "shipped"
# How many rows to fetch on each side of a key's magnitude. It bounds the cost of a lookup.
_WINDOW = 24
_MOST_ANSWERS = 4096


class DatabaseWarning(UserWarning):
    """The tuning database is unusable, so calls run with their default configurations."""


class Lookup:
    """Queries on the file at `path`, which may appear, or be replaced, at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._stamp: tuple[int, ...] | None = None
        self._connection: sqlite3.Connection | None = None
        # Many shapes share a key, and each new one asks again.
        self._answers: dict[tuple[object, ...], list[Row]] = {}

    def exact(self, gpu: Gpu, key: Key) -> list[Row]:
        """This GPU's row for the key, if there is one."""
        return self._select(f"WHERE {schema.OF_KEY}", *schema.identity(gpu, key))

    def near(self, gpu: Gpu, key: Key) -> list[Row]:
        """This GPU's rows for the key's kin and traits, at sizes around the key's."""
        return [
            row
            for side in (">= ? ORDER BY magnitude", "< ? ORDER BY magnitude DESC")
            for row in self._select(
                f"WHERE gpu = ? AND kin = ? AND traits = ? AND magnitude {side} LIMIT {_WINDOW}",
                *(gpu.name, key.kin, key.traits, key.magnitude()),
            )
        ]

    def others_like(self, gpu: Gpu) -> list[Gpu]:
        """The other GPUs of this architecture that have rows. Each costs one step in an index."""
        found, name = [], ""
        while rows := self._select("WHERE gpu > ? ORDER BY gpu LIMIT 1", name):
            found.append(rows[0].gpu)
            name = rows[0].gpu.name
        return [each for each in found if each.arch == gpu.arch and each.name != gpu.name]

    def _select(self, clauses: str, *values: object) -> list[Row]:
        with self._lock:
            try:
                if not (connection := self._current()):
                    return []
                if (query := (clauses, *values)) not in self._answers:
                    if len(self._answers) >= _MOST_ANSWERS:
                        self._answers.clear()
                    self._answers[query] = schema.select(connection, self._path, clauses, *values)
                return list(self._answers[query])
            except schema.DatabaseError as error:
                # Not asked again until the file changes, so this warns once.
                self._close()
                warnings.warn(f"{error}. Using default configurations.", DatabaseWarning, 2)
                return []

    def _current(self) -> sqlite3.Connection | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != self._stamp:
            self._close()
            self._stamp = stamp
            self._connection = self._open(status)
        return self._connection

    def _open(self, status: os.stat_result) -> sqlite3.Connection | None:
        return schema.open_snapshot(self._path) if status.st_size else None

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self._answers.clear()


class _ShippedLookup(Lookup):
    """The same queries on a folder of exports."""

    def _open(self, status: os.stat_result) -> sqlite3.Connection:
        return schema.in_memory(shipped_rows())


def shipped_rows() -> list[Row]:
    return [row for file in sorted(SHIPPED.glob("*.jsonl")) for row in exports.read(file)]


_lookups: dict[Path, Lookup] = {}
# A connection, and a lock that another thread held, must not cross a fork.
os.register_at_fork(after_in_child=_lookups.clear)


def lookups() -> list[Lookup]:
    """The user's database, and then the results that ship with the package."""
    kinds = ((schema.default_path(), Lookup), (SHIPPED, _ShippedLookup))
    return [_lookups.get(path) or _lookups.setdefault(path, kind(path)) for path, kind in kinds]
