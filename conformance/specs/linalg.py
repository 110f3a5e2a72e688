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
from conformance.spec import Invalid, built_in
from conformance.specs.matrices import (
    ANY_MATRIX,
    DTYPES,
    LinAlgError,
    as_columns,
    check_orthogonal,
    check_solution,
    check_triangle,
    far_from_one,
    having,
    identity,
    ill_conditioned,
    in_triangle,
    is_vector,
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
    a, left = _square(draw, draw.choice("values", kinds)), not draw.flag("right", one_in=3)
    b = sides(draw, a, a.shape[-1], left=left)
    # A shape that could be a batch of vectors is taken for one.
    return call(a, b, left=left) if left or b.shape != a.shape[:-1] else call(a, b)


def _solves(got: Sequence[Tensor], slack: float, a: Tensor, b: Tensor, left: bool = True) -> None:
    (x,) = got
    if left:
        check_solution(a, as_columns(a, b, x), as_columns(a, b, b), slack)
    else:
        check_solution(a.mT, x.mT, b.mT, slack)


def _misfit(draw: Draw) -> tuple[Recipe, Recipe]:
    return draw.tensor("A", (3, 3)), draw.tensor("B", (4, 2))


linalg_spec(
    "solve",
    cases=_solve_cases,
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
    judge=having(_solves_triangle),
    usual=well_conditioned,
    build=lambda a, draw: replace(with_sides(a, draw), kwargs={"upper": False}),
    errors={
        "sides that do not fit": Invalid(
            lambda draw: call(*_misfit(draw), upper=True), RuntimeError, names="B"
        )
    },
)


def _unbanded(widths: Sequence[int], band: Tensor) -> Tensor:
    places = torch.arange(band.shape[-1], device=band.device)
    diagonal = widths[1] + places[:, None] - places
    held = diagonal.clamp(0, sum(widths))
    return band[..., held, places].masked_fill(diagonal != held, 0)


def _band(upper: int, *, dominant: bool) -> Values:
    """NaN stands in the corners that are no part of the matrix."""

    def band(fill: Fill) -> Tensor:
        values = fill.gaussian()
        diagonals, n = fill.shape[-2:]
        if dominant:
            values[..., upper, :] += 2 * diagonals + 4
        rows = fill.columns() + torch.arange(diagonals, device=values.device)[:, None] - upper
        return values.masked_fill((rows < 0) | (rows >= n), math.nan)

    band.__name__ = "a dominant band" if dominant else "a band needing pivots"
    return band


def _second_band_is_zero(fill: Fill) -> Tensor:
    band = _band(1, dominant=True)(fill)
    band[1] = 0
    return band


def _banded_cases(draw: Draw) -> Arguments:
    widths = (1,) if draw.flag("tridiagonal", one_in=3) else (1, 0, 2, 5, 40)
    lower, upper = (side(draw, name, widths) for name in ("lower", "upper"))
    n = side(draw, "n")
    # A lopsided random band is nearly singular.
    kind = _band(upper, dominant=lower != upper or not draw.flag("needing pivots"))
    band = matrices(draw, (lower + upper + 1, n), kind, name="ab")
    return call((lower, upper), band, sides(draw, band, n))


def _banded_call(draw: Draw, batch: int, n: int, width: int, kind: Values) -> Arguments:
    band = draw.tensor("ab", (batch, 2 * width + 1, n), values=kind, layout="contiguous")
    return call((width, width), band, draw.tensor("b", (batch, n, 4), layout="contiguous"))


def _solve_banded(l_and_u: Sequence[int], ab: Tensor, b: Tensor) -> Tensor:
    a = _unbanded(l_and_u, ab)
    x: Tensor = on_plain_copies(torch.linalg.solve)(a, b)
    return x.contiguous() if is_vector(a, b) else x


def _solves_band(
    got: Sequence[Tensor], slack: float, widths: Sequence[int], band: Tensor, b: Tensor
) -> None:
    _solves(got, slack, _unbanded(widths, band), b)


built_in(
    "linalg.solve_banded",
    reference=_solve_banded,
    cases=_banded_cases,
    dtypes=DTYPES,
    judge=having(_solves_band),
    out=True,
    light=True,
    errors={
        "too few diagonals": Invalid(
            lambda draw: call((2, 1), draw.tensor("ab", (3, 5)), draw.tensor("b", (5,))),
            ValueError,
            names="l_and_u",
        ),
        "one bad matrix": Invalid(
            lambda draw: _banded_call(draw, 2, 3, 1, _second_band_is_zero),
            LinAlgError,
            names="ab",
            mentions=r"(element|matrix) 1\b",
        ),
    },
    huge={"a wide band": lambda draw: _banded_call(draw, 2, 1500, 90, _band(90, dominant=False))},
    typical=lambda draw, rows, width: _banded_call(draw, rows // 8, width // 16, 1, normal),
)


def _determinant_cases(draw: Draw) -> Arguments:
    kinds = normal, needing_pivots, near_identity, ill_conditioned, rank_deficient, mostly_zeros
    return call(_square(draw, draw.choice("values", kinds)))


def _moved_singular_values(answer: Answer, a: Tensor) -> tuple[Tensor, Tensor]:
    """Their product is the determinant's size. Beside them is how far rounding may move each."""
    values = torch.linalg.svdvals(a)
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
