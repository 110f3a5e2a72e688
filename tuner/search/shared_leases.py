"""Sharing one run between machines, through Optuna's RDB storage.

Each attempt at a key is a study. Study names are unique, so creating one is an atomic claim, and
taking over from a dead worker is creating the next attempt.
"""

from __future__ import annotations

import math
import random
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Literal

import optuna
import sqlalchemy

from tuner.errors import UsageProblem
from tuner.measure.worker import KeyInfo
from tuner.search.leases import Lease, identity
from tuner.search.storage_urls import hide_passwords, shown_url
from tuning_db import schema
from tuning_db.rows import Row

_CONNECTION_ATTEMPTS = 6
_STORAGE_ERRORS = (
    sqlalchemy.exc.SQLAlchemyError,
    optuna.exceptions.StorageInternalError,
    ValueError,
)


class SharedLeases:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self._url, self._lease_seconds = url, lease_seconds
        self._held: set[_SharedLease] = set()
        self._first_seen: dict[tuple[str, object], float] = {}
        self._closed = threading.Event()
        with self.talking((Exception,)):  # A driver may raise anything at a URL that it dislikes.
            self.storage = _connect(url)
        threading.Thread(target=self._keep_leases, daemon=True).start()

    def take(self, info: KeyInfo) -> Lease | Literal["busy", "done"]:
        title = f"{info.key.op} {info.key.dtypes} {info.key.sizes} on {info.gpu.name}"[:400]
        with self.talking():
            for attempt in count(1):
                name, successor = (f"{title} {identity(info)} #{n}" for n in (attempt, attempt + 1))
                state = self.attributes(name)
                if state is None:
                    return self._claim(name, successor)
                if self.attributes(successor) is not None:
                    continue
                if _winner(state):
                    return "done"
                # An attempt that ended with no winner may have been that machine's fault.
                if "finished" not in state and self._is_leased(name, state):
                    return "busy"
        raise AssertionError

    def winners(self, infos: Iterable[KeyInfo]) -> list[Row]:
        wanted, found = set(map(identity, infos)), []
        with self.talking():
            studies = self.storage.get_all_studies()
        for study in studies:
            if not wanted.isdisjoint(study.study_name.split()):
                found.append(_winner(study.user_attrs))
        return list(filter(None, found))

    def close(self) -> None:
        """Hands back every lease, so that no one waits for it to end."""
        self._closed.set()
        for lease in list(self._held):
            with suppress(UsageProblem):
                lease.release()
        self.storage.engine.dispose()

    def attributes(self, name: str) -> dict[str, Any] | None:
        try:
            return self.storage.get_study_user_attrs(self.storage.get_study_id_from_name(name))
        except KeyError:
            return None

    @contextmanager
    def talking(self, errors: tuple[type[Exception], ...] = _STORAGE_ERRORS) -> Iterator[None]:
        """Turns the storage's errors into ours, without the password."""
        try:
            yield
        except UsageProblem:
            raise
        except errors as error:
            cause = getattr(error.__cause__ or error, "orig", None) or error
            reason = " ".join(hide_passwords(str(cause), self._url).split())
            raise UsageProblem(f"--storage {shown_url(self._url)}: {reason}") from None

    def _claim(self, name: str, successor: str) -> Lease | Literal["busy"]:
        try:
            study = optuna.create_study(storage=self.storage, study_name=name)
        except optuna.exceptions.DuplicatedStudyError:
            return "busy"
        study.set_user_attr("lease_seconds", self._lease_seconds)
        lease = _SharedLease(self, study, successor, self._held)
        lease.renew(self._lease_seconds)
        return lease

    def _is_leased(self, name: str, state: dict[str, Any]) -> bool:
        """A lease that goes unrenewed for its length has ended, whatever its holder's clock said.

        That covers a worker that died between creating the study and writing its lease, too.
        """
        until, now = state.get("leased_until", math.inf), time.monotonic()
        unchanged = now - self._first_seen.setdefault((name, until), now)
        return time.time() < until and unchanged < state.get("lease_seconds", self._lease_seconds)

    def _keep_leases(self) -> None:
        while not self._closed.wait(self._lease_seconds / 4):
            for lease in list(self._held):
                with suppress(UsageProblem):  # The next turn tries again.
                    lease.renew(self._lease_seconds)


class _SharedLease:
    def __init__(
        self, leases: SharedLeases, study: optuna.Study, successor: str, held: set[_SharedLease]
    ) -> None:
        self._leases, self._study, self._successor, self._held = leases, study, successor, held
        self._writing = threading.Lock()
        held.add(self)

    def renew(self, seconds: float) -> None:
        with self._writing, self._leases.talking():
            if self in self._held:
                self._study.set_user_attr("leased_until", time.time() + seconds)

    def finish(self, winner: Row | None, study: optuna.Study) -> bool:
        with self._leases.talking():
            if self._leases.attributes(self._successor) is not None:
                return False
            self._study.set_user_attr("finished", winner and winner.flat())
            # The search ran in memory, where a trial does not wait for the network.
            self._study.add_trials(each for each in study.trials if each.state.is_finished())
        return True

    def release(self) -> None:
        self.renew(0)
        self._held.discard(self)


def _connect(url: str) -> optuna.storages.RDBStorage:
    url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.startswith("postgresql"):
        options["connect_args"] = {"connect_timeout": 10}
    try:
        engine = sqlalchemy.create_engine(url, **options)
    except ImportError as error:
        raise UsageProblem(
            f"--storage needs the database's driver, {error.name}. For PostgreSQL, install the "
            "postgres extra of tuned-kernels."
        ) from None
    engine.connect().close()
    engine.dispose()
    for _ in range(_CONNECTION_ATTEMPTS - 1):
        # Workers that start together on an empty database race to create its tables.
        with suppress(Exception):
            return optuna.storages.RDBStorage(url, options)
        time.sleep(random.uniform(0.2, 1.0))
    return optuna.storages.RDBStorage(url, options)


def _winner(state: dict[str, Any]) -> Row | None:
    try:
        row = Row.from_flat(state.get("finished") or {})
        schema.to_record(row)
    except (ValueError, TypeError):  # It has none, or none that a database would take.
        return None
    return row
