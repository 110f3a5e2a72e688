"""What can be tuned: our operations, and the tunable functions of a `--target` module."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeAlias

from conformance.engine.subject import Subject
from conformance.pytest_support.targets import load_target
from conformance.spec import suggest
from conformance.subjects import make_subject
from tuned_kernels.runtime.registry import HOME, OPERATIONS
from tuned_kernels.tuning.workload import Entry
from tuner.errors import UsageProblem
from tuner.workloads.parcels import Parcel
from tuner.workloads.spelling import declared

# A module's name or file, or the one function that `kernels.tune` was given.
Target: TypeAlias = str | Parcel
# While the tuner imports a user's module, a `kernels.tune` in it must not start another tuner.
is_loading = ContextVar("is_loading", default=False)


class Catalog:
    def __init__(self, target: Target | None) -> None:
        self.target = target
        self.theirs: dict[str, Subject] = {}
        self._ours: dict[str, Subject] = {}
        if target is None:
            return
        try:
            for value in _members(target):
                if inspect.isfunction(value) and hasattr(value, "like"):
                    # A workload gives the plain name to the first of two formulas that share it.
                    self.theirs.setdefault(value.__name__, make_subject(value))
        except (TypeError, ValueError) as error:
            if isinstance(target, Parcel):
                raise
            raise UsageProblem(f"--target: {error}") from error
        if not self.theirs:
            raise UsageProblem(f"--target: {target} has no function under @kernels.tunable")

    @property
    def names(self) -> list[str]:
        return [*self.theirs, *OPERATIONS]

    def find(self, entry: Entry) -> Subject:
        """Raises ValueError if there is no such op. A workload never causes an import."""
        theirs = self.theirs.get(entry.op)
        if theirs and entry.module in (None, getattr(declared(theirs), "home", None)):
            return theirs
        if entry.module not in (None, HOME):
            raise ValueError(f"{entry.op} is a function of {entry.module}: name that with --target")
        if entry.op not in OPERATIONS:
            hint = suggest(entry.op, self.names)
            raise ValueError(f"there is no op {entry.op!r}. {hint} For your own, give --target.")
        if entry.op not in self._ours:
            self._ours[entry.op] = make_subject(OPERATIONS[entry.op])
        return self._ours[entry.op]


def _members(target: Target) -> list[Any]:
    token = is_loading.set(True)
    try:
        if isinstance(target, Parcel):
            return [target.open()]
        return list(vars(load_target(target)).values())
    finally:
        is_loading.reset(token)


@lru_cache(maxsize=8)
def catalog_of(target: Target | None) -> Catalog:
    return Catalog(target)
