"""The spec of banded systems. Its reference and its judge never make the matrix dense."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor

from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.linalg.matrices import (
    DTYPES,
    LinAlgError,
    as_columns,
    check_solution,
    having,
    largest,
    matrices,
    on_plain_copies,
    side,
    sides,
)
from conformance.values import Fill, Values, normal

_LARGEST_DENSE_SIDE = 2048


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


def _like_the_matrix(band: Tensor) -> Tensor:
    """Its first column's shape, which is all that tells a batch of vectors from a matrix."""
    return band[..., :1, :].mT


def _solve_banded(l_and_u: Sequence[int], ab: Tensor, b: Tensor) -> Tensor:
    (lower, upper), columns = l_and_u, as_columns(_like_the_matrix(ab), b, b)
    batch = torch.broadcast_shapes(ab.shape[:-2], columns.shape[:-2])
    # LAPACK wants rows above the band, for what pivoting moves there.
    bands = torch.nn.functional.pad(ab, (0, 0, lower, 0)).expand(*batch, -1, -1).numpy()
    given = columns.expand(*batch, -1, -1).numpy()
    x = b.new_empty(*batch, *columns.shape[:-3:-1]).mT
    solve, solved = get_lapack_funcs("gbsv", (bands,)), x.numpy()
    for each in np.ndindex(*batch) if x.numel() else ():
        _, _, solved[each], zero_pivot = solve(lower, upper, bands[each], given[each])
        if zero_pivot:
            raise LinAlgError(f"matrix {each} is singular")
    return x if columns is b else x[..., 0].contiguous()


def _solve_densely(l_and_u: Sequence[int], ab: Tensor, b: Tensor) -> Tensor:
    """What a user of PyTorch would write."""
    if ab.shape[-1] > _LARGEST_DENSE_SIDE:
        raise NotImplementedError("nobody would make so long a band dense")
    x: Tensor = torch.linalg.solve(_unbanded(l_and_u, ab), b)
    return x


def _band_times(upper: int, band: Tensor, x: Tensor) -> Tensor:
    n = band.shape[-1]
    product = x.new_zeros(*torch.broadcast_shapes(band.shape[:-2], x.shape[:-2]), *x.shape[-2:])
    for below, diagonal in enumerate(band.unbind(-2), -upper):
        if (length := n - abs(below)) > 0:
            terms = (diagonal[..., None] * x).narrow(-2, max(-below, 0), length)
            product.narrow(-2, max(below, 0), length).add_(terms)
    return product


def _solves_band(
    got: Sequence[Tensor], slack: float, widths: Sequence[int], band: Tensor, b: Tensor
) -> None:
    matrix, upper = _like_the_matrix(band), widths[1]
    x, b = as_columns(matrix, b, got[0]), as_columns(matrix, b, b)
    row_sums = _band_times(upper, band.abs(), matrix.real.new_ones(matrix.shape))
    check_solution(x, _band_times(upper, band, x), b, largest(row_sums, -2), slack)


built_in(
    "linalg.solve_banded",
    reference=on_plain_copies(_solve_banded),
    baseline=_solve_densely,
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
