"""Copies, joins and the other ops that only move or make data."""

from __future__ import annotations

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, N

ROWS = [
    Benchmark("transpose copy", "contiguous", lambda t: call(t.randn(N, N).T), roof=0.88),
    Benchmark(
        "permute copy",
        "contiguous",
        lambda t: call(t.randn(16, 2048, 32, 64).transpose(1, 2)),
        roof=0.92,
    ),
    Benchmark(
        "cat dim 1", "cat", lambda t: call([t.randn(N, 4096), t.randn(N, 4096)], 1), roof=0.95
    ),
    HostCost("contiguous", "contiguous", lambda t: call(t.randn(8, 8).T)),
    HostCost("cat", "cat", lambda t: call([t.randn(8, 8), t.randn(8, 8)], 1)),
    HostCost("pad", "pad", lambda t: call(t.randn(8, 8), (1, 1))),
    HostCost("triu", "triu", lambda t: call(t.randn(8, 8))),
    HostCost("full", "full", lambda t: call((8, 8), 1.0, dtype=torch.float16, device=t.device)),
    HostCost("arange", "arange", lambda t: call(64, device=t.device)),
]
