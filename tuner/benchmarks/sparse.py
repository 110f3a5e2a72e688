"""Sparse products beside cuSPARSE, the 2:4 product beside the dense one, and LU beside SciPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance.recipes import Arguments, call
from conformance.specs.sparse.reference import array, scipy_sparse, to_scipy, to_torch
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.public import never_compiled
from tuned_kernels.sparse.pruned import positions_shape
from tuned_kernels.tuning.workload import SparseEntry
from tuner.benchmarks import SCIPY, Benchmark, HostCost, N, Tensors

_F32, _F64 = torch.float32, torch.float64


def even(side: int, length: int) -> Tensor:
    return torch.full((side,), length)


def skewed(side: int) -> Tensor:
    """4·u^-0.8, for a uniform u."""
    uniform = 1 - torch.rand(side, generator=torch.Generator().manual_seed(0))
    return (4 * uniform**-0.8).long().clamp(max=side)


def csr(t: Tensors, lengths: Tensor) -> Tensor | SparseEntry:
    """A square matrix with rows of these lengths. Its columns are random, sorted and distinct."""
    side, count = len(lengths), int(lengths.sum())
    if t.device.type == "meta":
        longest = int(lengths.max())
        return SparseEntry(
            torch.sparse_csr, (side, side), _F32, count, longest_row=longest
        ).fitted()
    t, lengths = Tensors(t.device), lengths.to(t.device)  # The sizes are settled.
    pointers = torch.cat((lengths.new_zeros(1), lengths.cumsum(0)))
    rows = torch.repeat_interleave(lengths)
    # Sorted draws become distinct when each gains its place in its row.
    draws = t.indices(2**62, count) % (side + 1 - lengths[rows])
    columns = (
        (rows * side + draws).sort().values % side
        + torch.arange(count, device=t.device)
        - pointers[rows]
    )
    return sparsity.assemble(
        torch.sparse_csr, (side, side), pointers, columns, t.randn(count, dtype=_F32)
    )


def _spmv(name: str, lengths: Callable[[int], Tensor]) -> Benchmark:
    def inputs(t: Tensors) -> Arguments:
        return call(csr(t, lengths(t.size(2**20))), t.randn(2**20, dtype=_F32))

    return Benchmark(f"spmv, {name} rows", "sparse.spmv", inputs, speedup=1)


class _DenseProduct:
    """The same product with its zeros stored. They are put in once, which is not timed."""

    def __init__(self) -> None:
        self._dense: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, input: Any, other: Tensor) -> Tensor:
        return self._with_zeros(input) @ other

    @never_compiled
    def _with_zeros(self, input: Any) -> Tensor:
        if (key := (input[0].data_ptr(), *input[0].shape)) not in self._dense:
            self._dense = {key: kernels.sparse.to_dense_24(input)}
        return self._dense[key]


def _matmul_24(side: int) -> Benchmark:
    def inputs(t: Tensors) -> Arguments:
        activations, weight = t.randn(side, side).T, t.randn(side, side)
        if t.device.type != "meta":
            return call(kernels.sparse.prune_24(weight), activations)
        positions = weight.new_empty(positions_shape(*weight.shape), dtype=torch.int32)
        return call((weight[:, ::2].contiguous(), positions), activations)

    return Benchmark(
        f"matmul_24 {side}",
        "sparse.matmul_24",
        inputs,
        speedup=1,
        baseline=_DenseProduct(),
        step=16,
    )


def poisson(t: Tensors, side: int) -> Tensor | SparseEntry:
    """The five-point Laplacian of a square grid."""
    shape = side**2, side**2
    if t.device.type == "meta":
        return SparseEntry(torch.sparse_csr, shape, _F64, 5 * side**2 - 4 * side).fitted()
    line = scipy_sparse().diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = scipy_sparse().kronsum(line, line, format="csr")
    return to_torch(matrix, torch.sparse_csr, _F64, torch.int64, t.device)


class _SciPySolve:
    """SciPy's `splu` and its solve. The operands go to the host once, which is not timed."""

    def __init__(self) -> None:
        self._on_host: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def __call__(self, A: Tensor, B: Tensor) -> Any:
        if (key := (B.data_ptr(), *B.shape)) not in self._on_host:
            self._on_host = {key: (to_scipy(A).tocsc(), array(B))}
        matrix, sides = self._on_host[key]
        return scipy_sparse().linalg.splu(matrix).solve(sides)


ROWS = [
    _spmv("even", lambda side: even(side, 32)),
    _spmv("skewed", skewed),
    Benchmark(
        "spmm, 64 columns",
        "sparse.spmm",
        lambda t: call(csr(t, even(t.size(2**18), 32)), t.randn(2**18, 64, dtype=_F32)),
        speedup=1.2,
    ),
    Benchmark(
        "spgemm",
        "sparse.spgemm",
        lambda t: call(csr(t, even(t.size(2**18), 8)), csr(t, even(t.size(2**18), 8))),
        speedup=1,
    ),
    Benchmark(
        "splu and 32 solves, beside SciPy",
        "sparse.spsolve",
        lambda t: call(poisson(t, t.size(500)), t.randn(t.size(500) ** 2, 32, dtype=_F64)),
        speedup=2,
        baseline=_SciPySolve(),
        beside=SCIPY,
        varies=500,
    ),
    *map(_matmul_24, (4096, N)),
    HostCost("spmv", "sparse.spmv", lambda t: call(csr(t, even(64, 4)), t.randn(64, dtype=_F32))),
]
