"""Kernels on torch's COO, CSR and CSC tensors, and on 2:4 sparse matrices."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.sparse.arithmetic import add, div, mul, sub
from tuned_kernels.sparse.direct import LU, QR, lstsq, qr, splu, spsolve
from tuned_kernels.sparse.formats import (
    coalesce,
    drop_small,
    to_coo,
    to_csc,
    to_csr,
    to_dense,
    transpose,
)
from tuned_kernels.sparse.incomplete import Factors, ic0, ilu0
from tuned_kernels.sparse.multiply import spmm, spmv
from tuned_kernels.sparse.pruned import Pruned, matmul_24, prune_24, to_dense_24
from tuned_kernels.sparse.solvers import Solution, bicgstab, cg, gmres
from tuned_kernels.sparse.spgemm import spgemm
from tuned_kernels.sparse.summaries import count_nonzero, diagonal, sum
from tuned_kernels.sparse.triangular import solve_triangular

__all__ = [
    "LU",
    "QR",
    "Factors",
    "Pruned",
    "Solution",
    "add",
    "bicgstab",
    "cg",
    "coalesce",
    "count_nonzero",
    "diagonal",
    "div",
    "drop_small",
    "gmres",
    "ic0",
    "ilu0",
    "lstsq",
    "matmul_24",
    "mul",
    "prune_24",
    "qr",
    "solve_triangular",
    "spgemm",
    "splu",
    "spmm",
    "spmv",
    "spsolve",
    "sub",
    "sum",
    "to_coo",
    "to_csc",
    "to_csr",
    "to_dense",
    "to_dense_24",
    "transpose",
]
