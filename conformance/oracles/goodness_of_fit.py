"""Judging random results: do they follow their distribution, and are they independent?

A right sampler fails a test here less than once in 10^8 times.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from conformance.comparison import Wrong, resolved

Array: TypeAlias = NDArray[numpy.float64]

_FALSE_ALARMS = 1e-10
# Distribution functions are slow, so a large result is judged by runs from all over it.
_RUNS, _RUN_LENGTH = 32, 1024
# The distances at which kernels reuse random bits by mistake.
_LAGS = (1, 2, 4, 8, 32, 256)


def excerpt(value: Tensor | float, like: Tensor) -> Tensor:
    """The elements that are judged, of `value` broadcast to the shape of `like`, on the CPU."""
    exact = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    flat = exact.expand(like.shape).reshape(-1)
    if (count := len(flat)) > _RUNS * _RUN_LENGTH:
        starts = (run * (count - _RUN_LENGTH) // (_RUNS - 1) for run in range(_RUNS))
        flat = torch.cat([flat[start : start + _RUN_LENGTH] for start in starts])
    return resolved(flat).cpu()


def require_distribution(
    got: Tensor, cdf: Callable[..., Any], *parameters: Tensor | float, whole: bool = False
) -> None:
    """Raises `Wrong` unless `got` passes for independent draws, each rounded to its dtype.

    `cdf(x, *parameters)` is the distribution function. `whole` says that draws are integers.
    """
    drawn = excerpt(got, got)
    arguments = [excerpt(each, got).double().numpy() for each in parameters]
    below, above = _rounding_cell(drawn)
    if whole:
        x = drawn.double().numpy()
        below, above = numpy.minimum(numpy.floor(below), x - 1), numpy.floor(above)
    with numpy.errstate(all="ignore"):
        low, high = cdf(below, *arguments), cdf(above, *arguments)
    # A rank that is drawn evenly from all those which a value stands for is itself uniform.
    ranks = low + (high - low) * numpy.random.default_rng(0).random(len(drawn))
    require_uniform(ranks, torch.finfo(got.dtype).eps if got.is_floating_point() else 0)


def require_uniform(ranks: Array, slack: float = 0) -> None:
    """Kolmogorov's test of the ranks, and of the sums and differences of neighbours, modulo 1."""
    _require_close_to_uniform(ranks, slack, "the draws do not follow their distribution")
    for lag in _LAGS:
        pairs = ranks[: len(ranks) // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
        for sign in (1, -1):
            mixed = (pairs[:, 0] + sign * pairs[:, 1]).reshape(-1) % 1
            _require_close_to_uniform(mixed, slack, f"draws {lag} apart are not independent")


def _require_close_to_uniform(ranks: Array, slack: float, fault: str) -> None:
    if not (count := len(ranks)):
        return
    distance = numpy.abs(numpy.sort(ranks) - (numpy.arange(count) + 0.5) / count).max()
    # The inequality of Dvoretzky, Kiefer and Wolfowitz holds at every count.
    bound = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * count)) + slack
    if not distance <= bound:
        raise Wrong(
            "values",
            f"{fault}: Kolmogorov's distance over {count:,} is {distance:.3g}, bound {bound:.3g}",
        )


def _rounding_cell(drawn: Tensor) -> tuple[Array, Array]:
    """The numbers between which a draw is rounded to each value."""
    x = drawn.double()
    if not drawn.is_floating_point():
        return x.numpy(), x.numpy()
    largest = torch.finfo(drawn.dtype).max

    def edge(direction: float) -> Array:
        neighbour = torch.nextafter(drawn, torch.full_like(drawn, direction * math.inf)).double()
        middle = x / 2 + neighbour / 2
        if drawn.dtype is torch.float64:  # No double lies between two neighbours.
            middle = torch.where(x == 0, neighbour, x) if direction > 0 else neighbour
        # Infinity stands for all that lies beyond the largest number.
        return torch.where(
            x.isinf() == neighbour.isinf(), middle, middle.clamp(-largest, largest)
        ).numpy()

    return edge(-1), edge(1)
