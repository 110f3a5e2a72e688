"""Elementwise ops beyond the core: mixed dtypes, activations, fused gates and casts."""

from __future__ import annotations

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, N

ROWS = [
    Benchmark(
        "add bf16 + f32",
        "add",
        lambda t: call(t.randn(N, N), t.randn(N, N, dtype=torch.float32)),
        roof=0.95,
    ),
    Benchmark("gelu", "gelu", lambda t: call(t.randn(N, N)), roof=0.90),
    Benchmark(
        "silu_mul on halves",
        "silu_mul",
        lambda t: call(*t.randn(N, 2 * N).chunk(2, 1)),
        roof=0.95,
        step=16,
    ),
    Benchmark("cast to fp8", "cast", lambda t: call(t.randn(N, N), torch.float8_e4m3fn), roof=0.93),
    HostCost("gelu", "gelu", lambda t: call(t.randn(8, 8))),
    HostCost("exp", "exp", lambda t: call(t.randn(8, 8))),
    HostCost("pow, squared", "pow", lambda t: call(t.randn(8, 8), 2)),
    HostCost("clamp", "clamp", lambda t: call(t.randn(8, 8), -1.0, 1.0)),
    HostCost("cast", "cast", lambda t: call(t.randn(8, 8), torch.float32)),
]
