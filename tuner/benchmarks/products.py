"""Matrix products, convolutions and distances."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.recipes import Arguments, call
from tuner.benchmarks import COMPILE, Benchmark, HostCost, Inputs, N, Tensors

_F32, _BF16 = torch.float32, torch.bfloat16
# Eager PyTorch is slow on rows that TMA cannot read, and `torch.compile` pads them.
_unaligned = partial(Benchmark, speedup=0.9, over=COMPILE)
_of_images = partial(Benchmark, varies=64, step=1)


def _of(*shapes: tuple[int, ...], dtype: torch.dtype = _BF16, **options: Any) -> Inputs:
    return lambda t: call(*(t.randn(*shape, dtype=dtype) for shape in shapes), **options)


def _square(side: int, dtype: torch.dtype, speedup: float) -> Benchmark:
    name = f"matmul {side} {str(dtype).removeprefix('torch.')}"
    return Benchmark(name, "matmul", _of(*[(side, side)] * 2, dtype=dtype), speedup=speedup)


def _last(t: Tensors, *shape: int) -> Tensor:
    return t.randn(*shape).contiguous(memory_format=torch.channels_last)


def _strided(t: Tensors) -> Arguments:
    return call(_last(t, 64, 256, 28, 28), _last(t, 256, 256, 3, 3), stride=2, padding=1)


def _filters(channels: int, side: int, groups: int) -> Inputs:
    """Depthwise layers are usually channels-first, and the others channels-last."""

    def inputs(t: Tensors) -> Arguments:
        make = t.randn if groups > 1 else partial(_last, t)
        image, grad = (make(64, channels, 28, 28) for _ in range(2))
        size = channels, channels // groups, side, side
        return call(image, size, grad, padding=side // 2, groups=groups)

    return inputs


def _float8(side: int) -> Benchmark:
    def inputs(t: Tensors) -> Arguments:
        a, b = t.randn(2, side, side).to(torch.float8_e4m3fn)
        return call(a, b.T, *(t.randn(dtype=_F32) for _ in range(2)))

    return Benchmark(f"scaled_mm {side}", "scaled_mm", inputs, speedup=1.0, step=16)


def _pairs(t: Tensors) -> Arguments:
    x1, x2 = t.randn(2, 2000, 128, dtype=_F32)
    return call(t.randn(2000, 2000, dtype=_F32), x1, x2, torch.cdist(x1, x2))


def _by_products(grad: Tensor, x1: Tensor, x2: Tensor, distances: Tensor) -> Tensor:
    """As PyTorch does it, which loses digits for points that are close."""
    ratios = (grad / distances).masked_fill_(distances == 0, 0)
    return x1 * ratios.sum(-1, keepdim=True) - ratios @ x2


ROWS = [
    *(_square(side, _F32, 0.9) for side in (1024, 4096)),
    *(_square(side, _BF16, speedup) for side, speedup in ((1024, 0.85), (4096, 0.9), (N, 0.9))),
    Benchmark("linear, one row", "linear", _of((1, N), (N, N)), roof=0.90),
    Benchmark(
        "linear [16, 4096] × [4096, 4096]", "linear", _of((16, 4096), (4096, 4096)), speedup=1.05
    ),
    *(
        Benchmark(f"linear [{m}, {k}] × [{n}, {k}]", "linear", _of((m, k), (n, k)))
        for m, k, n in ((512, 4096, 4096), (16384, 2048, 5632))
    ),
    _unaligned("matmul 4095 bfloat16", "matmul", _of(*[(4095, 4095)] * 2)),
    _unaligned("linear, depth 3420", "linear", _of((4096, 3420), (1280, 3420))),
    *(_square(side, _BF16, 0.97) for side in (888, 3560)),
    _square(3000, torch.float64, 0.9),
    _square(2000, torch.complex64, 0.9),
    *map(_float8, (4096, 8192)),
    Benchmark("matmul, deep", "matmul", _of((256, 65536), (65536, 256))),
    Benchmark(
        "linear + bias + gelu",
        "linear_act",
        _of((16384, 1024), (4096, 1024), (4096,)),
        speedup=1.15,
    ),
    Benchmark("bmm 4×4", "bmm", _of(*[(2**20, 4, 4)] * 2, dtype=_F32), roof=0.85),
    _of_images(
        "depthwise conv 7×7",
        "conv2d",
        _of((64, 192, 56, 56), (192, 1, 7, 7), padding=3, groups=192),
        speedup=5,
    ),
    _of_images(
        "conv2d 3×3", "conv2d", _of((64, 128, 56, 56), (128, 128, 3, 3), padding=1), speedup=0.7
    ),
    _of_images("conv2d 3×3, stride 2", "conv2d", _strided, speedup=0.95),
    _of_images("conv2d 3×3, weight's gradient", "conv2d_weight", _filters(128, 3, 1), speedup=0.85),
    _of_images("depthwise, weight's gradient", "conv2d_weight", _filters(192, 7, 192), speedup=2),
    Benchmark("cdist backward", "cdist_backward", _pairs, speedup=0.9, baseline=_by_products),
    Benchmark("cdist p=1", "cdist", _of(*[(4096, 128)] * 2, dtype=_F32, p=1.0), speedup=50),
    HostCost("matmul", "matmul", _of((64, 64), (64, 64))),
    HostCost("linear", "linear", _of((8, 8), (8, 8), (8,))),
    HostCost("addmm", "addmm", _of((8,), (8, 8), (8, 8))),
    HostCost("conv2d", "conv2d", _of((1, 8, 8, 8), (8, 8, 3, 3))),
    HostCost("cdist", "cdist", _of((8, 8), (8, 8), dtype=_F32)),
    HostCost("kron", "kron", _of((4, 4), (4, 4))),
]
