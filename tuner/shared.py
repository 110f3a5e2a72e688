"""Sharing one run between machines, through Optuna's RDB storage.

Each attempt at a key is a study. Study names are unique, so creating one is an atomic claim, and
taking over from a dead worker is creating the next attempt.
"""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Literal
from urllib.parse import quote, unquote

import optuna
import sqlalchemy

from tuner.claims import Lease, identity
from tuner.errors import UsageProblem
from tuner.rig import Look
from tuning_db.rows import Row

_CONNECTION_ATTEMPTS = 6


class SharedClaims:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self._url, self._lease_seconds = url, lease_seconds
        self._held: set[_SharedLease] = set()
        self._first_seen: dict[str, float] = {}
        self._closed = threading.Event()
        with self.talking():
            self.storage = _connect(url)
        threading.Thread(target=self._keep_leases, daemon=True).start()

    def take(self, look: Look) -> Lease | Literal["busy", "done"]:
        title = f"{look.key.op} {look.key.dtypes} {look.key.sizes} on {look.gpu.name}"[:400]
        with self.talking():
            for attempt in count(1):
                name, successor = (f"{title} {identity(look)} #{n}" for n in (attempt, attempt + 1))
                state = self.attributes(name)
                if state is None:
                    return self._claim(name, successor)
                if self.attributes(successor) is not None:
                    continue
                if state.get("finished"):
                    return "done"
                # An attempt that ended with no winner may have been that machine's fault.
                if "finished" not in state and time.time() < self._expiry(name, state):
                    return "busy"
        raise AssertionError

    def winners(self, looks: Iterable[Look]) -> list[Row]:
        wanted, found = set(map(identity, looks)), []
        with self.talking():
            studies = self.storage.get_all_studies()
        for study in studies:
            if not wanted.isdisjoint(study.study_name.split()):
                with suppress(ValueError, TypeError):  # It has no winner.
                    found.append(Row.from_flat(study.user_attrs.get("finished") or {}))
        return found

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
    def talking(self) -> Iterator[None]:
        """Turns the storage's errors into ours, without the password."""
        try:
            yield
        except (
            sqlalchemy.exc.SQLAlchemyError,
            optuna.exceptions.StorageInternalError,
            ValueError,
        ) as error:
            cause = getattr(error.__cause__ or error, "orig", None) or error
            text = f"--storage {self._url}: {' '.join(str(cause).split())}"
            raise UsageProblem(hide_passwords(text, self._url)) from None

    def _claim(self, name: str, successor: str) -> Lease | Literal["busy"]:
        try:
            study = optuna.create_study(storage=self.storage, study_name=name)
        except optuna.exceptions.DuplicatedStudyError:
            return "busy"
        lease = _SharedLease(self, study, successor, self._held)
        lease.renew(self._lease_seconds)
        return lease

    def _expiry(self, name: str, state: dict[str, Any]) -> float:
        # A worker may have died between creating the study and writing its lease.
        unwritten = self._first_seen.setdefault(name, time.time()) + self._lease_seconds
        return float(state.get("leased_until", unwritten))

    def _keep_leases(self) -> None:
        while not self._closed.wait(self._lease_seconds / 4):
            for lease in list(self._held):
                with suppress(UsageProblem):  # The next turn tries again.
                    lease.renew(self._lease_seconds)


class _SharedLease:
    def __init__(
        self, claims: SharedClaims, study: optuna.Study, successor: str, held: set[_SharedLease]
    ) -> None:
        self._claims, self._study, self._successor, self._held = claims, study, successor, held
        self._writing = threading.Lock()
        held.add(self)

    def renew(self, seconds: float) -> None:
        with self._writing, self._claims.talking():
            if self in self._held:
                self._study.set_user_attr("leased_until", time.time() + seconds)

    def finish(self, winner: Row | None, study: optuna.Study) -> bool:
        with self._claims.talking():
            if self._claims.attributes(self._successor) is not None:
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


def hide_passwords(text: str, url: str) -> str:
    """Works on a malformed URL too, which is when errors tend to quote it."""
    secrets = re.findall(r"password=([^&\s]+)", url) + re.findall(
        r"^(?:[\w+]+:/*)?[^:@/]*:(.+)@", url
    )
    # A password with a bare "@" in it is partly taken for the host, which errors name.
    secrets += [tail for secret in secrets if len(tail := secret.partition("@")[2]) > 1]
    for secret in secrets:
        for form in (secret, unquote(secret), quote(secret, safe="")):
            text = text.replace(form, "***")
    return text
