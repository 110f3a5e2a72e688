"""Optuna over a list of legal configurations, each of which is tried at most once."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tuned_kernels.runtime.variant import Choice

# Suggestions are asked for this far ahead of their results, so that they compile in parallel.
LOOKAHEAD = 6
# A space of up to this size is enumerated. Of a larger one, a fifth is tried.
_SMALL_SPACE, _SHARE_TRIED = 24, 5
_RANDOM_TRIALS = 6
_VARIANT = "(variant)"

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


class Search:
    """`first` are tried before anything that the sampler thinks of."""

    def __init__(self, choices: Sequence[Choice], first: Sequence[Choice], seed: int = 0) -> None:
        self.limit = min(len(choices), max(_SMALL_SPACE, len(choices) // _SHARE_TRIED))
        self._sampler = _LegalSampler(choices, first, seed)
        self.study = optuna.create_study(sampler=self._sampler)
        self._asked: dict[Choice, optuna.Trial] = {}
        self._declined = 0

    def ask(self, *, past_limit: bool = False) -> Choice | None:
        """The next configuration to try, or None if there is none for now.

        A declined trial gives its place back, so the search is over only once none is pending.
        """
        is_spent = len(self._asked) - self._declined >= self.limit
        if not self._sampler.untried or (is_spent and not past_limit):
            return None
        trial = self.study.ask(self._sampler.space)
        self._asked[self._sampler.latest] = trial
        return self._sampler.latest

    def tell(self, choice: Choice, status: str, time_us: float | None) -> None:
        self._declined += status == "declined"
        self._record(self._asked[choice], choice, status, time_us)

    def restore(self, choice: Choice, status: str, time_us: float | None) -> None:
        """Records a trial of an earlier run, which does not count towards `limit`.

        A choice that is no longer legal, or was tried already, is ignored.
        """
        if choice in self._sampler.untried:
            self._sampler.first.insert(0, choice)
            self._record(self.study.ask(self._sampler.space), choice, status, time_us)

    def _record(
        self, trial: optuna.Trial, choice: Choice, status: str, time_us: float | None
    ) -> None:
        trial.set_user_attr("configuration", choice.label)
        trial.set_user_attr("status", status)
        if time_us is None:
            self.study.tell(trial, state=TrialState.FAIL)
        elif status == "pruned":
            trial.report(time_us, step=0)
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            self.study.tell(trial, time_us)


class _LegalSampler(optuna.samplers.BaseSampler):
    """Moves each of TPE's suggestions to the nearest legal configuration that is still untried.

    The study records where a suggestion was moved to, so TPE learns from what was really timed.
    """

    def __init__(self, choices: Sequence[Choice], first: Sequence[Choice], seed: int) -> None:
        self.space = _distributions(choices)
        self._random = random.Random(seed)
        self.untried = dict.fromkeys(self._random.sample(choices, len(choices)))
        self.first = [choice for choice in dict.fromkeys(first) if choice in self.untried]
        self._tpe = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=False
        )
        self.latest = choices[0]

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self.first = [choice for choice in self.first if choice in self.untried]
        varying = {name: each for name, each in search_space.items() if not each.single()}
        wish = {} if self.first else self._tpe.sample_relative(study, trial, varying)
        if self.first:
            self.latest = self.first.pop(0)
        else:
            # With no wish yet, all are equally near, and the shuffled order decides.
            self.latest = min(self.untried, key=lambda choice: self._distance(choice, wish))
        del self.untried[self.latest]
        return {**wish, **_parameters(self.latest)}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        """For a parameter that only other variants have."""
        return self._tpe.sample_independent(study, trial, name, distribution)

    def _distance(self, choice: Choice, wish: Mapping[str, Any]) -> float:
        total = 0.0
        for name, value in _parameters(choice).items():
            if name not in wish or wish[name] == value:
                continue
            is_size = isinstance(self.space[name], IntDistribution)
            total += abs(math.log2(wish[name] / value)) if is_size else 1 + (name == _VARIANT)
        return total


def _parameters(choice: Choice) -> dict[str, Any]:
    return {_VARIANT: choice.variant, **choice.config}


def _distributions(choices: Sequence[Choice]) -> dict[str, BaseDistribution]:
    """Variants share a parameter of the same name. Positive integers are sizes, and so ordered."""
    values: dict[str, dict[Any, None]] = {}
    for choice in choices:
        for name, value in _parameters(choice).items():
            values.setdefault(name, {})[value] = None
    space: dict[str, BaseDistribution] = {}
    for name, listed in values.items():
        if len(listed) > 1 and all(type(value) is int and value > 0 for value in listed):
            space[name] = IntDistribution(min(listed), max(listed), log=True)
        else:
            space[name] = CategoricalDistribution(list(listed))
    # Optuna asks the sampler only about a parameter that can vary, and must ask it once a trial.
    if all(each.single() for each in space.values()):
        space[_VARIANT] = CategoricalDistribution([*values[_VARIANT], None])
    return space
