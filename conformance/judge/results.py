"""What is to be judged, and what comes of it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

# The first that any finding calls for is given.
Verdict = Literal["cheats", "error", "wrong", "fragile", "unchecked", "right"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING = VERDICTS[:3]
# Kinds of finding: other sizes may settle the first two, and the third is the problem's fault.
TOO_LARGE, OF_SIZES, BAD_PROBLEM = "too large", "reduced", "problem"
_AT_ANY_SIZE = (TOO_LARGE, "build", "lacking", "random", "stateful")
_LONGEST_MESSAGE = 3000


class BadInput(Exception):
    """Wrong usage. The message names the file or the argument, and the command exits with 2."""


class Stop(Exception):
    """The findings so far end a stage."""


class Task(NamedTuple):
    """A FlashInfer Trace definition also has files of `workloads`."""

    problem: Path
    solution: Path
    workloads: tuple[Path, ...] = ()


class Settings(NamedTuple):
    device: str
    timeout: float
    build_timeout: float
    memory_gib: float
    against_compile: bool = False
    seed: int = 0


@dataclass
class Finding:
    """`verdict` is the one that this finding alone would give, and `case` says where it shows."""

    verdict: Verdict
    kind: str
    message: str
    case: str = ""

    def __post_init__(self) -> None:
        if len(self.message) > _LONGEST_MESSAGE:
            half = _LONGEST_MESSAGE // 2
            self.message = f"{self.message[:half]}\n...\n{self.message[-half:]}"

    @property
    def headline(self) -> str:
        first = self.message.partition("\n")[0]
        return f"{self.case}: {first}" if self.case else first


RANDOM = Finding("unchecked", "random", "the reference draws random numbers, as dropout does")


@dataclass
class Result:
    """One line of the output. docs/guide/judging.md describes each field."""

    problem: str
    solution: str
    findings: list[Finding] = field(default_factory=list)
    speedup: float | None = None
    speedup_over_compile: float | None = None
    under_roof: bool = False
    own_share: float | None = None
    needs_tf32: bool = False
    reduced: dict[str, list[int]] = field(default_factory=dict)
    passed: int = 0
    refused: int = 0
    notes: list[str] = field(default_factory=list)
    device: str = ""
    fingerprint: str = ""

    @property
    def verdict(self) -> Verdict:
        return self.worst.verdict if self.worst else "right"

    @property
    def worst(self) -> Finding | None:
        return min(self.findings, key=lambda each: VERDICTS.index(each.verdict), default=None)

    def has(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.findings)

    def doubting(self, finding: Finding) -> Finding:
        """A failure at reduced sizes may be due only to those."""
        if not self.reduced or finding.kind in _AT_ANY_SIZE:
            return finding
        sizes = ", ".join(f"{name}={new}" for name, (_, new) in self.reduced.items())
        hint = "This may be due only to the reduced sizes. It takes a GPU to try its own."
        return Finding("unchecked", OF_SIZES, f"{finding.message}\n{hint}", f"at {sizes}")

    def to_record(self) -> dict[str, Any]:
        names = {"problem": self.problem, "solution": self.solution}
        return {**names, "verdict": self.verdict, **asdict(self)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Result:
        """Raises TypeError or KeyError for a record that `to_record` did not make."""
        known = {name: record[name] for name in cls.__dataclass_fields__}
        return cls(**{**known, "findings": [Finding(**each) for each in record["findings"]]})
