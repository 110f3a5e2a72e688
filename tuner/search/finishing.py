"""What follows a key's final: the verdict on its winner, saving its row, and lending that row."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from conformance.comparison import Wrong
from conformance.engine.trial import BadSpec
from conformance.engine.worker import WorkerLost
from tuned_kernels.tuning.workload import Entry
from tuner.measure.checker import summary
from tuner.measure.client import WorkerClient
from tuner.measure.clock import Budget, OutOfTime
from tuner.measure.worker import Space, Unclaimed
from tuner.search.kept_trials import KeptTrials
from tuner.search.key_tuning import KeyTuning, Result
from tuner.search.leases import Lease
from tuner.search.listener import NOT_CHECKABLE, Listener
from tuning_db import store
from tuning_db.rows import Gpu
from tuning_db.searches import KeptSearch

# While one winner is decided, the checks of so many more run.
_CHECKED_AHEAD = 4
# A gain under this share of all that has been found waits until every key has been searched.
_LEAST_GAIN = 0.01


class _Unlent(NamedTuple):
    """A row that is stored, while its winner is checked on the sibling ops."""

    tuning: KeyTuning
    lease: Lease | None


class Undecided(NamedTuple):
    """A key whose final is over. `is_finished` is false if its search had too little time."""

    entry: Entry
    space: Space
    tuning: KeyTuning
    lease: Lease
    is_finished: bool


class Finisher:
    def __init__(
        self,
        client: WorkerClient,
        database: Path,
        kept: KeptTrials,
        budget: Budget,
        listener: Listener,
    ) -> None:
        self._client, self._database, self._kept = client, database, kept
        self._budget, self._listener = budget, listener
        self._unlent: list[_Unlent] = []
        self._undecided: list[Undecided] = []
        self._found_us = 0.0

    def add(self, key: Undecided) -> None:
        """Its lease is now the finisher's to release."""
        self._undecided.append(key)
        self._undecided.sort(key=lambda each: -each.tuning.result.saved_us)
        self._found_us += key.tuning.result.saved_us

    def save_trials(self) -> None:
        self._kept.save_unfinished(*((x.entry, x.space, x.tuning.trials) for x in self._undecided))

    @contextmanager
    def deciding(self) -> Iterator[None]:
        """The block's keys are decided as far as time allows. The others keep their trials."""
        try:
            yield
            self.decide()
        finally:
            with ExitStack() as held:
                held.callback(self._undecided.clear)
                for each in self._undecided:
                    held.callback(each.lease.release)
                self.save_trials()

    def decide(self, *, only_gains: bool = False) -> None:
        """Decides the keys, those that gain most first."""
        least = _LEAST_GAIN * self._found_us if only_gains else -math.inf
        while due := [x for x in self._undecided if x.tuning.result.saved_us > least]:
            for each in due[: 1 + _CHECKED_AHEAD]:
                each.tuning.start_check()
            self.surviving(due[0].space.info.gpu, due[0].entry, self._decide_first)

    def _decide_first(self) -> bool:
        entry, space, tuning, lease, is_finished = self._undecided.pop(0)
        started, lost = time.monotonic(), self._client.lost_seconds
        with ExitStack() as held:
            held.callback(lease.release)
            try:
                tuning.decide()
            except OutOfTime:
                self._kept.save_unfinished((entry, space, tuning.trials))
                raise
            spent = time.monotonic() - started - (self._client.lost_seconds - lost)
            self._budget.finishing_seconds = (self._budget.finishing_seconds + spent) / 2
            # Other machines get the row once it is known whether it may be lent.
            if tuning.lending or lease.finish(tuning.result.row, tuning.search.study):
                kept = self._kept.record(entry, space, tuning.trials, is_finished=is_finished)
                self.conclude(space.info.gpu, tuning, lease, [kept])
                if tuning.lending:
                    held.pop_all()
        return True

    def conclude(
        self, gpu: Gpu, tuning: KeyTuning, lease: Lease | None, kept: list[KeptSearch]
    ) -> None:
        result = tuning.result
        if result.row or kept:
            store.save(self._database, [result.row] if result.row else [], kept)
        self._listener.finished(gpu, result)
        if tuning.lending:
            self._unlent.append(_Unlent(tuning, lease))
        self.lend(wait=False)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """The block's rows are lent as far as time allows."""
        try:
            yield
            self.lend(wait=True)
        finally:
            with suppress(OutOfTime):
                self.lend(wait=False)
            for each in self._unlent:
                self._listener.not_lent(each.tuning.result, None)
                _hand_in(*each)

    def lend(self, *, wait: bool) -> None:
        checker = self._client.checker
        for each in self._unlent[:]:
            check, result = each.tuning.lending, each.tuning.result
            assert check
            assert result.row
            if not (wait or check.is_done):
                continue
            try:
                with checker.accounted():
                    failure = checker.wait(check)
                fault = summary(failure) if failure else None
            except WorkerLost as lost:
                fault = f"a worker was lost while choosing its sibling ops' cases: {lost}"
            self._unlent.remove(each)
            if fault:
                self._listener.not_lent(result, fault)
            else:
                result.row = replace(result.row, lends=True)
                store.save(self._database, [result.row])
            _hand_in(*each)

    def surviving(self, gpu: Gpu, entry: Entry, step: Callable[[], bool]) -> bool:
        """One entry that cannot be tuned does not end the run."""
        try:
            return step()
        except torch.OutOfMemoryError:
            self._client.free_memory()
            self._listener.passed_over(gpu, entry, "too large for this GPU")
        except Unclaimed:
            self._listener.passed_over(gpu, entry, "outside its only= or dtypes=")
        except BadSpec as error:
            self._listener.passed_over(gpu, entry, f"{NOT_CHECKABLE}, as {error}")
        except (WorkerLost, Wrong) as error:
            fault = {
                "crash" if isinstance(error, WorkerLost) else "wrong": f"in the final: {error}"
            }
            self._listener.finished(
                gpu, Result(entry, entry.op, None, Counter(fault.keys()), fault)
            )
        return True


def _hand_in(tuning: KeyTuning, lease: Lease | None) -> None:
    if lease:
        try:
            lease.finish(tuning.result.row, tuning.search.study)
        finally:
            lease.release()
