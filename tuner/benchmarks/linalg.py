"""Batches of small matrices."""

from __future__ import annotations

import torch

from conformance.recipes import Arguments, call
from tuner.benchmarks import Benchmark, HostCost, Inputs, Tensors


def _random(batch: int, n: int) -> Inputs:
    return lambda t: call(t.randn(batch, n, n, dtype=torch.float32))


def _positive_definite(batch: int, n: int) -> Inputs:
    def inputs(t: Tensors) -> Arguments:
        root = t.randn(batch, n, n, dtype=torch.float32)
        return call(root @ root.mT + torch.eye(n, device=t.device))

    return inputs


ROWS = [
    Benchmark("cholesky 16×16", "linalg.cholesky", _positive_definite(65536, 16), speedup=4),
    Benchmark("inv 16×16", "linalg.inv", _random(65536, 16), speedup=3),
    Benchmark("eigh 16×16", "linalg.eigh", _positive_definite(4096, 16), speedup=1.5),
    Benchmark("qr 16×16", "linalg.qr", _random(512, 16), speedup=100),
    HostCost("linalg.inv", "linalg.inv", _random(2, 4)),
    HostCost("linalg.det", "linalg.det", _random(2, 4)),
]
