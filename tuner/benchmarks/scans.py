"""The scans, and the statistics that are built on them and on sorting."""

from __future__ import annotations

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, N

_F32 = torch.float32

ROWS = [
    Benchmark("cumsum flat", "cumsum", lambda t: call(t.randn(N * N, dtype=_F32), 0), roof=0.80),
    Benchmark("cumsum dim 1", "cumsum", lambda t: call(t.randn(N, N, dtype=_F32), 1), roof=0.90),
    Benchmark("cumsum dim 0", "cumsum", lambda t: call(t.randn(N, N, dtype=_F32), 0), roof=0.70),
    HostCost("cumsum", "cumsum", lambda t: call(t.randn(8, 8), 1)),
    HostCost("searchsorted", "searchsorted", lambda t: call(t.indices(1, 8), t.indices(8, 8))),
    HostCost("histc", "histc", lambda t: call(t.randn(8, 8, dtype=_F32), 10, -3, 3)),
    HostCost("unique", "unique", lambda t: call(t.indices(8, 64))),
    HostCost("cov", "cov", lambda t: call(t.randn(8, 8, dtype=_F32))),
]
