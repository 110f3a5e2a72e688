"""`index_select`, `where`, `add` and `relu`."""

from __future__ import annotations

import torch

from conformance.recipes import call
from tuned_kernels.runtime import dtypes
from tuner.benchmarks import Benchmark, HostCost, Inputs, N


def _selecting(shape: tuple[int, ...], picks: int, dtype: torch.dtype) -> Inputs:
    return lambda t: call(
        t.randn(*shape, dtype=dtype), 0, t.indices(shape[0], picks, dtype=torch.int32)
    )


_SELECTIONS = (
    ((16000, 1024), 12000),
    ((16000, 1024), 70000),
    ((100000, 2048), 500000),
    ((2000, 64, 256), 10000),
)

ROWS = [
    *(
        Benchmark(
            f"index_select {list(shape)} × {picks} {dtypes.name(dtype)}",
            "index_select",
            _selecting(shape, picks, dtype),
            roof=0.85,
        )
        for shape, picks in _SELECTIONS
        for dtype in (torch.float32, torch.float16)
    ),
    Benchmark(
        "where, same shapes",
        "where",
        lambda t: call(t.mask(N, N), t.randn(N, N), t.randn(N, N)),
        roof=0.95,
    ),
    Benchmark(
        "where, mask over heads",
        "where",
        lambda t: call(t.mask(8, 1, 1024, 1024), t.randn(8, 16, 1024, 1024), -torch.inf),
        roof=0.92,
    ),
    Benchmark(
        "where, three-way broadcast",
        "where",
        lambda t: call(t.mask(N, 1), t.randn(N, N), t.randn(N)),
        roof=0.92,
    ),
    Benchmark(
        "where, transposed x",
        "where",
        lambda t: call(t.mask(N, N), t.randn(N, N).T, t.randn(N, N)),
        roof=0.88,
    ),
    Benchmark(
        "add f32",
        "add",
        lambda t: call(t.randn(N, N, dtype=torch.float32), t.randn(N, N, dtype=torch.float32)),
        roof=0.97,
    ),
    Benchmark("add, row bias", "add", lambda t: call(t.randn(N, N), t.randn(N)), roof=0.95),
    Benchmark("relu, offset 1", "relu", lambda t: call(t.randn(N * N + 1)[1:]), roof=0.90),
    *(
        HostCost(
            f"index_select {list(shape)} × 200",
            "index_select",
            _selecting(shape, 200, torch.float32),
            limit=1.0,
        )
        for shape in ((100, 128), (10, 100, 128))
    ),
    HostCost("where", "where", lambda t: call(t.mask(8, 8), t.randn(8, 8), t.randn(8, 8))),
    HostCost("add", "add", lambda t: call(t.randn(8, 8), t.randn(8, 8))),
    HostCost("add a number", "add", lambda t: call(t.randn(8, 8), 2.0)),
    HostCost("add, out=", "add", lambda t: call(t.randn(8, 8), t.randn(8, 8), out=t.randn(8, 8))),
    HostCost("relu", "relu", lambda t: call(t.randn(8, 8))),
]
