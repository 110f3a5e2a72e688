"""Sorting and selection."""

from __future__ import annotations

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, Inputs


def _floats(shape: tuple[int, ...], *args: float) -> Inputs:
    return lambda t: call(t.randn(*shape, dtype=torch.float32), *args)


ROWS = [
    Benchmark("sort flat", "sort", _floats((2**24,)), speedup=1),
    Benchmark("sort rows", "sort", _floats((16384, 1024)), speedup=1.5),
    Benchmark("topk 50 of long rows", "topk", _floats((256, 131072), 50), speedup=3),
    Benchmark("topk 8 of short rows", "topk", _floats((262144, 256), 8), speedup=8),
    Benchmark("median dim 1", "median", _floats((8192, 4096), 1), speedup=2.5),
    HostCost("sort", "sort", _floats((8, 8))),
    HostCost("topk", "topk", _floats((8, 8), 2)),
    HostCost("median", "median", _floats((8, 8), 1)),
    HostCost("quantile", "quantile", _floats((8, 8), 0.5)),
    HostCost("mode", "mode", _floats((8, 8))),
]
