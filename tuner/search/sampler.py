"""Optuna over a list of legal configurations, each of which is tried at most once."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from tuned_kernels.runtime.variant import Choice
from tuner.search.acquisition import Acquisition
from tuner.search.gaussian_process import Features, is_number

# Suggestions are asked for this far ahead of their results, so that they compile in parallel.
LOOKAHEAD = 6
# A space of up to this size is enumerated. Of a larger one, a fifth is tried.
_SMALL_SPACE, _SHARE_TRIED = 24, 5
_VARIANT = "(variant)"
# The status of a trial that was asked for and never run, which says nothing of its configuration.
NOT_RUN = "out of time"

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Search:
    """`first` are tried before anything that the sampler thinks of."""

    def __init__(self, choices: Sequence[Choice], first: Sequence[Choice], seed: int = 0) -> None:
        self._sampler = ChoiceSampler(choices, first, seed)
        count = len(self._sampler.choices)
        self.limit = min(count, max(_SMALL_SPACE, count // _SHARE_TRIED))
        self.is_exhaustive = self.limit == count
        self.study = optuna.create_study(sampler=self._sampler)
        self._pending: dict[Choice, optuna.Trial] = {}
        self._counted = 0

    def ask(self, *, past_limit: bool = False) -> Choice | None:
        """The next configuration to try, or None if there is none for now.

        A declined trial gives its place back, so the search is over only once none is pending.
        """
        if self._sampler.is_exhausted() or (self._counted >= self.limit and not past_limit):
            return None
        self._counted += 1
        return self._start()

    def tell(self, choice: Choice, status: str, time_us: float | None) -> None:
        if status == "declined":
            self._counted -= 1
        self._finish(choice, status, time_us)

    def restore(self, choice: Choice, status: str, time_us: float | None) -> None:
        """Records a trial of an earlier run, which does not count towards `limit`.

        A choice that is no longer legal, was tried already or was never run is ignored.
        """
        if status != NOT_RUN and self._sampler.put_first(choice):
            self._finish(self._start(), status, time_us)

    def _start(self) -> Choice:
        trial = self.study.ask(self._sampler.next_distributions())
        choice = self._sampler.choice_of(trial.number)
        self._pending[choice] = trial
        return choice

    def _finish(self, choice: Choice, status: str, time_us: float | None) -> None:
        trial = self._pending.pop(choice)
        trial.set_user_attr("configuration", choice.label)
        trial.set_user_attr("status", status)
        if time_us is None:
            self.study.tell(trial, state=TrialState.FAIL)
        elif status == "pruned":
            trial.report(time_us, step=0)
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            self.study.tell(trial, time_us)


class ChoiceSampler(optuna.samplers.BaseSampler):
    """Gives each trial one of `choices` whole, so that no suggestion is illegal or repeated."""

    def __init__(self, choices: Sequence[Choice], first: Sequence[Choice], seed: int) -> None:
        self.choices = list(dict.fromkeys(choices))
        self._rows = {choice: row for row, choice in enumerate(self.choices)}
        self._first = deque(self._rows[choice] for choice in first if choice in self._rows)
        listed = list(map(_settings, self.choices))
        names = dict.fromkeys(name for settings in listed for name in settings)
        self._parameters = {name: _Parameter(name, listed) for name in names}
        varying = [each for each in self._parameters.values() if each.codes.any()]
        codes = np.array([each.codes for each in varying], dtype=np.intp)
        codes = codes.reshape(len(varying), len(listed)).T
        self._acquisition = Acquisition(Features(codes, [each.values for each in varying]), seed)
        self._row_of_trial: dict[int, int] = {}

    def is_exhausted(self) -> bool:
        return not self._acquisition.is_untried.any()

    def put_first(self, choice: Choice) -> bool:
        """Makes `choice` the next trial's. False if it is illegal or was tried already."""
        row = self._rows.get(choice)
        if row is None or not self._acquisition.is_untried[row]:
            return False
        self._first.appendleft(row)
        return True

    def next_distributions(self) -> dict[str, BaseDistribution]:
        """What to pass to `Study.ask`: the parameters of the next trial, which vary by variant."""
        return self._distributions(self._next_row())

    def choice_of(self, trial_number: int) -> Choice:
        return self.choices[self._row_of_trial[trial_number]]

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        row = self._row_of_trial[trial.number] = self._next_row()
        self._acquisition.start(row)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._distributions(self._row_of_trial[trial.number])

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        row = self._row_of_trial[trial.number]
        return {name: self._parameters[name].recorded(row) for name in search_space}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        choice = self.choice_of(trial.number)
        raise ValueError(f"{choice.label} has no parameter {name} in {distribution}")

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        """Optuna gives a pruned trial the value that it last reported."""
        row = self._row_of_trial[trial.number]
        if trial.user_attrs.get("status") == NOT_RUN:
            self._acquisition.abandon(row)
        else:
            self._acquisition.finish(row, values[0] if values else None)

    def _next_row(self) -> int:
        while self._first and not self._acquisition.is_untried[self._first[0]]:
            self._first.popleft()
        if not self._first:
            self._first.append(self._acquisition.pick())
        return self._first[0]

    def _distributions(self, row: int) -> dict[str, BaseDistribution]:
        return {name: self._parameters[name].distribution for name in _settings(self.choices[row])}


def _settings(choice: Choice) -> dict[str, Any]:
    return {_VARIANT: choice.variant, **choice.config}


class _Parameter:
    """Variants share a parameter of the same name. `codes` index each configuration's value."""

    _ABSENT = object()

    def __init__(self, name: str, configurations: Sequence[dict[str, Any]]) -> None:
        column = [settings.get(name, self._ABSENT) for settings in configurations]
        # By spelling, as `==` takes 1, 1.0 and True for one value.
        spellings = list(map(repr, column))
        values = dict(zip(spellings, column, strict=True))
        code_of = {spelling: code for code, spelling in enumerate(values)}
        self.values = list(values.values())
        self.codes = np.array([code_of[spelling] for spelling in spellings])
        present = [value for value in self.values if value is not self._ABSENT]
        # Optuna would merge equal values, and its storage holds only plain ones.
        self._is_spelled = not all(map(_is_plain, present)) or len(set(present)) < len(present)
        self.distribution = _distribution(list(map(repr, present)) if self._is_spelled else present)

    def recorded(self, row: int) -> Any:
        """A configuration's value as the study holds it."""
        value = self.values[self.codes[row]]
        return repr(value) if self._is_spelled else value


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, str) or is_number(value)


def _distribution(values: list[Any]) -> BaseDistribution:
    if all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values), log=min(values) > 0)
    if all(type(value) is float for value in values):
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(values)
