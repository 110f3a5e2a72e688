"""How a database of each older format becomes one of the next."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable

# Step n takes a file from version n + 1 to version n + 2. Each needs a file under tests/formats.
STEPS: list[Callable[[sqlite3.Connection], None]] = []


def current_version() -> int:
    return len(STEPS) + 1


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def upgrade(connection: sqlite3.Connection) -> None:
    """Only ever given a copy, so a step that fails loses nothing."""
    for step in STEPS[version_of(connection) - 1 :]:
        step(connection)
    connection.execute(f"PRAGMA user_version = {current_version()}")
    connection.commit()
