"""What a run tells its user: a count of what was checked, or a failure that explains itself."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from conformance.draw import Case
from conformance.engine.reproducer import Reproducer, imports_for
from conformance.engine.runner import Outcome
from conformance.engine.shrink import Shrunk
from conformance.engine.subject import CARRIED, Subject
from tuned_kernels._torch_compat import tree_map
from tuned_kernels.runtime.cards import requested_card

# The worst first: a silent fault is worse than one that its caller hears of.
KINDS = ("wrong", "memory", "crash", "hang", "unstable", "raised")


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
    inferred: str = ""  # What was guessed from `example=`.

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
        if self.inferred:
            lines.append(f"  inferred from the example: {self.inferred}")
        return "\n".join(lines)

    def to_json(self) -> str:
        """One JSON object. It has the same fields as a failure's, with no `findings` in it."""
        return _as_json(self, [])


@dataclass
class Finding:
    """One cause of failure, and the small `case` that shows it. `str()` gives its whole report.

    Attributes:
        kind: "wrong" for a silent wrong result, "memory", "crash", "hang", "unstable" or "raised".
        case: What `check` takes as `case=`.
        description: The fault, its arguments, and which of their features matter.
        reproducer: Lines of Python that run the case again.
        count: How many of the drawn cases failed from this cause.
    """

    kind: str
    case: Case
    description: str
    reproducer: str
    count: int = 1

    def __str__(self) -> str:
        return f"{self.description}\n\nTo reproduce it:\n\n{self.reproducer}"


def kind_of(outcome: Outcome) -> str:
    if outcome.fatal:
        return "crash"
    if outcome.raised:
        return "raised"
    others = {"repeat": "unstable", "race": "unstable", "deadlock": "hang", "trap": "crash"}
    return others.get(outcome.kind, outcome.kind if outcome.kind in KINDS else "wrong")


def _as_json(report: Report | None, findings: Sequence[Finding]) -> str:
    record: dict[str, object] = {}
    if report:
        record = {"kernel": report.name, "back_end": report.back_end, "passed": report.checked}
        record |= {"passed_by_dtype": report.by_dtype, "passed_gradients": report.gradients}
        record |= {"declined": report.declined, "inferred": report.inferred or None}
    # A case may hold an infinity or a tuple, which JSON lacks. The reproducer has it exactly.
    listed = [{**vars(each), "case": tree_map(_plain, each.case)} for each in findings]
    return json.dumps({**record, "findings": listed}, default=repr)


def _plain(leaf: object) -> object:
    return repr(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf


class Failure(AssertionError):
    """A kernel is wrong, or nothing could be checked.

    Attributes:
        findings: Each distinct cause, the worst first.
        case: The small case that shows the worst, if there is one.
        report: What passed.
    """

    __module__ = "conformance"  # As a traceback should name it.

    def __init__(
        self, message: str, findings: Sequence[Finding] = (), report: Report | None = None
    ) -> None:
        super().__init__(message)
        self.findings, self.report = list(findings), report
        self.case = findings[0].case if findings else None

    @classmethod
    def of(cls, findings: Sequence[Finding], report: Report | None = None) -> Failure:
        worst, *others = ordered = sorted(findings, key=lambda each: KINDS.index(each.kind))
        parts = [worst.description]
        for each in others:
            parts.append(f"Also, {each.description}\n  case = {each.case!r}")
        if report:
            parts.append(f"Otherwise, {report}")
        lead = "The first of those is the worst. " if others else ""
        parts.append(f"{lead}To reproduce it:\n\n{worst.reproducer}")
        return cls("\n\n".join(parts), ordered, report)

    def to_json(self) -> str:
        """One JSON object: the counts of what passed and was declined, and the `findings`."""
        return _as_json(self.report, self.findings)


def explain(subject: Subject, shrunk: Shrunk, device: torch.device) -> Finding:
    drawn, outcome, contrasts, _ = shrunk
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
    ]
    script = [
        *dict.fromkeys(("import conformance", *reproducer.imports, *imports_for(case))),
        *_card_lines(),
        f"case = {case!r}",
        f"conformance.check({', '.join(arguments)}, case=case)",
    ]
    return Finding(kind_of(outcome), case, "\n".join(lines), "\n".join(script))


def _card_lines() -> list[str]:
    card = requested_card()
    return ["import os", f'os.environ["KERNELS_CARD"] = "{card.name}"'] if card else []


def _essentials(subject: Subject, case: Case) -> Case:
    """The case without the features that drawing it again would choose anyway."""
    short = dict(case)
    for name in case:
        without = {feature: label for feature, label in short.items() if feature != name}
        if name not in (*CARRIED, "dtype") and repr(subject.draw(without).case) == repr(case):
            short = without
    return short
