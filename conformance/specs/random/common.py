"""What the specs of all random ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy
import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Inputs, Judge, Verify
from conformance.comparison import compare
from conformance.draw import Draw
from conformance.oracles.goodness_of_fit import excerpt, require_uniform
from conformance.recipes import Recipe


def drawn_from(holds: Callable[..., None]) -> Judge:
    """`holds(result, *args, **kwargs)` raises `Wrong`. The result stays on its device."""

    def judge(inputs: Inputs) -> Verify:
        def verify(got: Sequence[Tensor]) -> None:
            device = inputs.tensors[0].device if inputs.tensors else got[0].device
            holds(got[0].to(device), *inputs.args, **inputs.kwargs)

        return verify

    return judge


def ample_shape(draw: Draw) -> tuple[int, ...]:
    """Often enough elements to show a distribution that is a little off."""
    return (127, 260) if draw.flag("ample") else shapes.shape(draw)


def holding(draw: Draw, name: str, *numbers: float) -> Recipe:
    return draw.tensor(name, (len(numbers),), values=values.listed(*numbers), layout="contiguous")


def require_shuffle(order: Tensor, name: str = "sorted result") -> None:
    """Each column of `order` must be a random permutation."""
    count = len(order)
    ascending = torch.arange(count, device=order.device).reshape(-1, *[1] * (order.ndim - 1))
    compare(order.sort(0).values, ascending.expand(order.shape), name=name)
    # Draws without replacement lie at least as evenly as independent ones.
    ranks = excerpt(order, order).numpy()
    require_uniform(
        (ranks + numpy.random.default_rng(0).random(len(ranks))) / max(count, 1), 1 / max(count, 1)
    )
