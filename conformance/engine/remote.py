"""A case runner in a worker process, where a crash or a hang is one more way for a case to fail."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from conformance.draw import Case
from conformance.engine.memory_budget import has_siblings
from conformance.engine.runner import CaseRunner, Outcome
from conformance.engine.subject import Subject
from conformance.engine.worker import Crashed, Hung, Worker, WorkerLost

# Building a huge case, waiting for one in another process, or compiling a batch, takes a while.
_PATIENCE = 600.0


class Locator(NamedTuple):
    """`find(*names)` gives the subject in any process. Kernels themselves seldom survive pickle."""

    find: Callable[..., Subject]
    names: tuple[Hashable, ...]


class RemoteRunner:
    def __init__(
        self,
        worker: Worker,
        locator: Locator,
        device: torch.device,
        *,
        every_variant: bool,
        timeout: float,
        deadline: float = math.inf,
    ) -> None:
        self._worker, self._timeout, self._deadline = worker, timeout, deadline
        self._identity = locator, device, every_variant

    def back_end(self) -> str:
        return str(self._ask("back_end", timeout=None))

    def run_case(self, case: Case) -> Outcome:
        is_large = "huge" in case or (case.get("layout"), self._identity[1].type) == ("far", "cuda")
        try:
            self._worker.call(_load, *self._identity, deadline=self._deadline)
            timeout = self._timeout + _PATIENCE * is_large * ("huge" in case or has_siblings())
            outcome: Outcome = self._ask("run_case", case, timeout=timeout)
        except Crashed as crash:
            return Outcome("failed", f"it crashed its process: {crash}", "crash")
        except Hung as hang:
            return Outcome("failed", f"it hung: {hang}", "hang")
        if outcome.fatal:
            self._worker.retire()
            detail = f"it poisoned the CUDA context: {outcome.detail}"
            return Outcome("failed", detail, "crash", forced=outcome.forced)
        return outcome

    def prepare(self, cases: Sequence[Case]) -> None:
        with suppress(WorkerLost):
            self._ask("prepare", cases, timeout=_PATIENCE)

    def runnable_variants(self) -> set[tuple[str, str]]:
        return set(self._ask("runnable_variants", timeout=_PATIENCE))

    def first_variants(self, case: Case) -> set[tuple[str, str]]:
        return set(self._ask("first_variants", case, timeout=_PATIENCE))

    def _ask(self, method: str, *args: object, timeout: float | None) -> Any:
        deadline = time.monotonic() + (timeout or math.inf) + _PATIENCE  # A reference may hang too.
        question = _answer, self._identity, method, args
        return self._worker.call(*question, timeout=timeout, deadline=min(deadline, self._deadline))


@cache
def _runner(locator: Locator, device: torch.device, every_variant: bool) -> CaseRunner:
    if has_siblings():
        torch.set_num_threads(1)  # The other workers have the other cores.
    return CaseRunner(locator.find(*locator.names), device, every_variant=every_variant)


def _load(locator: Locator, device: torch.device, every_variant: bool) -> None:
    """Importing the kernel's module is not the kernel's time."""
    _runner(locator, device, every_variant)


def _answer(identity: tuple[Locator, torch.device, bool], method: str, args: Sequence[Any]) -> Any:
    return getattr(_runner(*identity), method)(*args)
