"""Specs for the factorisations that end in a fixed number of steps, and for what they solve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from conformance.bounds import Answer, within
from conformance.comparison import compare, require
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid
from conformance.specs.linalg.matrices import (
    ANY_MATRIX,
    as_columns,
    check_orthogonal,
    check_solution,
    check_triangle,
    differentiable,
    far_from_one,
    having,
    identity,
    ill_conditioned,
    in_triangle,
    largest,
    lengths,
    linalg_spec,
    matrices,
    mostly_zeros,
    needing_pivots,
    on_plain_copies,
    rank_deficient,
    rectangle,
    rounding,
    row_sum_norm,
    second_is_zero,
    separated_and_definite,
    side,
    sides,
    well_conditioned,
    with_sides,
    with_spectrum,
)
from conformance.values import Fill, Values, normal


def _square(draw: Draw, kind: Values) -> Recipe:
    n = side(draw, "n")
    return matrices(draw, (n, n), kind)


def positive_definite(fill: Fill) -> Tensor:
    noise = fill.gaussian()
    return noise + noise.mH + (4 * math.sqrt(fill.width) + 12) * identity(noise)


def barely_definite(fill: Fill) -> Tensor:
    eps = torch.finfo(fill.dtype).eps
    return with_spectrum(fill, lambda places: eps ** (places / 2), hermitian=True)


def _cholesky_cases(draw: Draw) -> Arguments:
    kind, upper = draw.choice("values", (positive_definite, barely_definite)), draw.flag("upper")
    return call(_square(draw, in_triangle(kind, upper=upper)), upper=upper)


def _is_cholesky(got: Sequence[Tensor], slack: float, a: Tensor, upper: bool = False) -> None:
    check_triangle(got[0], "factor", upper=upper)
    factor, a = (got[0].mT, a.mT) if upper else (got[0], a)
    diagonal = factor.diagonal(0, -2, -1)
    require((diagonal == diagonal.abs()) & (diagonal != 0), diagonal, "> 0", name="diagonal")
    roots = a.diagonal(0, -2, -1).abs().sqrt()
    allowed = slack * roots[..., None] * roots[..., None, :]
    product = (factor @ factor.mH).tril()
    compare(product, a.tril(), allowed, name="product L·Lᴴ", rule="slack·√(aᵢᵢ·aⱼⱼ)")


linalg_spec(
    "cholesky",
    cases=_cholesky_cases,
    gradient_cases=lambda draw: call(
        differentiable(draw, kind=separated_and_definite), upper=draw.flag("upper")
    ),
    judge=having(_is_cholesky),
    usual=positive_definite,
    fails_on=second_is_zero,
    light=False,
)


def _lu_cases(draw: Draw) -> Arguments:
    size = rectangle(draw)
    return call(
        matrices(draw, size, draw.choice("values", (normal, ill_conditioned, far_from_one)))
    )


def _is_lu(got: Sequence[Tensor], slack: float, a: Tensor, pivot: bool = True) -> None:
    factors, pivots = got
    steps = torch.arange(pivots.shape[-1], device=a.device)
    last = a.shape[-2] if pivot else steps + 1
    require((pivots > steps) & (pivots <= last), pivots, "a row that is left", name="pivots")
    require(factors.isfinite(), factors, "a finite number", name="factors")
    swaps, lower, upper = torch.lu_unpack(factors, pivots)
    if pivot:  # A complex pivot is the largest by |re| + |im|.
        most = (math.sqrt(2) if a.is_complex() else 1) + slack
        require(lower.abs() <= most, lower, "no more than the pivot", name="factor L")
    allowed = slack * (lower.abs() @ upper.abs())
    compare(lower @ upper, swaps.mT @ a, allowed, name="product L·U", rule="slack·|L|·|U|")


linalg_spec(
    "lu_factor", cases=_lu_cases, judge=having(_is_lu), square=False, fails_on=second_is_zero
)


def _inv_cases(draw: Draw) -> Arguments:
    kinds = well_conditioned, needing_pivots, ill_conditioned
    return call(_square(draw, draw.choice("values", kinds)))


def _inv_allowance(answer: Answer, a: Tensor) -> Tensor:
    condition = row_sum_norm(a) * row_sum_norm(answer.exact)
    return 4 * (a.shape[-1] + 1) * answer.accumulator.eps * condition * row_sum_norm(answer.exact)


linalg_spec(
    "inv",
    cases=_inv_cases,
    judge=within(_inv_allowance, "4·(n + 1)·eps·cond·‖inverse‖"),
    usual=needing_pivots,
    fails_on=second_is_zero,
)


def _solve_cases(draw: Draw) -> Arguments:
    kinds = well_conditioned, needing_pivots, ill_conditioned, far_from_one
    return _system(draw, _square(draw, draw.choice("values", kinds)))


def _system(draw: Draw, a: Recipe) -> Arguments:
    left = not draw.flag("right", one_in=3)
    b = sides(draw, a, a.shape[-1], left=left)
    # A shape that could be a batch of vectors is taken for one.
    return call(a, b, left=left) if left or b.shape != a.shape[:-1] else call(a, b)


def _solves(got: Sequence[Tensor], slack: float, a: Tensor, b: Tensor, left: bool = True) -> None:
    (x,) = got
    a, x, b = (a, as_columns(a, b, x), as_columns(a, b, b)) if left else (a.mT, x.mT, b.mT)
    check_solution(x, a @ x, b, row_sum_norm(a), slack)


def _misfit(draw: Draw) -> tuple[Recipe, Recipe]:
    return draw.tensor("A", (3, 3)), draw.tensor("B", (4, 2))


linalg_spec(
    "solve",
    cases=_solve_cases,
    gradient_cases=lambda draw: _system(draw, differentiable(draw)),
    judge=having(_solves),
    usual=needing_pivots,
    build=with_sides,
    fails_on=second_is_zero,
    errors={"sides that do not fit": Invalid(lambda d: call(*_misfit(d)), RuntimeError, names="B")},
)


def near_identity(fill: Fill) -> Tensor:
    noise = fill.gaussian()
    return noise / (4 * math.sqrt(fill.width)) + identity(noise)


def _triangular_cases(draw: Draw) -> Arguments:
    upper, left, is_unit = draw.flag("upper"), not draw.flag("right"), draw.flag("unit", one_in=3)
    kind = near_identity if is_unit else draw.choice("values", (well_conditioned, near_identity))
    a = _square(draw, in_triangle(kind, upper=upper, diagonal=not is_unit))
    b = sides(draw, a, a.shape[-1], vectors=False, left=left)
    return call(a, b, upper=upper, left=left, unitriangular=is_unit)


def _solves_triangle(
    got: Sequence[Tensor],
    slack: float,
    a: Tensor,
    b: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> None:
    (x,), skip = got, int(unitriangular)
    a = (a.triu(skip) if upper else a.tril(-skip)) + skip * identity(a)
    first, second = (a, x) if left else (x, a)
    require(x.isfinite(), x, "a finite number")
    allowed = slack * (first.abs() @ second.abs())
    compare(first @ second, b.expand(x.shape), allowed, name="product", rule="slack·|A|·|X|")


linalg_spec(
    "solve_triangular",
    cases=_triangular_cases,
    gradient_cases=_triangular_cases,
    judge=having(_solves_triangle),
    usual=well_conditioned,
    build=lambda a, draw: replace(with_sides(a, draw), kwargs={"upper": False}),
    errors={
        "sides that do not fit": Invalid(
            lambda draw: call(*_misfit(draw), upper=True), RuntimeError, names="B"
        )
    },
)


def _determinant_cases(draw: Draw) -> Arguments:
    kinds = normal, needing_pivots, near_identity, ill_conditioned, rank_deficient, mostly_zeros
    return call(_square(draw, draw.choice("values", kinds)))


def _moved_singular_values(answer: Answer, a: Tensor) -> tuple[Tensor, Tensor]:
    """Their product is the determinant's size. Beside them is how far rounding may move each."""
    values = on_plain_copies(torch.linalg.svdvals)(a)
    return values, rounding(a.shape[-1], answer.dtype) * largest(values)


def _det_allowance(answer: Answer, a: Tensor) -> Tensor:
    values, moved = _moved_singular_values(answer, a)
    return (values + moved).prod(-1) - values.prod(-1) + answer.ulp


def _slogdet_allowance(answer: Answer, a: Tensor) -> Tensor:
    """Where the matrix may be singular, it is infinite."""
    values, moved = _moved_singular_values(answer, a)
    return 2 * answer.ulp - (-(moved / values).nan_to_num(1.0).clamp(max=1)).log1p().sum(-1)


_MOVED = "each singular value moved by slack·‖A‖"
linalg_spec(
    "det", cases=_determinant_cases, judge=within(_det_allowance, _MOVED), usual=near_identity
)
linalg_spec(
    "slogdet",
    cases=_determinant_cases,
    judge=within(_slogdet_allowance, _MOVED),
    usual=needing_pivots,
)


def _qr_cases(draw: Draw) -> Arguments:
    a = matrices(draw, rectangle(draw), draw.choice("values", ANY_MATRIX))
    return call(a, draw.choice("mode", ("reduced", "complete", "r")))


def _is_qr(got: Sequence[Tensor], slack: float, a: Tensor, mode: str = "reduced") -> None:
    q, r = got
    check_triangle(r, "factor R", upper=True)
    allowed = 2 * slack * lengths(a)
    if mode == "r":
        allowed = allowed * lengths(a).mT
        compare(r.mH @ r, a.mH @ a, allowed, name="product Rᴴ·R", rule="2·slack·‖aᵢ‖·‖aⱼ‖")
    else:
        check_orthogonal(q, 2 * slack, "Q")
        compare(q @ r, a, allowed, name="product Q·R", rule="2·slack·‖column‖")


linalg_spec("qr", cases=_qr_cases, judge=having(_is_qr), square=False)
