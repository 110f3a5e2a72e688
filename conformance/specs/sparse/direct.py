"""Specs for sparse LU and QR, which are judged by their backward error."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance import matrices, values
from conformance.bounds import Inputs, Verify
from conformance.comparison import Wrong
from conformance.draw import Draw
from conformance.recipes import Arguments, Assembled, call
from conformance.spec import Invalid, built_in
from conformance.specs.sparse import cases as cases
from conformance.specs.sparse.reference import array, dense, scipy_sparse, summed_up, to_scipy
from conformance.values import Values
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime import sparsity

# The largest can have a row that is stretched, and has fronts of several panels.
_SIDES = (7, 1, 2, 17, 33, 70, 0)
_SOME, _OTHERS = (torch.float32, torch.complex128), (torch.float32, torch.float64)
_SINGULAR = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def _on_host(A: Tensor) -> Any:
    return summed_up(to_scipy(A))


def _solved(matrix: Any, given: Any) -> Any:
    """By SuperLU. For a least-squares or a shortest solution, it factors the augmented system."""
    sparse, (rows, columns) = scipy_sparse(), matrix.shape
    if not (given.size and columns):
        return numpy.zeros((columns, *given.shape[1:]), given.dtype)
    if rows == columns:
        return sparse.linalg.splu(matrix.tocsc()).solve(given)
    tall, zeros = matrix if rows > columns else matrix.conj().T, given[:1].repeat(columns, 0) * 0
    whole = sparse.block_array([[sparse.eye_array(tall.shape[0]), tall], [tall.conj().T, None]])
    if rows > columns:
        return _solved(whole, numpy.concatenate((given, zeros)))[rows:]
    return _solved(whole, numpy.concatenate((zeros, given)))[:columns]


def _solve(A: Tensor, B: Tensor, *, rtol: float | None = None) -> Tensor:
    return dense(_solved(_on_host(A), array(B)), B.dtype, B.device)


def _dense_lstsq(A: Tensor, B: Tensor, *, rtol: float | None = None) -> Tensor:
    """Reflectors spread their rounding along a whole column, and so must these steps."""
    with compat.disable_current_modes():
        generator = torch.Generator().manual_seed(0)
        mixing = torch.linalg.qr(
            torch.randn([max(A.shape)] * 2, generator=generator, dtype=A.dtype)
        ).Q
    if len(A) < A.shape[1]:
        return mixing @ (torch.linalg.pinv(A @ mixing) @ B)
    return torch.linalg.pinv(mixing @ A) @ (mixing @ B)


def _errors_of(matrix: Any, size: float, given: Any, x: Any) -> dict[str, Any]:
    """What must vanish in each column, over its size for a relative change of 1 in A and B."""
    length, (rows, columns) = partial(numpy.linalg.norm, axis=0), matrix.shape
    residual, scale = given - matrix @ x, size * length(x) + length(given)
    if rows > columns:
        return {"Aᴴ(B - AX)": (length(matrix.conj().T @ residual), size * scale)}
    errors = {"B - AX": (length(residual), scale)}
    if rows < columns:
        weights = _solved(matrix.conj().T, x)
        stray = length(x - matrix.conj().T @ weights)
        errors["the part of X that A maps to zero"] = stray, size * length(weights)
    return errors


def _require(name: str, errors: Mapping[str, Any], A: Tensor) -> None:
    epsilons = 8 + 2 * math.sqrt(max(A.shape))
    for what, (error, scale) in errors.items():
        allowed = epsilons * torch.finfo(A.dtype).eps * scale
        # The scale grows with the result, so an infinite result would allow itself any error.
        if not (is_right := numpy.atleast_1d((error <= allowed) & numpy.isfinite(scale))).all():
            at = is_right.argmin()
            raise Wrong(
                "values",
                f"in column {at} of the {name}, {what} has length {error.flat[at]:.3g}, and may "
                f"have {allowed.flat[at]:.3g} (a backward error of (8 + 2√n)·eps)",
            )


def _size(A: Tensor) -> float:
    """No less than the 2-norm, of A and of its entries before they add up."""
    sizes = to_scipy(sparsity.with_values(A, torch.abs))
    return math.sqrt(sizes.sum(0).max(initial=0) * sizes.sum(1).max(initial=0))


def _solves(inputs: Inputs) -> Verify:
    A, B = inputs.args
    errors = partial(_errors_of, _on_host(A), _size(A), array(B))
    return lambda got: _require("result", errors(array(got[0])), A)


def _probe(A: Tensor, rows: int) -> Tensor:
    """A right-hand side for factors, the same in every precision."""
    with compat.disable_current_modes():
        numbers = torch.arange(rows, device=A.device)
        real, imaginary = numbers * 5 % 7 - 2.5, numbers % 3
        return (real + 1j * imaginary if A.is_complex() else real).to(A.dtype)


def _used(factors: Any, A: Tensor, **options: Any) -> Tensor:
    """End to end: a solve with the adjoint, a solve with A, and for QR a product with the factors.

    Only the first has a gradient, as torch would be the one to add up several.
    """
    rows, columns = (_probe(A, each) for each in A.shape)
    results = [factors.solve(columns, "H")]
    with torch.no_grad():
        results.append(factors.solve(rows))
        if hasattr(factors, "apply_q"):
            ordered = kernels.index_select(columns, 0, factors.permutation)
            results.append(factors.apply_q(kernels.sparse.spmv(factors.R, ordered)))
    return kernels.cat(results)


def _uses(has_product: bool, A: Tensor, **options: Any) -> Tensor:
    matrix, (rows, columns) = _on_host(A), (array(_probe(A, each)) for each in A.shape)
    results = _solved(matrix.conj().T, columns), _solved(matrix, rows), matrix @ columns
    return dense(numpy.concatenate(results[: 2 + has_product]), A.dtype, A.device)


def _dense_uses(has_product: bool, A: Tensor, **options: Any) -> Tensor:
    (rows, columns), fixed = (_probe(A, each) for each in A.shape), A.detach()
    solve = _dense_lstsq if has_product else torch.linalg.solve
    results = solve(A.mH, columns), solve(fixed, rows), fixed @ columns
    return torch.cat(results[: 2 + has_product])


def _factors(inputs: Inputs) -> Verify:
    (A,), length = inputs.args, numpy.linalg.norm
    matrix, size = _on_host(A), _size(A)
    rows, columns = (array(_probe(A, each)) for each in A.shape)

    def verify(got: Sequence[Tensor]) -> None:
        adjoint, plain, product = numpy.split(array(got[0]), numpy.cumsum(A.shape))
        _require("solve with Aᴴ", _errors_of(matrix.conj().T, size, columns, adjoint), A)
        _require("solve", _errors_of(matrix, size, rows, plain), A)
        if len(product):
            error = length(product - matrix @ columns), size * length(columns)
            _require("product", {"(QR - A)X": error}, A)

    return verify


def _matrix(draw: Draw, form: str, *, is_conditioned: bool) -> tuple[Assembled, int]:
    """It has full rank. Its diagonal is mostly missing, so a solver must pivot."""
    rows = columns = cases.side(draw, "side", _SIDES)
    if form != "square":
        rows += cases.side(draw, "excess", (3, 0, 1, 20, 130))
    if form == "any" and draw.flag("wide", one_in=3):
        rows, columns = columns, rows
    pattern = cases.pattern(draw, "A", (rows, columns), full_rank=True)
    kinds = [matrices.dominant_along(pattern, cases.transversal), values.normal]
    kind = draw.choice("A values", kinds[: 1 if is_conditioned else 2])
    return cases.filled(draw, "A", pattern, kind), rows


def _factor_cases(form: str, is_conditioned: bool, draw: Draw) -> Arguments:
    return call(_matrix(draw, form, is_conditioned=is_conditioned)[0])


def _solve_cases(form: str, is_conditioned: bool, draw: Draw) -> Arguments:
    A, rows = _matrix(draw, form, is_conditioned=is_conditioned)
    width = draw.choice("right sides", ((), (1,), (3,), (10,), (0,)))
    kind = draw.choice("values", (values.normal, values.spike))
    return call(
        A, draw.tensor("B", (rows, *width), values=kind, along=0, lead=draw.layout != "far")
    )


def _fill(A: Assembled, **others: object) -> Mapping[str, Values]:
    """Random places would fill in far more than a real problem's do."""
    assert A.entry is not None
    pattern = matrices.mesh_like(A.entry)
    dominant = matrices.dominant_along(pattern, lambda short, long: short)
    return {x.name: x.values for x in matrices.matrix("A", pattern, dominant).parts[:-1]}


def _typical(form: str, has_sides: bool, draw: Draw, rows: int, width: int) -> Arguments:
    side = rows * width // 512
    height = side if form == "square" else 2 * side
    sides = [draw.tensor("B", (height,))] if has_sides else []
    return call(cases.typical(draw, "A", height, side, 5), *sides)


def _errors(form: str, has_sides: bool) -> dict[str, Invalid]:
    def using(draw: Draw, A: Assembled, rows: int = 3) -> Arguments:
        return call(A, draw.tensor("B", (rows,))) if has_sides else call(A)

    def singular(columns: Sequence[int], entries: Sequence[float], cause: str) -> Invalid:
        def arguments(draw: Draw) -> Arguments:
            return using(
                draw, cases.listed(draw, "A", "csr", (0, 2, 4, 5), columns, entries=entries)
            )

        return Invalid(arguments, _SINGULAR, names="A", mentions=cause)

    errors = {
        **cases.bad_matrices("A", using),
        "singular pattern": singular((0, 1, 0, 1, 1), (1, 2, 3, 4, 5), "pattern.*column 2"),
        "singular values": singular((0, 1, 0, 1, 2), (1, 2, 2, 4, 5), "column [01]"),
    }
    if form != "any":
        errors["wide"] = Invalid(
            lambda draw: using(draw, cases.matrix(draw, "A", (3, 4))), RuntimeError, names="A"
        )
    if has_sides:
        errors["length"] = Invalid(
            lambda draw: using(draw, cases.valid(draw, "A"), 4), RuntimeError, names="B"
        )
    return errors


# QR refuses a matrix that is nearly rank-deficient, as one of random values may be.
for _name, _form in (("splu", "square"), ("qr", "tall")):
    built_in(
        f"sparse.{_name}",
        reference=partial(_uses, _name == "qr"),
        dense_reference=partial(_dense_uses, _name == "qr"),
        used=_used,
        cases=partial(_factor_cases, _form, _name == "qr"),
        gradient_cases=partial(_factor_cases, _form, True),
        dtypes=_SOME,
        judge=_factors,
        errors=_errors(_form, False),
        fill=_fill,
        typical=partial(_typical, _form, False),
        light=True,
    )

for _name, _form, _dtypes in (("spsolve", "square", _OTHERS), ("lstsq", "any", _SOME)):
    built_in(
        f"sparse.{_name}",
        reference=_solve,
        dense_reference=_dense_lstsq if _name == "lstsq" else torch.linalg.solve,
        cases=partial(_solve_cases, _form, _name == "lstsq"),
        gradient_cases=partial(_solve_cases, _form, True),
        dtypes=_dtypes,
        judge=_solves,
        errors=_errors(_form, True),
        fill=_fill,
        typical=partial(_typical, _form, True),
        light=True,
    )
