"""What a run tells its user: a count of what was checked, or a failure that explains itself."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import torch

from conformance.draw import Case
from conformance.engine.reproducer import Reproducer
from conformance.engine.runner import Outcome
from conformance.engine.shrink import Finding
from conformance.engine.subject import CARRIED, Subject
from tuned_kernels._torch_compat import tree_leaves
from tuned_kernels.runtime.cards import requested_card


@dataclass
class Report:
    """How many cases a kernel passed, by dtype, and how many it declined, by reason."""

    name: str
    back_end: str
    by_dtype: Counter[str] = field(default_factory=Counter)
    declined: Counter[str] = field(default_factory=Counter)
    variants: set[tuple[str, str]] = field(default_factory=set)
    unrunnable: set[tuple[str, str]] = field(default_factory=set)
    gradients: int = 0  # Of the cases that passed, those of the backward pass.

    @property
    def checked(self) -> int:
        return self.by_dtype.total()

    def count(self, case: Case, outcome: Outcome) -> None:
        if outcome.status == "declined":
            self.declined[outcome.detail] += 1
            return
        self.by_dtype["other" if "invalid" in case or "huge" in case else case["dtype"]] += 1
        self.variants |= outcome.variants
        self.gradients += "grad" in case

    def __str__(self) -> str:
        dtypes = ", ".join(f"{dtype} {count}" for dtype, count in self.by_dtype.items())
        lines = [f"{self.name} passed {self.checked} cases on {self.back_end}"]
        lines[0] += (f" ({dtypes})" if dtypes else "") + f" and declined {self.declined.total()}"
        if self.gradients:
            lines.append(f"  {self.gradients} of those passed were of gradients")
        lines += [f"  {count} by {reason}" for reason, count in self.declined.most_common(6)]
        return "\n".join(lines)


class Failure(AssertionError):
    """A kernel is wrong. `case` holds the features of the small case that shows it, if one does."""

    __module__ = "conformance"  # As a traceback should name it.

    def __init__(self, message: str, case: Case | None = None) -> None:
        super().__init__(message)
        self.case = case


def explain_failure(subject: Subject, finding: Finding, device: torch.device) -> Failure:
    drawn, outcome, contrasts = finding
    headline, *details = outcome.detail.splitlines()
    out = f", out=<{drawn.out}>" if drawn.out else ""
    facts = [("call", f"{subject.name}({drawn.arguments}{out}) on {device}")]
    facts += [(recipe.name, recipe.describe()) for recipe in drawn.arguments.recipes]
    if outcome.forced:
        facts.append(("variant", outcome.forced.choice.label))
    if contrasts:
        facts.append(("matters", "; ".join(contrasts)))

    case = _essentials(subject, drawn.case)
    width = max(len(label) for label, _ in facts)
    reproducer = subject.reproducer or Reproducer((), (subject.name, f'like="{subject.spec.name}"'))
    arguments = (*reproducer.arguments, f'device="{device}"')
    lines = [
        f"{subject.name} fails: {headline}",
        *details,
        "",
        *(f"  {label:{width}}  {text}" for label, text in facts),
        "",
        "To reproduce it:",
        "",
        *dict.fromkeys(("import conformance", *reproducer.imports, *_imports_for(case))),
        *_card_lines(),
        f"case = {case!r}",
        f"conformance.check({', '.join(arguments)}, case=case)",
    ]
    return Failure("\n".join(lines), case)


def _card_lines() -> list[str]:
    card = requested_card()
    return ["import os", f'os.environ["KERNELS_CARD"] = "{card.name}"'] if card else []


def _imports_for(case: Case) -> list[str]:
    """These floats print as names."""
    has_names = any(isinstance(x, float) and not math.isfinite(x) for x in tree_leaves(case))
    return ["from math import inf, nan"] if has_names else []


def _essentials(subject: Subject, case: Case) -> Case:
    """The case without the features that drawing it again would choose anyway."""
    short = dict(case)
    for name in case:
        without = {feature: label for feature, label in short.items() if feature != name}
        if name not in (*CARRIED, "dtype") and repr(subject.draw(without).case) == repr(case):
            short = without
    return short
