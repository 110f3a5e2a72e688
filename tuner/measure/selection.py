"""Finding which of the checker's cases a candidate of ours can serve. This runs in a worker.

Our ops say what they take without running, so thousands of cases can be tried for their keys.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import cast

import torch

from conformance.draw import Case
from conformance.engine.campaign import Campaign, RunsCases
from conformance.engine.report import Report
from conformance.engine.runner import CaseRunner, Outcome
from tuned_kernels.runtime.sources import Kernel
from tuner.measure import scopes
from tuner.measure.scopes import Candidate, Scope

_MOST_CHANGES = 1500

# A part of a campaign, such as one of its groups. It must survive pickle.
Step = Callable[[Campaign], object]


@dataclass
class Selection:
    """The cases that a candidate can serve, and the kernels that they start with."""

    cases: list[Case] = field(default_factory=list)
    kernels: set[Kernel] = field(default_factory=set)


def campaign_of(
    candidate: Candidate, device: torch.device, run_case: Callable[[Case], Outcome]
) -> Campaign:
    """The cases of `conformance.check`, each handed to `run_case`."""
    runner = cast(RunsCases, SimpleNamespace(run_case=run_case, prepare=lambda cases: None))
    subject = candidate.subject()
    return Campaign(
        subject, runner, device, depth="quick", seed=0, every_variant=False, shrink=False
    )


def select(candidate: Candidate, device: torch.device, step: Step) -> Selection:
    return _selector(candidate, device).select(step)


def try_alike(served: Sequence[Case], campaign: Campaign) -> None:
    """A step for a sibling op: its cases that are like those of `served`."""
    for case in scopes.alike(campaign.subject, served):
        campaign.try_case(case, Report("", ""))


def find_served(scope: Scope, device: torch.device, seed: int, campaign: Campaign) -> None:
    """A step for a key that few drawn cases share: it takes one case that does, if it finds one.

    It changes a case by a few features at a time, and keeps each change that is no step back.
    """
    subject, chance = campaign.subject, random.Random(seed)
    runner = CaseRunner(replace(subject, only=None), device, every_variant=False)

    def likeness(case: Case) -> int:
        with suppress(Exception):
            call = runner.first_call(case)
            if subject.forced and case["layout"] != "far" and not call.problem.is_empty:
                return scope.likeness(call.key) + subject.forced.takes(call)
        return -1

    drawn, best = subject.draw({"seed": seed}), -1
    for _ in range(_MOST_CHANGES):
        options, wanted = drawn.draw.options, dict(drawn.case)
        for name in chance.sample(sorted(options), min(chance.randint(1, 3), len(options))):
            wanted[name] = chance.choice(options[name])
        changed = subject.draw(wanted, lambda draw, name, labels: chance.choice(labels))
        if (score := likeness(changed.case)) >= max(best, 0):
            drawn, best = changed, score
            if best > len(scope.parts) and campaign.try_case(drawn.case, Report("", "")):
                return


class _Selector:
    def __init__(self, candidate: Candidate, device: torch.device) -> None:
        self._campaign = campaign_of(candidate, device, self._note)
        self._runner = CaseRunner(self._campaign.subject, device, every_variant=False)
        self._found = Selection()

    def select(self, step: Step) -> Selection:
        self._found = Selection()
        step(self._campaign)
        return self._found

    def _note(self, case: Case) -> Outcome:
        if (kernels := self._runner.kernels_for(case)) is None:
            return Outcome("declined", "its row cannot serve the case")
        self._found.cases.append(case)
        self._found.kernels.update(kernels)
        return Outcome("passed")


# A campaign draws its pinned cases once, for all its steps.
_selector = lru_cache(maxsize=4)(_Selector)
