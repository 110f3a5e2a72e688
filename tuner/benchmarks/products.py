"""Matrix products, convolutions and distances."""

from __future__ import annotations

from typing import Any

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, Inputs, N

_F32, _BF16 = torch.float32, torch.bfloat16


def _of(*shapes: tuple[int, ...], dtype: torch.dtype = _BF16, **options: Any) -> Inputs:
    return lambda t: call(*(t.randn(*shape, dtype=dtype) for shape in shapes), **options)


def _square(side: int, dtype: torch.dtype, speedup: float) -> Benchmark:
    name = f"matmul {side} {str(dtype).removeprefix('torch.')}"
    return Benchmark(name, "matmul", _of(*[(side, side)] * 2, dtype=dtype), speedup=speedup)


ROWS = [
    *(_square(side, _F32, 0.9) for side in (1024, 4096)),
    *(_square(side, _BF16, speedup) for side, speedup in ((1024, 0.85), (4096, 0.9), (N, 0.9))),
    Benchmark("linear, one row", "linear", _of((1, N), (N, N)), roof=0.90),
    *(
        Benchmark(f"linear [{m}, {k}] × [{n}, {k}]", "linear", _of((m, k), (n, k)))
        for m, k, n in ((16, 4096, 4096), (512, 4096, 4096), (16384, 2048, 5632))
    ),
    Benchmark("matmul 4095 bfloat16", "matmul", _of(*[(4095, 4095)] * 2)),
    Benchmark("matmul, deep", "matmul", _of((256, 65536), (65536, 256))),
    Benchmark(
        "linear + bias + gelu",
        "linear_act",
        _of((16384, 1024), (4096, 1024), (4096,)),
        speedup=1.15,
    ),
    Benchmark("bmm 4×4", "bmm", _of(*[(2**20, 4, 4)] * 2, dtype=_F32), roof=0.85),
    Benchmark(
        "depthwise conv 7×7",
        "conv2d",
        _of((64, 192, 56, 56), (192, 1, 7, 7), padding=3, groups=192),
        speedup=5,
    ),
    Benchmark(
        "conv2d 3×3", "conv2d", _of((64, 128, 56, 56), (128, 128, 3, 3), padding=1), speedup=0.7
    ),
    Benchmark("cdist p=1", "cdist", _of(*[(4096, 128)] * 2, dtype=_F32, p=1.0), speedup=50),
    HostCost("matmul", "matmul", _of((64, 64), (64, 64))),
    HostCost("linear", "linear", _of((8, 8), (8, 8), (8,))),
    HostCost("addmm", "addmm", _of((8,), (8, 8), (8, 8))),
    HostCost("conv2d", "conv2d", _of((1, 8, 8, 8), (8, 8, 3, 3))),
    HostCost("cdist", "cdist", _of((8, 8), (8, 8), dtype=_F32)),
    HostCost("kron", "kron", _of((4, 4), (4, 4))),
]
