"""What the user sees of a run: a line for each key as it ends, and a table at the close."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import astuple
from pathlib import Path

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from conformance import terminal
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.workload import Entry
from tuner.measure.checker import Statistics
from tuner.search.key_tuning import WRONG_AT_AN_EDGE, Result
from tuner.workloads import entries
from tuning_db.rows import Gpu

_FAULTS = ("wrong", WRONG_AT_AN_EDGE, "error", "crash", "illegal access", "hang")


class Display:
    def __init__(self) -> None:
        self.results: list[Result] = []
        self.reasons: list[tuple[Entry, str]] = []  # Why each entry that has no result has none.
        # GPUs of one model work through the same list, so each key is counted once.
        self._keys: set[Hashable] = set()
        self._fates: dict[tuple[Gpu, int], str | None] = {}
        self._unseen = self._unlent = 0
        self._checking: str | None = None
        self._console = terminal.console()
        self.bars = Progress(
            *(TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._overall = self.bars.add_task("keys", total=None)
        self._by_device: dict[torch.device, TaskID] = {}

    def planned(self, keys: Iterable[Hashable]) -> None:
        self._keys.update(keys)
        self.bars.update(self._overall, total=len(self._keys))

    def left_unseen(self, calls: int) -> None:
        self._unseen = max(self._unseen, calls)

    def not_lent(self, result: Result, fault: str | None) -> None:
        if fault is None:
            self._unlent += 1
        else:
            result.note_wrong(fault)
            self._say(f"{_title(result)}: its winner is not lent, as {fault}")

    def checked(self, of_gpus: Sequence[Statistics], seconds: float) -> None:
        total = Statistics(*map(sum, zip(*map(astuple, of_gpus), strict=True)))
        if total.checked:
            held_up = total.seconds / len(of_gpus)
            self._checking = (
                f"Checking took {held_up / seconds:.0%} of the time ({held_up:.1f} s): "
                f"{total.cases:,} cases, {total.concurrent:,} of them beside the search. "
                f"Verdicts: {total.checked} new, {total.reused} reused."
            )

    def trying(self, device: torch.device, entry: Entry, trial: int, trials: int) -> None:
        if device not in self._by_device:
            self._by_device[device] = self.bars.add_task("")
        description = terminal.shown(f"{device}: {entries.summary(entry)}")[:70]
        self.bars.update(
            self._by_device[device], description=description, completed=trial, total=trials
        )

    def finished(self, gpu: Gpu, result: Result) -> None:
        self.results.append(result)
        self._fates[gpu, id(result.entry)] = None
        self.bars.update(self._overall, completed=len(self._fates))
        if row := result.row:
            outcome = f"{row.time_us:,.1f} µs with {Choice(row.variant, dict(row.config)).label}"
        else:
            outcome = (
                "no configuration passed" if _has_faults(result) else "every trial was declined"
            )
        if result.was_removed:
            outcome += ", so its row is removed"
        self._say(f"{_title(result)}: {outcome} ({result.trials.total()} trials)")
        for kind in _FAULTS:
            if kind in result.faults:
                self._say(f"  {kind} ×{result.trials[kind]}, such as {result.faults[kind]}")
        if not (result.row or _has_faults(result)) and "declined" in result.faults:
            self._say(f"  such as {result.faults['declined']}")
        if result.limit:
            self._say(
                "  Every configuration is wrong on some call that this row cannot serve. Fix the "
                f"launcher, or state its limits with only=. For example, {result.limit}"
            )

    def passed_over(self, gpu: Gpu, entry: Entry, reason: str) -> None:
        self.reasons.append((entry, reason))
        self._fates.setdefault((gpu, id(entry)), reason.partition(",")[0])
        self.bars.update(self._overall, completed=len(self._fates))
        if reason != "tuned already":
            self._say(f"{entries.summary(entry)}: {reason}")

    def close(self, database: Path, *, received: int) -> None:
        tuned = [(result, result.row) for result in self.results if result.row]
        if tuned:
            table = terminal.table(
                "call", "winner", numbers=("default µs", "tuned µs", "PyTorch µs")
            )
            for result, row in tuned:
                times = map(terminal.number, (row.default_us, row.time_us, row.torch_us))
                table.add_row(_title(result), Choice(row.variant, dict(row.config)).label, *times)
            self._console.print(table)
        trials = sum((result.trials for result in self.results), Counter[str]())
        if trials:
            kinds = ("timed", "pruned", "declined", *_FAULTS)
            self._say("Trials: " + ", ".join(f"{trials[kind]} {kind}" for kind in kinds) + ".")
        if reused := sum(result.reused for result in self.results):
            self._say(f"The searches went on from {reused:,} trials of earlier runs.")
        if self._checking:
            self._say(self._checking)
        if (saved_us := sum(result.saved_us for result, _ in tuned)) >= 1:
            self._say(f"The winners save {saved_us:,.0f} µs on the workload's calls together.")

        passed_over = Counter(filter(None, self._fates.values()))
        counts = [f"{len(tuned)} tuned", *(f"{n} {why}" for why, n in passed_over.items())]
        if received:
            counts.append(f"{received} received from other workers")
        self._say(f"Keys: {', '.join(counts)}. The database is {database}.")
        if self._unlent:
            self._say(
                f"{self._unlent} of the winners serve only their own keys, as there was no time to "
                "check them on sibling ops. --refresh does that."
            )
        if (left := len(self._keys) - len(self._fates)) > 0 or self._unseen:
            unseen = f", and {self._unseen:,} calls were not looked at" if self._unseen else ""
            self._say(f"{left} are left{unseen}. The same command goes on from here.")
        elif not self._keys:
            self._say("There was nothing to tune, or no time for it.")

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


def is_failure(result: Result, *, may_have_faults: bool) -> bool:
    """A user's space may hold bad configurations. Ours, and a stored winner, must not."""
    return _has_faults(result) and not (may_have_faults and result.row)


def _has_faults(result: Result) -> bool:
    return any(kind in result.faults for kind in _FAULTS)


def _title(result: Result) -> str:
    return entries.summary(result.entry, result.op)
