"""The file format: its identity, its version, and how a row is stored."""

from __future__ import annotations

import json
import os
import sqlite3
from pathlib import Path
from typing import Any

from tuning_db.rows import Row, canonical_json

APPLICATION_ID = int.from_bytes(b"TKDB")
VERSION = 1

TABLE = "winners"
COLUMNS: dict[str, type] = {
    "gpu": str,
    "arch": str,
    "multiprocessors": int,
    "op": str,
    "dtypes": str,
    "kin": str,
    "traits": str,
    "sizes": str,
    "magnitude": int,
    "variant": str,
    "config": str,
    "source_hash": str,
    "toolchain": str,
    "time_us": float,
    "default_us": float,
    "torch_us": float,
    "call": str,
    "tuned_at": str,
}
PRIMARY_KEY = ("op", "dtypes", "kin", "traits", "sizes", "gpu")
NEIGHBOUR_INDEXES = (("gpu", "kin", "traits", "magnitude"), ("arch", "kin", "traits", "magnitude"))
_JSON_COLUMNS = ("traits", "sizes", "config", "call")


class DatabaseError(Exception):
    """A tuning database that cannot be used. The message names the file and the reason."""


def default_path() -> Path:
    """`KERNELS_DB`, or else a file in the user's data folder."""
    if named := os.environ.get("KERNELS_DB"):
        return Path(named).expanduser()
    import platformdirs

    return platformdirs.user_data_path("tuned-kernels") / "tuning.db"


def open_snapshot(path: Path) -> sqlite3.Connection:
    """Opens a database to read, taking no lock: writers replace the file and never change it."""
    try:
        connection = sqlite3.connect(
            f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False
        )
    except sqlite3.Error as error:
        raise DatabaseError(f"{path} cannot be opened: {error}") from error
    connection.row_factory = sqlite3.Row
    try:
        _check_format(connection, path)
    except DatabaseError:
        connection.close()
        raise
    return connection


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    try:
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.Error as error:
        raise DatabaseError(f"{path} is damaged or is not a tuning database: {error}") from error
    if application != APPLICATION_ID:
        raise DatabaseError(f"{path} is another program's SQLite file, not a tuning database")
    if version > VERSION:
        raise DatabaseError(
            f"{path} has format version {version}, and this release reads up to {VERSION}: "
            "upgrade tuned-kernels"
        )


def to_record(row: Row) -> dict[str, Any]:
    record = row.flat()
    record.update({column: canonical_json(record[column]) for column in _JSON_COLUMNS})
    return {**record, "magnitude": row.key.magnitude()}


def select(
    connection: sqlite3.Connection, path: Path, clauses: str = "", *values: object
) -> list[Row]:
    """The rows that SQL `clauses` pick, with `values` bound to their placeholders."""
    try:
        records = connection.execute(f"SELECT * FROM {TABLE} {clauses}", values).fetchall()
        return [
            Row.from_flat({**record, **{name: json.loads(record[name]) for name in _JSON_COLUMNS}})
            for record in records
        ]
    except (sqlite3.Error, ValueError, TypeError, IndexError) as error:
        raise DatabaseError(f"{path} is damaged: {error}") from error
