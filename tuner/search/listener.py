"""What a run tells whoever shows its progress."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Protocol

import torch

from tuned_kernels.tuning.workload import Entry
from tuner.search.key_tuning import Result
from tuning_db.rows import Gpu

NOT_CHECKABLE = "not checkable"


class Listener(Protocol):
    def planned(self, keys: Iterable[Hashable]) -> None: ...

    def left_unseen(self, calls: int) -> None: ...

    def not_lent(self, result: Result, fault: str | None) -> None:
        """With no `fault`, there was no time to check the sibling ops."""

    def trying(self, device: torch.device, entry: Entry, trial: int, trials: int) -> None: ...

    def finished(self, gpu: Gpu, result: Result) -> None: ...

    def passed_over(self, gpu: Gpu, entry: Entry, reason: str) -> None: ...
