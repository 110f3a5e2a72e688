"""Fourier transforms: the two targets, and then a row for each other route."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from conformance.recipes import call
from tuner.benchmarks import Benchmark, HostCost, Inputs

_ROWS = 16_384


def _of(*shape: int, dtype: torch.dtype = torch.complex64, **options: Any) -> Inputs:
    return lambda t: call(t.randn(*shape, dtype=dtype), **options)


# A length decides the route, so only the number of transforms varies.
_many, _few = partial(Benchmark, varies=_ROWS), partial(Benchmark, varies=16, step=1)

ROWS = [
    _many("fft 1024", "fft.fft", _of(_ROWS, 1024), speedup=0.9),
    _many("fft 1000", "fft.fft", _of(_ROWS, 1000), speedup=0.8),
    _many("fft 1009, a prime", "fft.fft", _of(_ROWS, 1009)),
    _few("fft 2^20", "fft.fft", _of(16, 1 << 20)),
    _many("fft 1024, dim 0", "fft.fft", _of(1024, _ROWS, dim=0)),
    _many("fft 1024 complex128", "fft.fft", _of(_ROWS, 1024, dtype=torch.complex128)),
    _many("rfft 1024", "fft.rfft", _of(_ROWS, 1024, dtype=torch.float32)),
    _many("irfft 1024", "fft.irfft", _of(_ROWS, 513)),
    _few("fft2 1024x1024", "fft.fft2", _of(16, 1024, 1024)),
    HostCost("fft", "fft.fft", _of(8, 8)),
    HostCost("irfft", "fft.irfft", _of(8, 9)),
    HostCost("fft2", "fft.fft2", _of(8, 8)),
    HostCost("fftshift", "fft.fftshift", _of(8, 8)),
]
