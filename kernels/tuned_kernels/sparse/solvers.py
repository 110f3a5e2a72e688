"""`cg`, `bicgstab` and `gmres`: restarts around the runs of `krylov.py`, and preconditioners."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tuned_kernels import elementwise
from tuned_kernels.runtime.parsing import integer, real
from tuned_kernels.sparse import krylov
from tuned_kernels.sparse.entries import by_rows
from tuned_kernels.sparse.incomplete import cholesky_factor, lu_factors
from tuned_kernels.sparse.krylov import Operator, System
from tuned_kernels.sparse.matrix import Matrix, operation
from tuned_kernels.sparse.multiply import multiply_vector
from tuned_kernels.sparse.sampling import conjugated
from tuned_kernels.sparse.systems import check_right_side, square
from tuned_kernels.sparse.triangular import substitute

Preconditioner: TypeAlias = Literal["ilu0", "ic0"] | Operator | None
Method = Callable[[System, Tensor, float, int], tuple[Tensor, int]]
_SHRINKING = 2.0**-32


class Solution(NamedTuple):
    """`residual` is the length of `b - A @ x`, computed afresh, and decides `converged`."""

    x: Tensor
    converged: bool
    iterations: int
    residual: float


def _preconditioner(matrix: Matrix, M: Preconditioner) -> Operator:
    if M is None:
        return lambda vector: vector
    if callable(M):

        def checked(vector: Tensor) -> Tensor:
            check_right_side(matrix, "the result of M", result := M(vector), (1,))
            return result

        return checked
    if not isinstance(M, str) or M not in ("ilu0", "ic0"):
        given = repr(M) if isinstance(M, str) else f"a {type(M).__name__}"
        raise ValueError(
            f'{matrix.form.op}: M is {given}, and must be None, "ilu0", "ic0" or a function of a '
            "vector"
        )
    if M == "ilu0":
        lower, upper = lu_factors(matrix)
    else:
        lower = cholesky_factor(matrix)
        upper = by_rows(lower.transposed())
        upper = upper._replace(values=conjugated(upper.values))

    def solved(vector: Tensor) -> Tensor:
        halfway, _ = substitute(lower, vector, flags=(False, False))
        return substitute(upper, halfway, flags=(True, False))[0]

    return solved


def _not_negative(op: str, name: str, value: float) -> float:
    if not value >= 0:
        raise ValueError(f"{op}: {name} is {value}, and must be at least 0")
    return value


def _solve(
    op: str,
    method: Method,
    A: Tensor,
    b: Tensor,
    x0: Tensor | None,
    tolerances: tuple[float, float],
    maxiter: int | None,
    M: Preconditioner,
) -> Solution:
    matrix = square(op, A)
    check_right_side(matrix, "b", b, (1,))
    if x0 is not None:
        check_right_side(matrix, "x0", x0, (1,))
    rtol, atol = (
        _not_negative(op, name, real(op, name, value))
        for name, value in zip(("rtol", "atol"), tolerances, strict=True)
    )
    most = 10 * len(b) if maxiter is None else integer(op, "maxiter", maxiter)
    _not_negative(op, "maxiter", most)

    rows = by_rows(matrix)
    system = System(
        lambda vector: multiply_vector(rows, vector, b.dtype),
        _preconditioner(matrix, M),
        torch.finfo(b.dtype),
    )
    length = system.norm(b)
    if length <= system.limits.max * _SHRINKING:
        return _restarted(system, method, b, x0, max(rtol * length, atol), most)
    # The length of b, or a term of A @ x, may overflow where x does not.
    b, x0 = elementwise.mul(b, _SHRINKING), x0 if x0 is None else elementwise.mul(x0, _SHRINKING)
    goal = max(rtol * system.norm(b), atol * _SHRINKING)
    shrunk = _restarted(system, method, b, x0, goal, most)
    x = elementwise.div(shrunk.x, _SHRINKING)
    if not math.isfinite(system.norm(elementwise.mul(x, _SHRINKING))):
        return Solution(x, False, shrunk.iterations, math.inf)
    return shrunk._replace(x=x, residual=shrunk.residual / _SHRINKING)


def _restarted(
    system: System, method: Method, b: Tensor, x0: Tensor | None, goal: float, most: int
) -> Solution:
    """Each run solves for the true residual, which a method's own estimate drifts away from."""
    iterations, last = 0, math.inf
    x = krylov.zeros_like(b)
    if x0 is not None and system.norm(b):
        x = krylov.plus(x, 1, x0)
    while True:
        r = krylov.plus(b, -1, system.multiply(x))
        residual = system.norm(r)
        has_converged = residual <= goal and math.isfinite(residual)
        if has_converged or iterations >= most or not residual < min(last, system.limits.max):
            return Solution(x, has_converged, iterations, residual)
        # Below an epsilon of where it began, a run's own estimate says nothing.
        own_goal = max(goal / residual, system.limits.eps)
        step, taken = method(system, elementwise.div(r, residual), own_goal, most - iterations)
        x, iterations, last = krylov.plus(x, residual, step), iterations + taken, residual


@operation
def cg(
    A: Tensor,
    b: Tensor,
    x0: Tensor | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Preconditioner = None,
) -> Solution:
    """Solves `A @ x = b` by conjugate gradients, for a Hermitian positive definite A.

    It has converged when the residual's length is at most `max(rtol * ‖b‖, atol)`. It gives up
    after `maxiter` iterations, ten for each row by default, or when a restart gains nothing. `M` is
    "ic0", "ilu0", or a function that applies an approximate inverse of A to a vector.
    """
    return _solve("sparse.cg", krylov.conjugate_gradients, A, b, x0, (rtol, atol), maxiter, M)


@operation
def bicgstab(
    A: Tensor,
    b: Tensor,
    x0: Tensor | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Preconditioner = None,
) -> Solution:
    """As `cg`, but by BiCGSTAB, for any square A. An iteration takes two products."""
    method = krylov.stabilised_biconjugate_gradients
    return _solve("sparse.bicgstab", method, A, b, x0, (rtol, atol), maxiter, M)


@operation
def gmres(
    A: Tensor,
    b: Tensor,
    x0: Tensor | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int = 20,
    maxiter: int | None = None,
    M: Preconditioner = None,
) -> Solution:
    """As `cg`, but by GMRES, for any square A. It keeps up to `restart` vectors.

    An iteration is one product, and not one cycle as in SciPy.
    """
    if integer("sparse.gmres", "restart", restart) < 1:
        raise ValueError(f"sparse.gmres: restart is {restart}, and must be at least 1")

    def cycle(system: System, r: Tensor, goal: float, budget: int) -> tuple[Tensor, int]:
        return krylov.minimal_residual(system, r, goal, min(budget, restart, len(r)))

    return _solve("sparse.gmres", cycle, A, b, x0, (rtol, atol), maxiter, M)
