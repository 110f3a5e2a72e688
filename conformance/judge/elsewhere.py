"""Looking for a size, a layout or a kind of value at which a solution is silently wrong."""

from __future__ import annotations

import time
from contextlib import suppress

from conformance.engine.runner import Outcome
from conformance.judge import blame
from conformance.judge.cases import LAYOUTS, VALUES, Case, Cases
from conformance.judge.problem import Sizes
from conformance.judge.results import Result, Stop
from conformance.judge.sizes import SMALL, Cost, Sizing
from tuned_kernels.runtime.errors import KernelFault

_MOST_FOR_AWKWARD_SIZES = Cost(1 << 19, 1 << 23)


class Elsewhere:
    """The solution is right at `sizes`. It may refuse any other case by raising an exception.

    Afterwards, `base` is the smallest sizes at which it is known to be right.
    """

    def __init__(self, cases: Cases, sizing: Sizing, sizes: Sizes, result: Result) -> None:
        self._cases, self._sizing, self._result = cases, sizing, result
        self._failed_sorts: set[str] = set()
        small = sizing.within(SMALL, sizes, keeps_models=True)
        self.base = small if small != sizes and self._passes(cases, Case(small), "size") else sizes

    def explore(self, trained: Cases, seconds: float) -> None:
        base, deadline = self.base, time.monotonic() + seconds
        if trained.models.trained:
            self._passes(trained, Case(base), "weights", "with norms' weights other than 1 and 0")
        varied = [
            *((Case(base, layout=x), "layout", f"on inputs that are {x}") for x in LAYOUTS),
            *((Case(base, values=x), "values", f"on {x.__name__} values") for x in VALUES),
            *((Case(x), "size", "") for x in self._sizing.awkward(base, _MOST_FOR_AWKWARD_SIZES)),
        ]
        for number, (case, sort, label) in enumerate(varied):
            if time.monotonic() > deadline:
                self._result.notes.append(f"Time ran out before {len(varied) - number} cases.")
                return
            self._passes(self._cases, case, sort, label.replace("_", "-"))

    def _passes(self, cases: Cases, case: Case, sort: str, label: str = "") -> bool:
        """Of each sort of case, the first that fails is the last that is tried."""
        outcome: Outcome | None = None
        with suppress(Exception):  # The problem, or its reference, does not take this case.
            outcome = None if sort in self._failed_sorts else cases.run(case)
        if outcome is None:
            return False
        error = cases.models.raised
        if outcome.status == "passed":
            self._result.passed += 1
        elif outcome.fatal or isinstance(error, KernelFault) or _is_silent(outcome):
            changes = self._sizing.changes(case.sizes).items()
            if sizes := ", ".join(f"{name}={new}" for name, (_, new) in changes):
                label = f"{label} at {sizes}".strip()
            self._failed_sorts.add(sort)
            self._result.findings.append(blame.for_outcome(outcome, "fragile", label))
            if outcome.may_spoil_the_process:
                raise Stop
        elif error:
            self._result.refused += 1
        return outcome.status == "passed"


def _is_silent(outcome: Outcome) -> bool:
    return outcome.status == "failed" and not outcome.raised
