"""The trials of each key's latest search, in a table beside the winners.

Dispatch never reads it, and a file may lack it. So it is no new version of the format: a release
that does not know the table opens the file, and keeps the table when it writes.
"""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuning_db import json_records, schema
from tuning_db.rows import Config, Gpu, Key, Setting, canonical_json

TABLE = "searches"
# The statuses of a trial that gave the right result.
RIGHT = ("timed", "pruned")
_COLUMNS = {
    **dict.fromkeys(("gpu", "arch"), "TEXT NOT NULL"),
    "multiprocessors": "INTEGER NOT NULL",
    **dict.fromkeys(("op", "dtypes", "kin", "traits", "sizes"), "TEXT NOT NULL"),
    **dict.fromkeys(("call", "conditions", "space"), "TEXT NOT NULL"),
    "budget": "REAL",
    "timeout": "REAL NOT NULL",
    "untried": "INTEGER NOT NULL",
    "trials": "TEXT NOT NULL",
}


class Trial(NamedTuple):
    """One configuration, measured. `detail` says why it was rejected, if it was."""

    variant: str
    config: Config
    source_hash: str
    status: str
    time_us: float | None
    detail: str


@dataclass(frozen=True)
class KeptSearch:
    """`conditions` and `space` are digests: of all else that the times depend on, and of the space.

    `budget` and `timeout` are those of the run. A search that was interrupted has no `budget`.
    """

    gpu: Gpu
    key: Key
    call: Mapping[str, Any]
    conditions: str
    space: str
    budget: float | None
    timeout: float
    untried: int
    trials: tuple[Trial, ...]


def select(connection: sqlite3.Connection, of: tuple[Gpu, Key] | None = None) -> list[KeptSearch]:
    """All, or that of one key. One that cannot be read is left out, as a search can be redone."""
    if not _has_table(connection):
        return []
    where = f"WHERE {schema.OF_KEY}" if of else ""
    query = f"SELECT {', '.join(_COLUMNS)} FROM {TABLE} {where}"
    found = []
    for record in connection.execute(query, schema.identity(*of) if of else ()).fetchall():
        with suppress(ValueError, TypeError):
            found.append(_parsed(dict(zip(_COLUMNS, record, strict=True))))
    return found


def insert(connection: sqlite3.Connection, searches: Iterable[KeptSearch]) -> None:
    """Each in place of any with its GPU and key."""
    columns = ", ".join(f"{name} {kind}" for name, kind in _COLUMNS.items())
    names, slots = ", ".join(_COLUMNS), ", ".join(f":{name}" for name in _COLUMNS)
    for each in searches:
        connection.execute(
            f"CREATE TABLE IF NOT EXISTS {TABLE} "
            f"({columns}, PRIMARY KEY ({', '.join(schema.PRIMARY_KEY)}))"
        )
        record = {**vars(each), **vars(each.gpu), **vars(each.key), "gpu": each.gpu.name}
        record["call"] = canonical_json(each.call)
        record["trials"] = canonical_json([trial._asdict() for trial in each.trials])
        connection.execute(f"INSERT OR REPLACE INTO {TABLE} ({names}) VALUES ({slots})", record)


def delete(connection: sqlite3.Connection, keys: Iterable[tuple[Gpu, Key]]) -> None:
    if _has_table(connection):
        identities = (schema.identity(*each) for each in keys)
        connection.executemany(f"DELETE FROM {TABLE} WHERE {schema.OF_KEY}", identities)


def _has_table(connection: sqlite3.Connection) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?"
    return connection.execute(query, [TABLE]).fetchone() is not None


def _parsed(record: dict[str, Any]) -> KeptSearch:
    """SQLite lets a column hold a value of any type."""
    kinds = {"TEXT": str, "INTEGER": int, "REAL": float}
    for name, kind in _COLUMNS.items():
        if not (record[name] is None or isinstance(record[name], kinds[kind.split()[0]])):
            raise TypeError(name)
    call, listed = json_records.loads(record["call"]), json_records.loads(record["trials"])
    trials = tuple(Trial(**each) for each in listed)
    if not (isinstance(call, dict) and all(map(_is_whole, trials))):
        raise TypeError("trials")
    return KeptSearch(
        Gpu(record["gpu"], record["arch"], record["multiprocessors"]),
        Key(*(record[name] for name in schema.PRIMARY_KEY[:-1])),
        call,
        trials=trials,
        **{name: record[name] for name in ("conditions", "space", "budget", "timeout", "untried")},
    )


def _is_whole(trial: Trial) -> bool:
    texts = trial.variant, trial.source_hash, trial.status, trial.detail
    return (
        all(isinstance(each, str) for each in texts)
        and isinstance(trial.config, dict)
        and all(isinstance(each, Setting) for each in trial.config.values())
        and (trial.time_us is None or 0 < trial.time_us < math.inf)
    )
