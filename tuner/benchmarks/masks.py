"""`masked_select`, `nonzero`, `bincount`, and `index_select` of narrow slices."""

from __future__ import annotations

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, N

ROWS = [
    Benchmark(
        "index_select dim 1",
        "index_select",
        lambda t: call(t.randn(N, N, dtype=torch.float32), 1, t.indices(N, N)),
        roof=0.80,
    ),
    Benchmark(
        "index_select short rows",
        "index_select",
        lambda t: call(t.randn(2**20, 100, dtype=torch.float16), 0, t.permutation(2**20)),
        roof=0.75,
    ),
    Benchmark(
        "masked_select",
        "masked_select",
        lambda t: call(t.randn(N, N, dtype=torch.float32), t.mask(N, N)),
        speedup=3,
    ),
    Benchmark("bincount", "bincount", lambda t: call(t.indices(256, N * N)), speedup=2),
    HostCost("nonzero", "nonzero", lambda t: call(t.mask(8, 8))),
    HostCost("masked_select", "masked_select", lambda t: call(t.randn(8, 8), t.mask(8, 8))),
    HostCost("bincount", "bincount", lambda t: call(t.indices(8, 64))),
]
