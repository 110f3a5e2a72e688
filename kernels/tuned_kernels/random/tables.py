"""Constants that are worked out on the host once, and then kept on each device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy
import torch
from numpy.typing import NDArray

Table = NDArray[numpy.uint32]

SOBOL_BITS, SOBOL_DIMENSIONS, HALTON_DIMENSIONS = 30, 21_201, 100_000


@cache
def on_device(make: Callable[[int], Table], size: int, device: torch.device) -> torch.Tensor:
    """`make(size)`. It is never freed, as a CUDA graph may hold its address."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.from_numpy(make(size)).to(device)


def sobol_directions(dimensions: int) -> Table:
    """Joe and Kuo's direction numbers (2008), which PyTorch carries. Each bit has a row."""
    engine = torch.quasirandom.SobolEngine(dimensions)
    return numpy.ascontiguousarray(engine.sobolstate.numpy().T, dtype=numpy.uint32)


def primes(count: int) -> Table:
    """The first `count`, as one row."""
    limit = 16 * count  # It is above the 100,000th prime.
    is_prime = numpy.arange(limit) > 1
    for factor in range(2, math.isqrt(limit) + 1):
        is_prime[factor * factor :: factor] = False
    return numpy.flatnonzero(is_prime)[None, :count].astype(numpy.uint32)
