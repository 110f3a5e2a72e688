"""How far rounding may move a row's mean and variance. The moments and the norms build on it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from conformance.bounds import drift, growth


class Spread(NamedTuple):
    """Each has a value for each row, with the last dimension kept. `variance` is not corrected."""

    variance: Tensor
    mean_error: Tensor
    variance_error: Tensor

    @classmethod
    def of(cls, rows: Tensor, accumulator: torch.finfo) -> Spread:
        """Two passes meet this bound, and so does Welford's one. E[x²] - E[x]² does not."""
        count = rows.shape[-1]
        variance = (rows - rows.mean(-1, keepdim=True)).abs().square().mean(-1, keepdim=True)
        size = rows.abs().square().mean(-1, keepdim=True).sqrt()
        mean_error = growth(count) * accumulator.eps * size
        summing = (growth(count) + drift(count)) * accumulator.eps * variance
        return cls(variance, mean_error, summing + mean_error * (2 * variance.sqrt() + mean_error))
