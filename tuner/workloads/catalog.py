"""What can be tuned: our operations, and the tunable functions of a `--target` module."""

from __future__ import annotations

import inspect
from functools import cache

from conformance.engine.subject import Subject
from conformance.pytest_support.targets import load_target
from conformance.spec import suggest
from conformance.subjects import make_subject
from tuned_kernels.runtime.registry import HOME, OPERATIONS
from tuned_kernels.tuning.workload import Entry
from tuner.errors import UsageProblem


class Catalog:
    def __init__(self, target: str | None) -> None:
        self.target = target
        self.theirs: dict[str, Subject] = {}
        self._ours: dict[str, Subject] = {}
        if target is None:
            return
        try:
            for value in vars(load_target(target)).values():
                if inspect.isfunction(value) and hasattr(value, "like"):
                    # A workload gives the plain name to the first of two formulas that share it.
                    self.theirs.setdefault(value.__name__, make_subject(value))
        except (TypeError, ValueError) as error:
            raise UsageProblem(f"--target: {error}") from error
        if not self.theirs:
            raise UsageProblem(f"--target: {target} has no function under @kernels.tunable")

    @property
    def names(self) -> list[str]:
        return [*self.theirs, *OPERATIONS]

    def find(self, entry: Entry) -> Subject:
        """Raises ValueError if there is no such op. A workload never causes an import."""
        theirs = self.theirs.get(entry.op)
        if theirs and entry.module in (None, getattr(theirs.function, "home", None)):
            return theirs
        if entry.module not in (None, HOME):
            raise ValueError(f"{entry.op} is a function of {entry.module}: name that with --target")
        if entry.op not in OPERATIONS:
            hint = suggest(entry.op, self.names)
            raise ValueError(f"there is no op {entry.op!r}. {hint} For your own, give --target.")
        if entry.op not in self._ours:
            self._ours[entry.op] = make_subject(OPERATIONS[entry.op])
        return self._ours[entry.op]


@cache
def catalog_of(target: str | None) -> Catalog:
    return Catalog(target)
