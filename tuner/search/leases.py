"""Making sure that no key is tuned twice, by the GPUs and processes of one machine."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from tuned_kernels.runtime.sources import digest
from tuner.measure.worker import KeyInfo
from tuning_db import locks
from tuning_db.rows import Row

if TYPE_CHECKING:
    import optuna


class Lease(Protocol):
    """The right to tune one key."""

    def finish(self, winner: Row | None, study: optuna.Study) -> bool:
        """Publishes the result. False if another worker has taken the key over."""

    def release(self) -> None: ...


class Leases(Protocol):
    def take(self, info: KeyInfo) -> Lease | Literal["busy", "done"]: ...

    def winners(self, infos: Iterable[KeyInfo]) -> list[Row]:
        """What workers with other databases have found for these calls, with the same sources."""

    def close(self) -> None: ...


def identity(info: KeyInfo) -> str:
    return digest(info.gpu.name, *vars(info.key).values(), info.sources)[:16]


class LocalLeases:
    """A lock file for each key, which the system frees when its process dies."""

    def __init__(self, database: Path) -> None:
        self._database = str(database.resolve())

    def take(self, info: KeyInfo) -> Lease | Literal["busy"]:
        name = f"tuned-kernels-{digest(self._database, identity(info))}.lock"
        try:
            lock = locks.try_lock(Path(tempfile.gettempdir(), name))
        except OSError:
            # At worst the key is tuned twice, and the database has its own lock.
            lock = ExitStack()
        return _LocalLease(lock) if lock else "busy"

    def winners(self, infos: Iterable[KeyInfo]) -> list[Row]:
        return []  # They share the database.

    def close(self) -> None:
        pass


class _LocalLease:
    def __init__(self, lock: ExitStack) -> None:
        self._lock = lock

    def finish(self, winner: Row | None, study: optuna.Study) -> bool:
        return True

    def release(self) -> None:
        self._lock.close()
