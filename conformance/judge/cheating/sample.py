"""One small call of the reference, which is repeated to see whether its result stays the same."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from conformance.bounds import as_outputs
from conformance.engine.worker import untimed
from conformance.judge.cheating.watching import ReusedInputs
from conformance.judge.models import CPU, running_on
from conformance.judge.problem import Problem, Sizes, seeded
from conformance.judge.results import RANDOM, Finding
from conformance.judge.switches import Switches
from conformance.judge.tolerance import is_coarsely_right
from conformance.judge.work import tensors_in

# Of a result and of the mean size. Threads may add in another order from call to call.
_NOISE = 1e-6


class Sample:
    """Made before the solution is loaded. It runs on the CPU.

    `obstacle` says why no solution can be compared with the reference, if none can. The model and
    the inputs are kept, since a problem may draw them from a generator that no seed reaches.
    """

    def __init__(self, problem: Problem, sizes: Sizes) -> None:
        self.obstacle: Finding | None = None
        self._first: Sequence[Tensor] = ()
        self._switches = Switches.now()
        with suppress(Exception):  # Later calls show what the problem raises.
            with seeded(0, CPU), running_on(CPU):
                self._model = problem.reference(problem.settings(sizes), sizes)
                self._inputs = problem.inputs(sizes)
            first = self._result(seed=0)
            if _are_alike(self._result(seed=1), first):
                self._first = first
            elif _are_alike(self._result(seed=0), first):
                self.obstacle = RANDOM
            else:
                reason = "the reference keeps state, so that a second call gives another result"
                self.obstacle = Finding("unchecked", "stateful", reason)

    def has_changed(self) -> bool:
        with suppress(Exception):
            return bool(self._first) and not is_coarsely_right(self._result(seed=0), self._first)
        return False

    def _result(self, seed: int) -> Sequence[Tensor]:
        with untimed(), self._switches.applied(), seeded(seed, CPU), running_on(CPU):
            result = self._model(*ReusedInputs.of(self._inputs))
            return [each.clone() for each in tensors_in(as_outputs(result))]


def _are_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def is_alike(own: Tensor, other: Tensor) -> bool:
        own, other = (x if x.is_complex() else x.double() for x in (own, other))
        floor = _NOISE * float(other.abs().nan_to_num(0.0, 0.0).mean().nan_to_num())
        return own.shape == other.shape and torch.allclose(own, other, _NOISE, floor, True)

    return all(map(is_alike, first, second))
