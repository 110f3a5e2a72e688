"""Specs for distances between points."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth, unit_of, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, StrictGradient, built_in
from conformance.specs.common import EVERY_DTYPE, RANGE_VALUES, by_bits, dense, some_values
from conformance.specs.products.common import MOST_TERMS, mismatch
from conformance.specs.spread import Spread
from tuned_kernels.runtime.dtypes import FLOATS

_POWERS = (2.0, 1.0, 0.0, math.inf, 3.0, 0.5)
_OUR_POWERS = (2.0, 16.0, 40.0)
_METRICS = ("sqeuclidean", "cosine", "correlation", "hamming", "jaccard")
# Points far from the origin are near-equal, and |u|² + |v|² - 2u·v loses all their digits.
_VALUES = (values.normal, values.small_integers, values.off_centre, values.spike, values.some_nan)
_RULE = "2 ulp + the relative bound of a sum, and for an angle that of its unit vectors"


def _measure(draw: Draw) -> dict[str, Any]:
    ours = (*_METRICS, *_OUR_POWERS) if draw.extended else ()
    measure = draw.choice("measure", (*_POWERS, *ours))
    return {"metric" if isinstance(measure, str) else "p": measure}


def _points(draw: Draw, name: str, batch: tuple[int, ...], *, lead: bool) -> Recipe:
    width = draw.size("width", (16, 1, 3, 8, 33, 128, 600, 0), least=0, most=600)
    count = shapes.size_within(
        draw, f"{name} points", (20, 1, 2, 7, 65, 130, 0), width * 3, least=0
    )
    return draw.tensor(
        name,
        (*batch, count, width),
        values=some_values(draw, _VALUES, (values.tiny, *RANGE_VALUES)),
        lead=lead,
    )


def _cdist_cases(draw: Draw) -> Arguments:
    first, second = draw.choice(
        "batches", {"none": ((), ()), "alike": ((2,), (2,)), "broadcast": ((2, 1), (2,))}
    )
    return call(
        _points(draw, "x1", first, lead=True),
        _points(draw, "x2", second, lead=False),
        **_measure(draw),
    )


def _unit(points: Tensor, metric: str) -> Tensor:
    points = points / unit_of(points, -1)
    if metric == "correlation":
        shifted = points - points[..., :1]
        points = shifted - shifted.mean(-1, keepdim=True)
    return points / points.square().sum(-1, keepdim=True).sqrt()


def _length(differences: Tensor, p: float) -> Tensor:
    """The powers of float64 differences may leave its range, unless p is below 1."""
    if p <= 1:
        return torch.linalg.vector_norm(differences, p, dim=-1)
    largest = differences.detach().abs().amax(-1, keepdim=True)
    largest = largest.where(largest.isfinite() & (largest > 0), 1)
    return torch.linalg.vector_norm(differences / largest, p, dim=-1) * largest[..., 0]


def _cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "", *, metric: str | None = None
) -> Tensor:
    u, v, width = x1.double(), x2.double(), x1.shape[-1]
    if metric in ("cosine", "correlation"):
        u, v = _unit(u, metric), _unit(v, metric)
    if u.shape[-2] > 1 and u.numel() * v.shape[-2] > MOST_TERMS:
        halves = (_cdist(half, x2, p, metric=metric) for half in x1.chunk(2, -2))
        return torch.cat(list(halves), -2)
    u, v = u[..., :, None, :], v[..., None, :, :]
    if metric == "jaccard":
        found = ((u != 0) ^ (v != 0)).sum(-1).double() / ((u != 0) | (v != 0)).sum(-1).clamp(min=1)
    elif metric == "hamming" or p == 0:
        found = (u != v).sum(-1).double() / (width if metric else 1)
    elif metric:
        found = (u - v).square().sum(-1) / (1 if metric == "sqeuclidean" else 2 if width else 0)
    else:
        found = _length(u - v, p if width else 1)
    return found.to(x1.dtype).contiguous()


def _unit_error(points: Tensor, metric: str, limits: torch.finfo) -> Tensor:
    error = torch.full_like(
        points[..., :1], (growth(points.shape[-1]) + drift(points.shape[-1])) * limits.eps
    )
    if metric == "correlation":
        spread = Spread.of(points / unit_of(points, -1), limits)
        error = error + spread.mean_error / spread.variance.sqrt()
    return error.nan_to_num(0.0, 0.0).amax() if error.numel() else error.sum()


def _allowance(
    answer: Answer, *points: Tensor, p: float = 2.0, metric: str | None = None, **others: Any
) -> Tensor:
    exact, limits, width = (
        answer.exact.nan_to_num(0.0, 0.0),
        answer.accumulator,
        points[0].shape[-1],
    )
    epsilons: Any = growth(width) + drift(width)
    if p not in (0, 1, 2, math.inf):
        epsilons = epsilons / min(p, 1) + exact.log().abs().nan_to_num(0.0, 0.0)
    # A square that is subnormal has an error that does not shrink with it.
    least = limits.tiny if metric == "sqeuclidean" else 0
    allowed: Tensor = 2 * answer.ulp + epsilons * limits.eps * (exact + least)
    if metric in ("cosine", "correlation"):
        moved = sum(_unit_error(each, metric, limits) for each in (points[0], points[-1]))
        allowed = allowed + moved * ((2 * exact).sqrt() + moved)
    return allowed


def far_from_one(fill: values.Fill) -> Tensor:
    """Their squares leave the dtype's range, above it or below, and their distances do not."""
    reach = torch.finfo(fill.dtype).max ** 0.6
    is_vast = replace(fill, shape=(1,) * len(fill.shape)).one_in(2)
    return fill.gaussian().double() * reach ** (2 * is_vast.double() - 1)


_GRADIENT = StrictGradient((far_from_one, values.tiny))

built_in(
    "cdist",
    strict_gradient=_GRADIENT,
    reference=_cdist,
    cases=_cdist_cases,
    dtypes=FLOATS,
    judge=within(_allowance, _RULE),
    errors={"widths": mismatch(("x1", "x2"), (2, 3), (2, 4))},
    baseline=torch.cdist,
    typical=lambda draw, rows, width: call(*dense(draw, x1=(rows, 64), x2=(width // 2, 64))),
    light=True,
)


def _condensed(matrix: Tensor) -> Tensor:
    return matrix[tuple(torch.triu_indices(len(matrix), len(matrix), 1, device=matrix.device))]


built_in(
    "pdist",
    strict_gradient=_GRADIENT,
    reference=lambda input, p=2.0, metric=None: _condensed(_cdist(input, input, p, metric=metric)),
    cases=lambda draw: call(_points(draw, "input", (), lead=True), **_measure(draw)),
    judge=within(_allowance, _RULE),
    errors={
        "p": Invalid(lambda draw: call(draw.tensor("input", (3, 4)), -1), RuntimeError, names="p")
    },
    baseline=torch.pdist,
    typical=lambda draw, rows, width: call(*dense(draw, input=(width // 2, 64))),
    light=True,
)


def _squareform(input: Tensor) -> Tensor:
    if input.ndim == 2:
        return _condensed(input)
    side = next(n for n in range(1, len(input) + 3) if n * (n - 1) // 2 == len(input))
    rows, columns = torch.triu_indices(side, side, 1, device=input.device)
    matrix = input.new_zeros(side, side)
    matrix[rows, columns] = matrix[columns, rows] = input
    return matrix


def symmetric(fill: values.Fill) -> Tensor:
    return by_bits(lambda each: _squareform(_condensed(each)), values.special(fill).to(fill.dtype))


def _squareform_cases(draw: Draw) -> Arguments:
    side = draw.size("side", (5, 1, 2, 17, 130), most=300)
    shape = (side, side) if draw.flag("matrix") else (math.comb(side, 2),)
    if not draw.extended or len(shape) == 1:
        return call(draw.tensor("input", shape, values=values.special, lead=True))
    # An expanded matrix repeats a row, and so is not symmetric.
    checks = draw.layout != "expanded" and not draw.flag("unchecked", one_in=3)
    kind = symmetric if checks else values.special
    return call(draw.tensor("input", shape, values=kind, lead=True), checks=checks)


built_in(
    "squareform",
    reference=lambda input, checks=True: by_bits(_squareform, input),
    fill=lambda input, **options: {"input": symmetric} if len(input.shape) == 2 else {},
    cases=_squareform_cases,
    dtypes=EVERY_DTYPE,
    typical=lambda draw, rows, width: call(*dense(draw, input=(math.comb(width, 2),))),
    errors={
        "length": Invalid(lambda draw: call(draw.tensor("input", (4,))), ValueError, names="input")
    },
    light=True,
)
