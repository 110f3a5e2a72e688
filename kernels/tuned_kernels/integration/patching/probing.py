"""Comparing a layer with a formula on small inputs: first roughly, and then by the checker."""

from __future__ import annotations

import pickle
import random
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from tuned_kernels._torch_compat import tree_leaves
from tuned_kernels.integration.patching.outside import NoRandomNumbers, Untraceable
from tuned_kernels.integration.patching.swaps import LeftAlone
from tuned_kernels.runtime.errors import EmulationWarning

T = TypeVar("T")
Function = Callable[..., Any]
# Small values show an epsilon, and large ones a clamp.
SCALES = (1.0, 1e-3, 30.0, 1e6)
_TRIES = 10


class Probe:
    """For one call of `patch`, whose swaps will take tensors on devices of the type `device`."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._checks_on = device if torch.cuda.is_available() else "cpu"
        self._noise = torch.Generator().manual_seed(0)
        self._known: dict[object, Any] = {}

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._noise, dtype=torch.float32, device="cpu")

    def once(self, key: object, find: Callable[[], T]) -> T:
        """A model repeats its layers. This remembers what `find` returned or raised."""
        if key not in self._known:
            try:
                self._known[key] = find()
            except LeftAlone as reason:
                self._known[key] = reason
        if isinstance(found := self._known[key], LeftAlone):
            raise found
        return found

    def confirm(
        self, kind: str, swapped: Function, own: Function, calls: Iterable[Sequence[Tensor]]
    ) -> None:
        """Holds our kernels to the checker's bounds, forward and backward. Raises `LeftAlone`."""
        from conformance.oracles.one_call import fault_in

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EmulationWarning)
            for call in calls:
                if fault := fault_in(swapped, own, [each.to(self._checks_on) for each in call]):
                    raise LeftAlone(kind, f"ours would differ: {fault}")


def resembles(formula: Function, own: Function, calls: Iterable[Sequence[Tensor]]) -> bool:
    """It picks the one formula that is worth a check. `own` may not change its arguments."""
    for call in calls:
        wide = [each.double() for each in call]
        try:
            theirs = tree_leaves(_without_random_numbers(own, wide))
            ours = tree_leaves(formula(*(each.double() for each in call)))
            torch.testing.assert_close(wide, list(call), rtol=0, atol=0, check_dtype=False)
            scale = max(float(each.abs().max()) for each in ours)
            torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-5 * scale, check_dtype=False)
        except Exception:
            return False
    return True


def _without_random_numbers(own: Function, call: Sequence[Tensor]) -> Any:
    """Python's and NumPy's draws show only in their states. Other threads move those, so retry."""

    def states() -> tuple[object, bytes]:
        return random.getstate(), pickle.dumps(numpy.random.get_state(legacy=False))

    for _ in range(_TRIES):
        before = states()
        with NoRandomNumbers():  # type: ignore[no-untyped-call]
            result = own(*call)
        if states() == before:
            return result
    raise Untraceable("it draws random numbers")
