"""Specs for sparse triangular solves, incomplete factors and iterative solvers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import matrices, values
from conformance.bounds import Answer, Inputs, Verify, output_name, unit_of, within
from conformance.comparison import Wrong, compare, require
from conformance.draw import Draw
from conformance.recipes import Arguments, Assembled, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import some_values
from conformance.specs.sparse import cases as cases
from conformance.specs.sparse.reference import (
    array,
    dense,
    index_dtype_of,
    ones_at,
    scipy_sparse,
    summed_up,
    to_scipy,
    to_torch,
    values_at,
)
from conformance.values import Values
from tuned_kernels.runtime import sparsity

_SOLVED = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_SOME = (torch.float32, torch.complex128)
_SIDES = (7, 1, 2, 31, 33, 130, 300, 0)


def _system(
    draw: Draw, *, hermitian: bool = False, sides: Sequence[int] = _SIDES
) -> tuple[Assembled, int]:
    side = cases.side(draw, "side", sides)
    pattern = cases.pattern(draw, "A", (side, side), symmetric=True)
    return cases.filled(draw, "A", pattern, matrices.dominant(pattern, hermitian=hermitian)), side


def _fill(A: Assembled, **others: object) -> Mapping[str, Values]:
    """Random values at random places would make a singular matrix."""
    assert A.entry is not None
    pattern = matrices.symmetric_like(A.entry)
    solvable = matrices.matrix("A", pattern, matrices.dominant(pattern, hermitian=True))
    return {part.name: part.values for part in solvable.parts[:-1]}


def _typical(draw: Draw, rows: int, width: int, *, vector: str = "", **options: Any) -> Arguments:
    side = rows * width // 256
    vectors = [draw.tensor(vector, (side,))] if vector else []
    return call(cases.typical(draw, "A", side, side, 5), *vectors, **options)


def _errors(
    using: Callable[[Draw, Assembled], Arguments], *, has_pivots: bool = True
) -> dict[str, Invalid]:
    def pivot(*indices: Sequence[int], entries: Sequence[float]) -> Invalid:
        return Invalid(
            lambda draw: using(draw, cases.listed(draw, "A", "csr", *indices, entries=entries)),
            torch.linalg.LinAlgError,  # type: ignore[attr-defined]
            names="A",
            mentions="row 1",
        )

    oblong = Invalid(
        lambda draw: using(draw, cases.matrix(draw, "A", (3, 4))), RuntimeError, names="A"
    )
    pivots = {
        "zero pivot": pivot((0, 1, 2, 3), (0, 1, 2), entries=(4, 0, 0)),
        "missing pivot": pivot((0, 1, 2, 3), (0, 0, 2), entries=(4, 1, 4)),
    }
    return {
        **cases.bad_matrices("A", using),
        "not square": oblong,
        **(pivots if has_pivots else {}),
    }


def _triangle(matrix: Any, upper: bool, unit: bool = False) -> Any:
    sparse = scipy_sparse()
    part = sparse.triu(matrix, int(unit)) if upper else sparse.tril(matrix, -int(unit))
    return summed_up(part + sparse.eye_array(matrix.shape[0]) if unit else part)


def _substituted(triangle: Any, given: Any, upper: bool) -> Any:
    if not given.size:
        return given
    triangle.indices, triangle.indptr = (
        x.astype(numpy.intc) for x in (triangle.indices, triangle.indptr)
    )
    return scipy_sparse().linalg.spsolve_triangular(triangle, given, lower=not upper)


def _solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, unitriangular: bool = False, check_errors: bool = True
) -> Tensor:
    solution = _substituted(_triangle(to_scipy(A), upper, unitriangular), array(B), upper)
    return dense(solution, B.dtype, B.device)


def _dense_solve_triangular(
    A: Tensor, B: Tensor, *, check_errors: bool = True, **flags: bool
) -> Tensor:
    sides = B if B.ndim == 2 else B[:, None]
    return torch.linalg.solve_triangular(A, sides, **flags).view_as(B)


def _substitution_allowance(
    answer: Answer, A: Tensor, B: Tensor, *, upper: bool, unitriangular: bool = False, **_: bool
) -> Tensor:
    """Each row is solved with a small residual, and the comparison matrix spreads those."""
    sparse, stored = scipy_sparse(), to_scipy(sparsity.with_values(A, torch.abs))
    sizes = _triangle(stored, upper, unitriangular)
    epsilons = (ones_at(stored).sum(1) + 8) * answer.accumulator.eps
    residuals = sparse.diags_array(epsilons) @ (sizes @ array(answer.exact.abs()))
    pivots = abs(_triangle(to_scipy(A), upper, unitriangular).diagonal())
    comparison = summed_up(sparse.diags_array(pivots + sizes.diagonal()) - sizes)
    spread = dense(_substituted(comparison, residuals, upper), torch.float64, B.device)
    return spread + answer.accumulator.tiny


def _triangular_cases(draw: Draw) -> Arguments:
    A, side = _system(draw)
    width = draw.choice("right sides", ((), (), (1,), (3,), (0,)))
    kind = draw.choice("values", (values.normal, values.spike))
    B = draw.tensor("B", (side, *width), values=kind, along=0, lead=draw.layout != "far")
    return call(A, B, upper=draw.flag("upper"), unitriangular=draw.flag("unitriangular", one_in=3))


built_in(
    "sparse.solve_triangular",
    reference=_solve_triangular,
    dense_reference=_dense_solve_triangular,
    cases=_triangular_cases,
    dtypes=_SOLVED,
    judge=within(_substitution_allowance, "M(A)⁻¹·(n + 8)·eps·|A|·|X|"),
    errors=_errors(lambda draw, A: call(A, draw.tensor("B", (3,)), upper=False)),
    fill=_fill,
    typical=partial(_typical, vector="B", upper=False),
    light=True,
)


def _incomplete_lu(matrix: Any) -> tuple[Any, Any]:
    """SciPy's own has a threshold and fills in. These are Chow and Patel's fixed-point sweeps."""
    matrix = summed_up(matrix)
    rows, columns = matrix.tocoo().coords
    both = matrix._with_data(matrix.data * (rows <= columns))
    for _ in range(200):
        lower, upper = _triangle(both, False, unit=True), _triangle(both, True)
        change = matrix.data - values_at(lower @ upper, matrix)
        both.data += change / numpy.where(rows > columns, upper.diagonal()[columns], 1)
        if abs(change).max(initial=0) <= 1e-15 * abs(matrix.data).max(initial=0):
            break
    unit = both._with_data(numpy.where(rows == columns, 1, both.data))
    return _triangle(unit, False), _triangle(both, True)


def _as_csr(factor: Any, A: Tensor) -> Tensor:
    return to_torch(factor, torch.sparse_csr, A.dtype, index_dtype_of(A), A.device)


def _ilu0(A: Tensor) -> tuple[Tensor, ...]:
    return tuple(_as_csr(each, A) for each in _incomplete_lu(to_scipy(A)))


def _ic0(A: Tensor) -> Tensor:
    """Of a Hermitian matrix, U is the diagonal times the adjoint of L."""
    lower, upper = _incomplete_lu(to_scipy(A))
    return _as_csr(lower._with_data(lower.data * upper.diagonal().real[lower.indices] ** 0.5), A)


def _multiplies_back(inputs: Inputs) -> Verify:
    """The patterns are exact, and on that of A the factors' product is A."""
    (A,), expected = (*inputs.args, *inputs.kwargs.values()), inputs.native
    matrix, stored = summed_up(to_scipy(A)), to_scipy(sparsity.with_values(A, torch.abs))
    steps = ones_at(stored).sum(1)[matrix.tocoo().coords[0]] + 8
    as_tensor = partial(dense, dtype=torch.complex128, device=torch.device("cpu"))

    def verify(got: Sequence[Tensor]) -> None:
        for number, pair in enumerate(zip(got, expected, strict=True)):
            if number % 3 < 2:
                compare(*pair, name=output_name(number, len(got)))
            else:
                require(pair[0].isfinite(), pair[0], "a finite number", name="factors")
        lower, *others = (
            to_scipy(sparsity.assemble(torch.sparse_csr, A.shape, *got[first : first + 3]))
            for first in range(0, len(got), 3)
        )
        upper = others[0] if others else lower.T.conj()
        if not (
            lower.diagonal() == 1 if others else lower.diagonal() == abs(lower.diagonal())
        ).all():
            raise Wrong("values", f"the diagonal of L is not {'ones' if others else 'positive'}")
        sizes = values_at(abs(lower) @ abs(upper) + stored, matrix)
        allowed = as_tensor(steps * torch.finfo(A.dtype).eps * sizes).real
        product, rule = as_tensor(values_at(lower @ upper, matrix)), "(n + 8)·eps·(|L|·|U| + |A|)"
        compare(product, as_tensor(matrix.data), allowed, name="factors' product", rule=rule)

    return verify


for _name, _reference in (("ilu0", _ilu0), ("ic0", _ic0)):
    built_in(
        f"sparse.{_name}",
        reference=_reference,
        cases=partial(lambda name, draw: call(_system(draw, hermitian=name == "ic0")[0]), _name),
        dtypes=_SOME,
        judge=_multiplies_back,
        errors=_errors(lambda draw, A: call(A)),
        fill=_fill,
        typical=_typical,
        light=True,
    )


def _iterated(
    name: str, A: Tensor, b: Tensor, x0: Tensor | None = None, *, M: object = None, **options: Any
) -> tuple[Tensor, bool, int, float]:
    """With no preconditioner, whatever `M` is. "legacy" makes GMRES count each product."""
    matrix, given, steps = to_scipy(A).tocsr(), array(b), list[object]()
    start = None if x0 is None else array(x0)
    x = given * 0 if start is None or not given.any() else start
    if len(b) and options.get("maxiter") != 0:
        counting = {"callback_type": "legacy"} if name == "gmres" else {}
        solve = getattr(scipy_sparse().linalg, name)
        # SciPy's tests for a breakdown are absolute, so it gets a system of ordinary size.
        unit = float(unit_of(b))
        scaled = {**options, "atol": options.get("atol", 0.0) / unit, **counting}
        x = unit * solve(matrix, given / unit, x / unit, callback=steps.append, **scaled)[0]
    residual = float(numpy.linalg.norm(given - matrix @ x))
    return dense(x, b.dtype, b.device), residual <= _goal(given, **options), len(steps), residual


def _goal(given: Any, rtol: float = 1e-5, atol: float = 0.0, **_: object) -> float:
    return max(rtol * float(numpy.linalg.norm(given)), atol)


def _solves(inputs: Inputs) -> Verify:
    """What is reported is true of the x returned, and SciPy does not do much better."""
    (A, b, *_), options = inputs.args, inputs.kwargs
    matrix, given, eps = to_scipy(A), array(b), torch.finfo(b.dtype).eps
    stored, goal = to_scipy(sparsity.with_values(A, torch.abs)), _goal(given, **options)
    *_, their_iterations, their_residual = inputs.results
    limit = math.inf if options.get("maxiter") is None else options["maxiter"]

    def verify(got: Sequence[Tensor]) -> None:
        x, (converged, iterations, reported) = array(got[0]), (each.item() for each in got[1:])
        residual = numpy.linalg.norm(given - matrix @ x)
        noise = eps * numpy.linalg.norm(
            (ones_at(stored).sum(1) + 8) * (stored @ abs(x) + abs(given))
        )
        noise += eps * math.sqrt(len(x)) * residual
        is_close = iterations == limit and residual <= 2 * their_residual + noise
        if not abs(reported - residual) <= noise < math.inf:
            complaint = f"the residual is {residual:.6g}, and not the {reported:.6g} reported"
        elif converged != (reported <= goal) and abs(reported - goal) > noise:
            complaint = f"converged is {converged} at {reported:.6g}, with a goal of {goal:.6g}"
        elif not (converged or is_close):
            complaint = f"it stopped at {residual:.6g}, where SciPy reaches {their_residual:.6g}"
        elif not 0 <= iterations <= min(limit, 1.25 * their_iterations + 2):
            complaint = f"it took {iterations} iterations, and SciPy {their_iterations}"
        else:
            return
        raise Wrong("values", complaint)

    return verify


def vast(fill: values.Fill) -> Tensor:
    """In single precision their squares overflow, and so may their length."""
    return fill.gaussian() * 4e37


def minute(fill: values.Fill) -> Tensor:
    return fill.gaussian() * 1e-25


def _solver_cases(name: str, draw: Draw) -> Arguments:
    M = draw.choice("M", (None, None, "ic0" if name == "cg" else "ilu0"))
    A, side = _system(draw, hermitian=name == "cg", sides=(7, 1, 2, 33, 70, 0))
    usual = values.normal, values.spike, values.large, values.listed(0)
    kind = some_values(draw, usual, (vast, minute))
    vectors = [draw.tensor("b", (side,), values=kind, lead=draw.layout != "far")]
    vectors += (
        [draw.tensor("x0", (side,))]
        if draw.flag("x0", one_in=4) and kind not in (values.spike, minute)
        else []
    )
    options: dict[str, Any] = {"rtol": draw.choice("rtol", (1e-2, 1e-3)), "M": M}
    if draw.flag("runs out", one_in=4):
        options["maxiter"] = draw.choice("maxiter", (1, 0, 2))
    if name == "gmres" and draw.flag("restarts"):
        options["restart"] = 2
    return call(A, *vectors, **options)


for _name in ("cg", "bicgstab", "gmres"):
    built_in(
        f"sparse.{_name}",
        reference=partial(_iterated, _name),
        cases=partial(_solver_cases, _name),
        dtypes=_SOME,
        judge=_solves,
        errors={
            **_errors(lambda draw, A: call(A, draw.tensor("b", (3,))), has_pivots=False),
            "length": Invalid(
                lambda draw: call(cases.valid(draw, "A"), draw.tensor("b", (4,))),
                RuntimeError,
                names="b",
            ),
        },
        fill=_fill,
        typical=partial(_typical, vector="b", rtol=1e-3),
        light=True,
    )
