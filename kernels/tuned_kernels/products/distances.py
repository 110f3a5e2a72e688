"""Distances between points, as products whose ring works on differences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.products.problem import ARITHMETIC, Product, Ring
from tuned_kernels.products.template import check_dtypes, contract, refusal
from tuned_kernels.products.variants import DIRECTLY, GEMV, REGISTERS, built_from
from tuned_kernels.rows import layer_norm, rms_norm
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, compound
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, require_tensor
from tuned_kernels.runtime.parsing import real
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.sources import instantiate
from tuned_kernels.scan.scaled import can_leave_range

_METRICS = ("sqeuclidean", "cosine", "correlation", "hamming", "jaccard")
_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


@dataclass(frozen=True, kw_only=True)
class _Rooted(Product):
    """A product over `Minkowski`, whose sink must see the operands. See `minkowski.cu`."""

    def sink(self, splits: int = 1) -> Argument:
        if splits > 1:
            return super().sink(splits)
        plain = Product.sink(replace(self, ring=Ring(ARITHMETIC, self.ring.value)))
        members = [self.ring.argument, *(each.operand(self.indexer) for each in self.sides), plain]
        return compound(instantiate("Rooted", *members), *members)


def _ring(op: str, p: float, metric: Any, dtype: torch.dtype, width: int) -> Ring:
    def distance(kind: str, parameter: float = 1) -> Ring:
        return Ring(f"Distance<Metric::{kind}, {{}}>", dtypes.accumulator(dtype), parameter)

    if metric is not None and metric not in _METRICS:
        raise ValueError(f"{op}: metric is {metric!r}, and must be one of {', '.join(_METRICS)}")
    if not p >= 0:
        raise RuntimeError(f"{op}: p is {p}, and must not be negative")
    if metric is not None and p != 2:
        raise TypeError(f"{op}: give p or metric, but not both")
    # No power leaves the range if p is below 1, nor does the square of a float16 or a float8.
    if metric is None and 1 < p < math.inf and (p != 2 or can_leave_range(dtype)):
        template = instantiate("Minkowski", p == 2, "{}")
        return Ring(template, dtypes.accumulator(dtype), p, takes_powers=p != 2)
    return {
        0: distance("unequal"),
        1: distance("manhattan"),
        2: distance("euclidean"),
        math.inf: Ring("Chebyshev<{}>", dtypes.accumulator(dtype)),
        "sqeuclidean": distance("squared"),
        # Between points of length √width, |u - v|² is 2 × width × (1 - cos).
        "cosine": distance("squared", 2 * width),
        "correlation": distance("squared", 2 * width),
        "hamming": distance("unequal", width),
        "jaccard": Ring("Jaccard<{}>", dtypes.accumulator(dtype), values_in_state=2),
    }.get(metric or p, distance("minkowski", p)._replace(takes_powers=True))


class _Distances(Op[Product]):
    """One operand stands for both, and gives a condensed result."""

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, (p, metric, dtype) = self.name, options
        points = [require_tensor(name, each) for each in operands]
        first, second, is_condensed = points[0], points[-1], len(points) == 1
        if any(len(each.shape) < 2 for each in points) or (is_condensed and len(first.shape) > 2):
            raise refusal(
                name,
                f"points are the rows of {'a matrix' if is_condensed else 'matrices'}",
                *points,
            )
        check_dtypes(name, dtypes.STORED_FLOATS, *points)
        ring = _ring(name, p, metric, first.dtype, first.shape[-1])
        kind = _Rooted if ring.template.startswith("Minkowski") else Product
        problem = contract(name, first, second, to, kind=kind, by_rows=True, dtype=dtype, ring=ring)
        if not is_condensed:
            return problem
        pairs = first.shape[0] * (first.shape[0] - 1) // 2
        output = replace(problem.output, shape=(pairs,), strides=(1,))
        return replace(problem, output=output, condensed=True)

    def __call__(self, points: tuple[Tensor, ...], p: Any, metric: Any) -> Tensor:
        p, dtype = real(self.name, "p", p), getattr(points[0], "dtype", None)
        if metric in ("cosine", "correlation") and all(_is_usable(each, dtype) for each in points):
            # Unlike 1 - u·v, the difference of unit vectors is accurate at small angles.
            norm = rms_norm if metric == "cosine" else layer_norm
            wide = (cast(x, torch.float32) if x.dtype.itemsize <= 2 else x for x in points)
            points = tuple(norm(x, x.shape[-1:], eps=0.0) for x in wide)
        return self.run(points, (p, metric, dtype))


def _is_usable(points: object, dtype: torch.dtype | None) -> bool:
    """If not, the op itself will say what is wrong."""
    if not isinstance(points, Tensor):
        return False
    return points.ndim >= 2 and points.dtype is dtype and dtype in dtypes.STORED_FLOATS


_OPTIONS = ("p", "metric", "dtype")
_VARIANTS = built_from("minkowski.cu", GEMV, REGISTERS, DIRECTLY)
_cdist = _Distances("cdist", operands=("x1", "x2"), options=_OPTIONS, variants=_VARIANTS)
_pdist = _Distances("pdist", operands=("input",), options=_OPTIONS, variants=_VARIANTS[1:])


@operation(gradient="distances.CDIST")
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = _COMPUTE_MODES[0],
    *,
    metric: str | None = None,
) -> Tensor:
    """The distance from each row of `x1` to each of `x2`, as `torch.cdist`.

    `metric` is SciPy's "sqeuclidean", "cosine", "correlation", "hamming" or "jaccard". Every
    `compute_mode` works on differences.
    """
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(
            f"cdist: compute_mode is {compute_mode!r}, and must be in {_COMPUTE_MODES}"
        )
    return _cdist((x1, x2), p, metric)


@operation(gradient="distances.PDIST")
def pdist(input: Tensor, p: float = 2.0, *, metric: str | None = None) -> Tensor:
    """`cdist(input, input)` above the diagonal, row after row, as `torch.pdist`."""
    return _pdist((input,), p, metric)
