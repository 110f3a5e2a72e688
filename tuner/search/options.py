"""The options of a tuning run."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    gpu: str | None
    ops: tuple[str, ...]
    budget: float
    workload: Path | None
    target: str | None
    database: Path
    storage: str | None = field(repr=False)  # It may hold a password.
    refresh: bool
    timeout: float
    lease: float
