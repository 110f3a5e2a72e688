"""How a reference's memory and time grow with each named size, so that cases stay small.

The patterns alone do not show that attention over "b h s d" makes an s × s matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuned_kernels import _torch_compat as compat

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1}  # Where the left one is.
# In the units of an input's elements: how many of each a case may have for one of those.
_INTERMEDIATES, _MULTIPLICATIONS, _ELEMENTS_PER_STEP = 2, 128, 100


class Cost(NamedTuple):
    """`factor` times each size to its power."""

    factor: float
    powers: Mapping[str, int]

    def most(self, name: str, sizes: Mapping[str, int], budget: float) -> float:
        """The largest that one size can be, beside the others."""
        others = (max(sizes[each], 1) ** n for each, n in self.powers.items() if each != name)
        power = self.powers.get(name)
        return (budget / self.factor / math.prod(others)) ** (1 / power) if power else math.inf


class _Meter(compat.ModeWithoutDynamo):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[float] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        size = max(
            (x.numel() for x in compat.tree_leaves(result) if isinstance(x, Tensor)), default=0
        )
        left = _PRODUCTS.get(func.overloadpacket)
        products = 0 if left is None else size * args[left].shape[-1]
        if not func.is_view:
            self.steps += [size / _INTERMEDIATES, products / _MULTIPLICATIONS]
        return result


def measure_costs(
    run: Callable[[Mapping[str, int]], object], trials: Sequence[Mapping[str, tuple[int, int]]]
) -> list[Cost]:
    """Each of `trials` has two values for every size. The first that `run` takes is used."""
    for pairs in trials:
        base = {name: first for name, (first, _) in pairs.items()}
        if (steps := _steps(run, base)) is None:
            continue
        varied = {name: _steps(run, {**base, name: pair[1]}) for name, pair in pairs.items()}
        grown = {n: found for n, found in varied.items() if found and pairs[n][0] != pairs[n][1]}
        if any(len(each) != len(steps) for each in grown.values()):
            # The reference loops, so its steps cannot be matched up.
            steps, grown = _totals(steps), {name: _totals(each) for name, each in grown.items()}
        costs = {}
        for number, size in enumerate(steps):
            ratios = {
                name: each[number] / size for name, each in grown.items() if size and each[number]
            }
            powers = {n: round(math.log(r, pairs[n][1] / pairs[n][0])) for n, r in ratios.items()}
            if powers := {name: power for name, power in powers.items() if power > 0}:
                factor = size / math.prod(base[name] ** power for name, power in powers.items())
                costs[factor, *powers.items()] = Cost(factor, powers)
        return list(costs.values())
    return []


def _steps(
    run: Callable[[Mapping[str, int]], object], sizes: Mapping[str, int]
) -> list[float] | None:
    with suppress(Exception), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _Meter() as meter:
        run(sizes)
        return meter.steps
    return None


def _totals(steps: Sequence[float]) -> list[float]:
    return [max(steps, default=0), sum(steps) / 8, len(steps) / 2 * _ELEMENTS_PER_STEP]
