"""Dispatch's view of a database: it only reads, never waits and never raises."""

from __future__ import annotations

import os
import sqlite3
import threading
import warnings
from pathlib import Path

from tuning_db import schema
from tuning_db.rows import Gpu, Key, Row

# How many rows to fetch on each side of a key's magnitude. It bounds the cost of a lookup.
_WINDOW = 24


class DatabaseWarning(UserWarning):
    """The tuning database is unusable, so calls run with their default configurations."""


class Lookup:
    """Queries on the file at `path`, which may appear, or be replaced, at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._stamp: tuple[int, ...] | None = None
        self._connection: sqlite3.Connection | None = None

    def exact(self, gpu: Gpu, key: Key) -> list[Row]:
        """This GPU's row for the key, if there is one."""
        where = " AND ".join(f"{column} = ?" for column in schema.PRIMARY_KEY)
        return self._select(
            f"WHERE {where}", key.op, key.dtypes, key.kin, key.traits, key.sizes, gpu.name
        )

    def near(self, gpu: Gpu, key: Key) -> list[Row]:
        """This GPU's rows for the key's kin and traits, at sizes around the key's."""
        return self._around(key, "gpu = ?", gpu.name)

    def near_on_others(self, gpu: Gpu, key: Key) -> list[Row]:
        """The same from the other GPUs of this architecture."""
        return self._around(key, "arch = ? AND gpu != ?", gpu.arch, gpu.name)

    def _around(self, key: Key, owner: str, *values: str) -> list[Row]:
        return [
            row
            for side in (">= ? ORDER BY magnitude", "< ? ORDER BY magnitude DESC")
            for row in self._select(
                f"WHERE {owner} AND kin = ? AND traits = ? AND magnitude {side} LIMIT {_WINDOW}",
                *values,
                key.kin,
                key.traits,
                key.magnitude(),
            )
        ]

    def _select(self, clauses: str, *values: object) -> list[Row]:
        with self._lock:
            try:
                connection = self._current()
                return schema.select(connection, self._path, clauses, *values) if connection else []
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
            if status.st_size:
                self._connection = schema.open_snapshot(self._path)
        return self._connection

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


_lookups: dict[Path, Lookup] = {}
# A connection, and a lock that another thread held, must not cross a fork.
os.register_at_fork(after_in_child=_lookups.clear)


def user_lookup() -> Lookup:
    """The lookup on the user's database."""
    path = schema.default_path()
    return _lookups.get(path) or _lookups.setdefault(path, Lookup(path))
