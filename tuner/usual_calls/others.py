"""Calls for the kernels that neither the benchmark nor a model's layers reach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from tuned_kernels.tuning.workload import Entry, SparseEntry
from tuner.usual_calls.writing import ANY_DEVICE, entry, half, indices, single, tensor

_MANY = 1 << 24


def calls() -> Iterator[Entry]:
    for family in (_indexing, _order, _random, _transforms, _matrices, _sparse):
        yield from family()


def _indexing() -> Iterator[Entry]:
    table, nodes, edges = single(8192, 4096), single(200_000, 128), 1_000_000
    yield entry("add", single(1 << 21, 7)[:, :3], single(3))
    yield entry("pad", half(64, 64, 56, 56), (1, 1, 1, 1))
    yield entry("embedding", indices(1 << 20), half(100_000, 256))
    yield entry("embedding", indices(1 << 16), half(32_000, 768))
    yield entry("embedding", indices(1 << 18), half(400_000, 50))
    yield entry("index_select", table.T, 0, indices(4096))
    yield entry("index_select", single(1 << 20, 3), 0, indices(_MANY // 4))
    yield entry("index_select", half(1 << 20, 51), 0, indices(1 << 20))
    yield entry("index", nodes, (indices(edges),))
    yield entry("gather", table, 1, indices(8192, 64))
    yield entry("scatter", table, 1, indices(8192, 4096), table)
    yield entry("scatter_add", single(1 << 20), 0, indices(_MANY), single(_MANY))
    yield entry("scatter_add", half(1 << 20), 0, indices(_MANY // 4), half(_MANY // 4))
    yield entry("nonzero", tensor(torch.bool, 4096, 4096))
    yield entry("bincount", indices(_MANY), single(_MANY))
    yield entry("repeat_interleave", nodes, indices(200_000), 0, output_size=edges)


def _order() -> Iterator[Entry]:
    yield entry("cumsum", single(1 << 20, 64), 0)
    yield entry("sort", single(4096, 1024), 0)
    yield entry("topk", single(8192, 4096), 256)
    yield entry("topk", single(_MANY), 1 << 18)
    yield entry("median", single(_MANY))
    yield entry("median", single(1 << 18, 64), 1)
    yield entry("mode", indices(8192, 1024))
    yield entry("mode", indices(16, 1 << 18))
    yield entry("unique", indices(_MANY // 4))
    yield entry("searchsorted", single(1 << 16), single(_MANY))
    yield entry("searchsorted", single(1024, 1024), single(1024, 64))
    yield entry("histc", single(_MANY), 256, -4, 4)
    yield entry("histc", single(_MANY), 1 << 20, -4, 4)
    yield entry("cov", single(256, 65_536))
    yield entry("pdist", single(4096, 64))
    yield entry("cdist", single(1, 128), single(1 << 18, 128))
    yield entry("semiring_matmul", single(1024, 1024), single(1024, 1024), "min_plus")
    yield entry("semiring_matmul", single(4096, 4096), single(4096), "min_plus")
    yield entry("squareform", single(4096 * 4095 // 2))


def _random() -> Iterator[Entry]:
    yield entry("random.gamma", single(_MANY // 4))
    yield entry("multinomial", single(1024, 4096), 16)
    yield entry("random.multinomial_counts", 1000, single(65_536, 64))
    for name in ("philox", "pcg64", "xoshiro256"):
        yield entry(f"random.{name}", _MANY // 4, 1, device=ANY_DEVICE)
    yield entry("random.sobol", 1 << 16, 32, device=ANY_DEVICE)


def _transforms() -> Iterator[Entry]:
    yield entry("fft.rfft", single(48_000, 400))  # The frames of a spectrogram.
    yield entry("fft.fft", tensor(torch.complex64, 64, 360))


def _matrices() -> Iterator[Entry]:
    """A matrix lies in registers, in shared memory or in global memory, by its size."""
    for count, side in ((16_384, 8), (512, 64), (4, 384)):
        matrices, sides = single(count, side, side), single(count, side, 4)
        for name in ("cholesky", "inv", "qr", "eigh", "svd", "matrix_exp"):
            yield entry(f"linalg.{name}", matrices)
        yield entry("linalg.solve_triangular", matrices, sides, upper=False)
    for count, side in ((4096, 16), (1, 256)):
        matrices = tensor(torch.float64, count, side, side)
        for name in ("eig", "eigvals", "schur", "sqrtm", "logm"):
            yield entry(f"linalg.{name}", matrices)
        for name in ("qz", "rsf2csf"):
            yield entry(f"linalg.{name}", matrices, matrices)
    yield entry("linalg.lstsq", single(512, 256, 8), single(512, 256, 1))
    for count, size, reach in ((4096, 256, 1), (512, 256, 2), (16, 16_384, 4)):
        bands = single(count, 2 * reach + 1, size)
        yield entry("linalg.solve_banded", (reach, reach), bands, single(count, size, 1))


def _sparse() -> Iterator[Entry]:
    def csr(side: int, mean: int, longest: int) -> SparseEntry:
        shape = side, side
        return SparseEntry(
            torch.sparse_csr, shape, torch.float32, mean * side, longest_row=longest
        ).fitted()

    grid, graph = csr(1 << 18, 5, 5), csr(1 << 17, 16, 16_384)
    yield entry("sparse.spmv", grid, single(1 << 18))
    yield entry("sparse.spmv", csr(1 << 20, 2, 2), single(1 << 20))
    yield entry("sparse.spmm", graph, single(1 << 17, 64))
    yield entry("sparse.spmm", grid, single(1 << 18, 4))
    yield entry("sparse.coalesce", replace(graph, layout=torch.sparse_coo))
    yield entry("sparse.solve_triangular", grid, single(1 << 18), upper=False)
    yield entry("sparse.ilu0", csr(1 << 16, 5, 5))
    yield entry("sparse.splu", csr(1 << 14, 5, 5))
    tall = replace(csr(1 << 15, 3, 3), shape=(1 << 15, 1 << 14)).fitted()
    yield entry("sparse.lstsq", tall, single(1 << 15))
