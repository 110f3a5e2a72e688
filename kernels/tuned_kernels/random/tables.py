"""Constants that are worked out on the host once, and then kept on each device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy
import torch
from numpy.typing import NDArray

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.planning.introspection import is_tracing

Table = NDArray[numpy.uint32]

SOBOL_BITS, SOBOL_DIMENSIONS, HALTON_DIMENSIONS = 30, 21_201, 100_000

_kept: dict[tuple[object, int, torch.device], torch.Tensor] = {}


def on_device(make: Callable[[int], Table], size: int, device: torch.device) -> torch.Tensor:
    """`make(size)`. Kept copies are never freed, as a CUDA graph may hold their address."""
    if (table := _kept.get((make, size, device))) is not None and not is_tracing():
        return table
    with compat.DisableTorchDispatch(), compat.DisableTorchFunction():
        host = _on_host(make, size, pinned=device.type == "cuda")
        data = host.numpy()
    if is_tracing():
        return torch.tensor(data, device=device)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return host.to(device, non_blocking=True)  # It holds nothing until the graph is replayed.
    with compat.DisableTorchDispatch():
        return _kept.setdefault((make, size, device), host.to(device))


@cache
def _on_host(make: Callable[[int], Table], size: int, *, pinned: bool) -> torch.Tensor:
    table = torch.from_numpy(make(size))
    return table.pin_memory() if pinned else table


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
