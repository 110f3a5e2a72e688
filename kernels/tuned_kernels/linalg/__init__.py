"""Batched linear algebra, as `torch.linalg`."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.linalg.eigenvalues import eigh
from tuned_kernels.linalg.eliminations import det, inv, lu_factor, slogdet, solve
from tuned_kernels.linalg.exponential import matrix_exp
from tuned_kernels.linalg.factorisations import cholesky, qr
from tuned_kernels.linalg.general_eigenvalues import eig, eigvals
from tuned_kernels.linalg.least_squares import lstsq, pinv
from tuned_kernels.linalg.matrix_functions import logm, sqrtm
from tuned_kernels.linalg.schur_forms import qz, rsf2csf, schur
from tuned_kernels.linalg.singular_values import svd
from tuned_kernels.linalg.structured import solve_banded, solve_triangular

__all__ = [
    "cholesky",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "inv",
    "logm",
    "lstsq",
    "lu_factor",
    "matrix_exp",
    "pinv",
    "qr",
    "qz",
    "rsf2csf",
    "schur",
    "slogdet",
    "solve",
    "solve_banded",
    "solve_triangular",
    "sqrtm",
    "svd",
]
