"""Reductions, softmax and the norms."""

from __future__ import annotations

from typing import Any

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, Inputs, N

_F32 = torch.float32


def _of(shape: tuple[int, ...], *args: Any, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    return lambda t: call(t.randn(*shape, dtype=dtype), *args)


def _vectors(length: int) -> Inputs:
    return lambda t: call(t.randn(length, dtype=_F32), t.randn(length, dtype=_F32))


def _norm(rows: int, width: int, *, inputs: int = 1, parameters: int = 1) -> Inputs:
    return lambda t: call(
        *(t.randn(rows, width) for _ in range(inputs)),
        (t.size(width),),
        *(t.randn(width) for _ in range(parameters)),
    )


ROWS = [
    Benchmark("sum all", "sum", _of((N, N), dtype=_F32), roof=0.93),
    Benchmark("sum dim 0", "sum", _of((N, N), 0), roof=0.82),
    Benchmark("sum dim 0, odd width", "sum", _of((N, N - 1), 0), roof=0.82),
    Benchmark("sum short rows", "sum", _of((2**21, 32), 1), roof=0.85),
    Benchmark("argmax dim 1", "argmax", _of((N, N), 1), roof=0.80),
    Benchmark("var dim 1", "var", _of((N, N), 1), roof=0.80),
    Benchmark("dot", "dot", _vectors(N * N), roof=0.97),
    *(
        Benchmark(f"softmax [{rows}, {width}]", "softmax", _of((rows, width), -1), roof=roof)
        for rows, width, roof in (
            (1048576, 49, 0.80),
            (65536, 1024, 0.93),
            (16384, 4096, 0.93),
            (4096, 32768, 0.90),
            (1024, 131072, 0.85),
        )
    ),
    Benchmark("layer_norm", "layer_norm", _norm(65536, 768, parameters=2), roof=0.92),
    Benchmark("rms_norm", "rms_norm", _norm(16384, 4096), roof=0.95),
    Benchmark("add_rms_norm", "add_rms_norm", _norm(16384, 4096, inputs=2), roof=0.95),
    *(HostCost(op, op, _of((8, 8), 1)) for op in ("sum", "max", "argmax", "var", "softmax")),
    HostCost("dot", "dot", _vectors(64)),
    HostCost("layer_norm", "layer_norm", _norm(8, 8, parameters=2)),
    HostCost("rms_norm", "rms_norm", _norm(8, 8)),
    HostCost("add_rms_norm", "add_rms_norm", _norm(8, 8, inputs=2)),
]
