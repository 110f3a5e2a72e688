"""Random numbers: the target, and then a row for each kind of kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, N, Tensors

_F32 = torch.float32


def _between(t: Tensors, low: float, high: float, *shape: int) -> Tensor:
    return t.empty(*shape, dtype=_F32).uniform_(low, high)


ROWS = [
    Benchmark(
        "randn", "randn", lambda t: call((t.size(N),) * 2, dtype=_F32, device=t.device), speedup=1.2
    ),
    Benchmark("dropout", "dropout", lambda t: call(t.randn(N, N), 0.1), speedup=1),
    Benchmark("randperm", "randperm", lambda t: call(t.size(1 << 24), device=t.device), speedup=1),
    Benchmark(
        "multinomial", "multinomial", lambda t: call(_between(t, 0, 1, 256, 131_072), 1), speedup=1
    ),
    HostCost("randn", "randn", lambda t: call((8, 8), device=t.device)),
    HostCost("dropout", "dropout", lambda t: call(t.randn(8, 8), 0.1)),
]
