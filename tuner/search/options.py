"""The options of a tuning run."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.workloads.catalog import Target


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: float
    timeout: float
    database: Path
    target: Target | None = None
    gpu: str | None = None
    ops: tuple[str, ...] = ()
    workload: Path | None = None
    storage: str | None = field(default=None, repr=False)  # It may hold a password.
    refresh: bool = False
    lease: float = 30.0
