"""The file format: its identity, its version, and how a row is stored."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tuning_db import json_records, migrations
from tuning_db.rows import Gpu, Key, Row, canonical_json
from tuning_db.text import brief, printable

APPLICATION_ID = int.from_bytes(b"TKDB")

TABLE = "winners"
_COLUMNS = {
    "gpu": "TEXT NOT NULL",
    "arch": "TEXT NOT NULL",
    "multiprocessors": "INTEGER NOT NULL",
    **dict.fromkeys(("op", "dtypes", "kin", "traits", "sizes"), "TEXT NOT NULL"),
    "magnitude": "INTEGER NOT NULL",
    **dict.fromkeys(("variant", "config"), "TEXT NOT NULL"),
    "lends": "INTEGER NOT NULL",
    **dict.fromkeys(("source_hash", "toolchain"), "TEXT NOT NULL"),
    "time_us": "REAL NOT NULL",
    **dict.fromkeys(("default_us", "torch_us", "roof_us"), "REAL"),
    **dict.fromkeys(("call", "tuned_at"), "TEXT NOT NULL"),
}
PRIMARY_KEY = ("op", "dtypes", "kin", "traits", "sizes", "gpu")
# The condition for one key on one GPU, whose values `identity` gives.
OF_KEY = " AND ".join(f"{column} = ?" for column in PRIMARY_KEY)
_JSON_COLUMNS = ("traits", "sizes", "config", "call")


class DatabaseError(Exception):
    """A tuning database that cannot be used. The message names the file and the reason."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # It may quote the file.


def default_path() -> Path:
    """`KERNELS_DB`, or else a file in the user's data folder."""
    if named := os.environ.get("KERNELS_DB"):
        return Path(named).expanduser()
    import platformdirs

    return platformdirs.user_data_path("tuned-kernels") / "tuning.db"


def create(connection: sqlite3.Connection) -> None:
    columns = ", ".join(f"{name} {kind}" for name, kind in _COLUMNS.items())
    connection.executescript(
        f"""
        PRAGMA application_id = {APPLICATION_ID};
        PRAGMA user_version = {migrations.current_version()};
        CREATE TABLE {TABLE} ({columns}, PRIMARY KEY ({", ".join(PRIMARY_KEY)}));
        CREATE INDEX neighbours ON {TABLE} (gpu, kin, traits, magnitude);
        """
    )


def in_memory(rows: Iterable[Row]) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    create(connection)
    names, slots = ", ".join(_COLUMNS), ", ".join(f":{name}" for name in _COLUMNS)
    statement = f"INSERT OR REPLACE INTO {TABLE} ({names}) VALUES ({slots})"
    connection.executemany(statement, map(to_record, rows))
    return connection


def open_snapshot(path: Path) -> sqlite3.Connection:
    """Opens a database to read, taking no lock: writers replace the file and never change it.

    A file of an older format is upgraded in memory, and stays as it is on disk.
    """
    try:
        connection = sqlite3.connect(
            f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False
        )
    except sqlite3.Error as error:
        raise DatabaseError(f"{path} cannot be opened: {error}") from error
    with ExitStack() as cleanup:
        cleanup.callback(connection.close)
        try:
            if _version(connection, path) == migrations.current_version():
                cleanup.pop_all()
                return connection
            copy = sqlite3.connect(":memory:", check_same_thread=False)
            connection.backup(copy)
            migrations.upgrade(copy)
        except sqlite3.Error as error:
            raise DatabaseError(
                f"{path} is damaged or is not a tuning database: {error}"
            ) from error
    return copy


def _version(connection: sqlite3.Connection, path: Path) -> int:
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    version, newest = migrations.version_of(connection), migrations.current_version()
    if application != APPLICATION_ID or version < 1:
        raise DatabaseError(f"{path} is another program's SQLite file, not a tuning database")
    if version > newest:
        raise DatabaseError(
            f"{path} has format version {version}, and this release reads up to {newest}: "
            "upgrade tuned-kernels"
        )
    return version


def check_integrity(connection: sqlite3.Connection, path: Path) -> None:
    try:
        (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        verdict = str(error)
    if verdict != "ok":
        raise DatabaseError(f"{path} is damaged: {' '.join(verdict.split())}")


def identity(gpu: Gpu, key: Key) -> tuple[str, ...]:
    return *vars(key).values(), gpu.name


def to_record(row: Row) -> dict[str, Any]:
    record = row.flat()
    for column in _JSON_COLUMNS:
        record[column] = canonical_json(record[column])
        json_records.check_nesting(record[column])  # Or no reader would take the file.
    return {**record, "magnitude": row.key.magnitude()}


def select(
    connection: sqlite3.Connection, path: Path, clauses: str = "", *values: object
) -> list[Row]:
    """The rows that SQL `clauses` pick, with `values` bound to their placeholders."""
    try:
        found = connection.execute(f"SELECT {', '.join(_COLUMNS)} FROM {TABLE} {clauses}", values)
        return [_to_row(dict(zip(_COLUMNS, record, strict=True))) for record in found.fetchall()]
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise DatabaseError(f"{path} is damaged: {brief(str(error))}") from error


def _to_row(record: dict[str, Any]) -> Row:
    record.update({name: json_records.loads(record[name]) for name in _JSON_COLUMNS})
    return Row.from_flat({**record, "lends": bool(record["lends"])})
