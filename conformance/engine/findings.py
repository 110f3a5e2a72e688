"""Going on after a failure, and keeping each distinct cause once."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from conformance.draw import Case
from conformance.engine.report import Finding, explain
from conformance.engine.runner import Outcome
from conformance.engine.shrink import Shrinker, Shrunk
from conformance.engine.subject import Subject

# Each takes seconds. Later failures of a kind that has been shrunk so often join its last finding.
_MOST_SHRINKS_OF_A_KIND = 6
# A kernel that mishandles any other layout most likely ignores a stride or an offset.
_LAYOUTS_APART = ("lazy", "far")


class CannotGoOn(Exception):
    """The kernel has spoiled the process, or may do so on a larger case."""


class _Known(NamedTuple):
    shrunk: Shrunk
    finding: Finding

    def explains(self, case: Case, outcome: Outcome) -> bool:
        """Whether the case fails alike, and has every feature that was found to matter."""
        own, sizes = self.shrunk.outcome, self.shrunk.drawn.draw.least_sizes
        if outcome.symptom != own.symptom or not own.is_of_values:
            return outcome.symptom == own.symptom
        is_like = "grad" in case or "grad" not in self.shrunk.drawn.case
        return is_like and all(
            case.get(name, label) >= label if name in sizes else case.get(name) == label
            for name, label in self.shrunk.causes.items()
        )


class Findings:
    def __init__(
        self, subject: Subject, run_case: Callable[[Case], Outcome], device: torch.device
    ) -> None:
        self._subject, self._run_case, self._device = subject, run_case, device
        self._known: list[_Known] = []

    @property
    def distinct(self) -> list[Finding]:
        return list({id(each.finding): each.finding for each in self._known}.values())

    def add(self, case: Case, outcome: Outcome) -> None:
        alike = [
            each
            for each in self._known
            if each.shrunk.outcome.symptom == outcome.symptom
            and ("grad" in each.shrunk.drawn.case) == ("grad" in case)
        ]
        known = next((each for each in self._known if each.explains(case, outcome)), None)
        if known or len(alike) >= _MOST_SHRINKS_OF_A_KIND:
            (known or alike[-1]).finding.count += 1
            return
        shrinker = Shrinker(self._subject, self._run_case, case, outcome)
        self._keep(shrinker.shrunk())
        if outcome.may_spoil_the_process or shrinker.is_stopped:
            raise CannotGoOn

    def _keep(self, shrunk: Shrunk) -> None:
        for each in self._known:
            if each.explains(shrunk.drawn.case, shrunk.outcome) or _cause(each.shrunk) == _cause(
                shrunk
            ):
                finding = each.finding
                finding.count += 1
                break
        else:
            finding = explain(self._subject, shrunk, self._device)
            if not self._known:
                headline = finding.description.partition("\n")[0]
                start = "\r\x1b[K" if sys.stderr.isatty() else ""
                print(f"{start}{headline}\n  case = {finding.case!r}", file=sys.stderr)
                print("Looking for other causes.", file=sys.stderr)
        self._known.append(_Known(shrunk, finding))


def _cause(shrunk: Shrunk) -> tuple[object, ...]:
    """A fault that needs a layout may show in several, in any tensor, and in the gradient too.

    A fault on NaN and one on large values are two, though one feature names both.
    """
    causes, case, symptom = shrunk.causes, shrunk.drawn.case, shrunk.outcome.symptom
    if layouts := {label for name, label in causes.items() if name.endswith("layout")}:
        return symptom, "layout", layouts.intersection(_LAYOUTS_APART)
    features = causes.keys() - shrunk.drawn.draw.least_sizes.keys() or causes.keys()
    if kinds := {causes[name] for name in ("values", "gradient values") if name in causes}:
        return symptom, "values", kinds
    return symptom, "grad" in case, set(features)
