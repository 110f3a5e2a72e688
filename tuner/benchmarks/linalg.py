"""Batches of small matrices, and one large one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.recipes import Arguments, call
from tuner.benchmarks import SCIPY, Benchmark, HostCost, Inputs, Tensors


def _random(batch: int, n: int) -> Inputs:
    return lambda t: call(t.randn(batch, n, n, dtype=torch.float32))


def _positive_definite(batch: int, n: int) -> Inputs:
    def inputs(t: Tensors) -> Arguments:
        root = t.randn(batch, n, n, dtype=torch.float32)
        return call(root @ root.mT + torch.eye(t.size(n), device=t.device))

    return inputs


def _system(n: int, sides: int, **options: bool) -> Inputs:
    """The matrix and both of its triangles are well conditioned."""

    def inputs(t: Tensors) -> Arguments:
        a = t.randn(n, n, dtype=torch.float32) / n**0.5 + 3 * torch.eye(t.size(n), device=t.device)
        return call(a, t.randn(n, sides, dtype=torch.float32), **options)

    return inputs


def _doubles(batch: int, n: int, count: int = 1) -> Inputs:
    return lambda t: call(*(t.randn(batch, n, n, dtype=torch.float64) for _ in range(count)))


def _right_of_zero(batch: int, n: int) -> Inputs:
    """Its root and its logarithm are real."""

    def inputs(t: Tensors) -> Arguments:
        noise = t.randn(batch, n, n, dtype=torch.float64) / n**0.5
        return call(noise + 2 * torch.eye(t.size(n), device=t.device))

    return inputs


def _by_scipy(name: str) -> Callable[..., Any]:
    """PyTorch has no such op, so its users copy their matrices to the host."""

    def baseline(*matrices: Tensor) -> Any:
        import scipy.linalg

        return getattr(scipy.linalg, name)(*(each.numpy(force=True) for each in matrices))

    return baseline


def _general(batch: int, n: int, speedup: float) -> Iterator[Benchmark]:
    for name, inputs in (
        ("eig", _doubles(batch, n)),
        ("schur", _doubles(batch, n)),
        ("qz", _doubles(batch, n, 2)),
        ("sqrtm", _right_of_zero(batch, n)),
        ("logm", _right_of_zero(batch, n)),
    ):
        row = Benchmark(f"{name} {n}×{n}", f"linalg.{name}", inputs, speedup=speedup)
        yield row if name == "eig" else replace(row, baseline=_by_scipy(name), beside=SCIPY)


ROWS = [
    Benchmark("cholesky 16×16", "linalg.cholesky", _positive_definite(65536, 16), speedup=4),
    Benchmark("inv 16×16", "linalg.inv", _random(65536, 16), speedup=3),
    Benchmark("eigh 16×16", "linalg.eigh", _positive_definite(4096, 16), speedup=1.5),
    Benchmark("qr 16×16", "linalg.qr", _random(512, 16), speedup=100),
    Benchmark("cholesky 2048×2048", "linalg.cholesky", _positive_definite(1, 2048), speedup=0.75),
    Benchmark("solve 2048×2048", "linalg.solve", _system(2048, 64), speedup=0.75),
    Benchmark(
        "solve_triangular 2048×2048",
        "linalg.solve_triangular",
        _system(2048, 2048, upper=False),
        speedup=0.75,
    ),
    Benchmark(
        "qr 4096×512",
        "linalg.qr",
        lambda t: call(t.randn(4096, 512, dtype=torch.float32)),
        speedup=0.75,
    ),
    *_general(4096, 16, speedup=20),
    *_general(1, 512, speedup=1),
    HostCost("linalg.inv", "linalg.inv", _random(2, 4)),
    HostCost("linalg.det", "linalg.det", _random(2, 4)),
]
