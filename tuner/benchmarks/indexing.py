"""Gathers and scatters."""

from __future__ import annotations

import torch

from conformance.recipes import Arguments, call
from tuner.benchmarks import Benchmark, HostCost, N, Tensors

_FLOAT = torch.float32


def _rows_into(t: Tensors, rows: int, width: int, picks: int) -> Arguments:
    input, source = (t.randn(size, width, dtype=_FLOAT) for size in (rows, picks))
    return call(input, 0, t.indices(rows, picks), source)


ROWS = [
    Benchmark(
        "gather dim 1",
        "gather",
        lambda t: call(t.randn(N, N, dtype=_FLOAT), 1, t.indices(N, N, N)),
        roof=0.85,
    ),
    Benchmark(
        "A[B, 2]",
        "index",
        lambda t: call(t.randn(2**22, 4, dtype=_FLOAT), (t.indices(2**22, 2**24), 2)),
        speedup=1.3,
    ),
    Benchmark("index_add", "index_add", lambda t: _rows_into(t, 50_000, 128, 500_000), speedup=2.5),
    HostCost("gather", "gather", lambda t: call(t.randn(8, 8), 1, t.indices(8, 8, 8))),
    HostCost("index", "index", lambda t: call(t.randn(8, 8), (t.indices(8, 16), 2))),
    HostCost("index_add", "index_add", lambda t: _rows_into(t, 8, 8, 16)),
]
