"""Specs for the reductions that describe a distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Answer, drift, growth, within
from conformance.draw import Draw
from conformance.spec import StrictGradient
from conformance.specs.common import RANGE_VALUES, ROW_VALUES, huge_by_rows
from conformance.specs.ranges import exponent_of, homogeneous, times_two_to
from conformance.specs.reduce.common import (
    Dims,
    as_results,
    as_rows,
    bad_dtype,
    over_dims,
    reduced_dims,
    reduction,
)
from conformance.specs.spread import Spread
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS

_INTEGERS = {"integers": bad_dtype(torch.int64)}


def _exponents(degree: int, input: Tensor, dim: Dims = None, *rest: Any, **others: Any) -> Any:
    """Of each row, and of a statistic that grows as the row's size to the power `degree`."""
    exponents = exponent_of(input, reduced_dims(input, dim))
    return exponents, degree * exponents


def _strict_gradient(statistic: Callable[..., Tensor], degree: int) -> StrictGradient:
    def reference(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """It has the statistic's gradient, which is found with each row brought near 1."""
        exponents, _ = _exponents(degree, input, *args, **kwargs)
        moderate = times_two_to(input.detach(), -exponents) + (input - input.detach())
        result = statistic(moderate, *args, **kwargs)
        return times_two_to(result, (degree - 1) * exponents.reshape(result.shape))

    return StrictGradient((*RANGE_VALUES, values.off_centre), reference)


def _correction(draw: Draw) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {
        "default": {},
        "none": {"correction": 0},
        "a fraction": {"correction": 2.5},
        "biased": {"unbiased": False},
    }
    return draw.choice("correction", options)


def _spread_allowance(answer: Answer, *args: Any, root: bool, **kwargs: Any) -> Tensor:
    rows, shape = as_rows(*args, **kwargs), answer.exact.shape
    spread = Spread.of(rows, answer.accumulator)
    correction = kwargs.get("correction")
    freedom = rows.shape[1] - (
        kwargs.get("unbiased") is not False if correction is None else correction
    )
    error = (spread.variance_error * rows.shape[1] / max(freedom, 1e-9)).reshape(shape)
    if root:
        error = torch.minimum(error.sqrt(), error / answer.exact)
    return answer.ulp + error.nan_to_num(0.0, 0.0)


for _name, _degree in (("var", 2), ("std", 1)):
    reduction(
        _name,
        _INTEGERS,
        reference=getattr(torch, _name),
        cases=over_dims(ROW_VALUES, _correction, ours=RANGE_VALUES),
        dtypes=(*FLOATS, *COMPLEX),
        judge=homogeneous(
            partial(_spread_allowance, root=_name == "std"),
            "1 ulp + the bound of a sum of squares, about a mean that is itself a sum",
            partial(_exponents, _degree),
        ),
        strict_gradient=_strict_gradient(getattr(torch, _name), _degree),
        huge={"rows": huge_by_rows(-1)} if _name == "var" else {},
    )


def _logsumexp_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    count = as_rows(*args, **kwargs).shape[1]
    epsilons = growth(count) + drift(count) + 4 * math.log(count + 1)
    return answer.ulp + epsilons * answer.accumulator.eps


def _logsumexp(input: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    return torch.logsumexp(input, dim, keepdim).contiguous()


def _logsumexp_below_top(
    input: Tensor, dim: int | tuple[int, ...], keepdim: bool = False
) -> Tensor:
    """It has the same gradient. PyTorch makes that from the result, which a large top swamps."""
    top = input.detach().amax(dim, keepdim=True) if input.numel() else 0
    return torch.logsumexp(input - top, dim, keepdim)


reduction(
    "logsumexp",
    reference=_logsumexp,
    cases=over_dims(
        (*ROW_VALUES, values.masked, values.near_limit), ours=RANGE_VALUES, needs_dim=True
    ),
    judge=within(_logsumexp_allowance, "1 ulp + (4 + 2√n + n/2 + 4·ln n)·eps"),
    strict_gradient=StrictGradient(
        (values.off_centre, values.large, values.near_top), _logsumexp_below_top
    ),
    baseline=torch.logsumexp,
)


def _standardised(rows: Tensor) -> Tensor:
    """Measured from a row's first element, a constant row is exactly zero, and so gives NaN."""
    shifted = rows.double() - rows[:, :1]
    centred = shifted - shifted.mean(1, keepdim=True)
    return centred / centred.square().mean(1, keepdim=True).sqrt()


def _skew(input: Tensor, dim: Dims = None, keepdim: bool = False, *, bias: bool = True) -> Tensor:
    z = _standardised(as_rows(input, dim))
    n, skew = z.shape[1], (z**3).mean(1)
    if not bias and n > 2:
        skew = skew * math.sqrt(n * (n - 1)) / (n - 2)
    return as_results(skew, input, dim, keepdim).to(input.dtype)


def _kurtosis(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    fisher: bool = True,
    bias: bool = True,
) -> Tensor:
    z = _standardised(as_rows(input, dim))
    n, excess = z.shape[1], (z**4).mean(1) - 3
    if not bias and n > 3:
        excess = ((n + 1) * excess + 6) * (n - 1) / ((n - 2) * (n - 3))
    return as_results(excess if fisher else excess + 3, input, dim, keepdim).to(input.dtype)


def _shape_allowance(answer: Answer, *args: Any, order: int, **kwargs: Any) -> Tensor:
    rows = as_rows(*args, **kwargs)
    spread = Spread.of(rows, answer.accumulator)
    relative = order * spread.variance_error / spread.variance
    size = (_standardised(rows).abs() ** order).mean(1, keepdim=True)
    corrected = 1 if kwargs.get("bias", True) else 1 + 30 / max(rows.shape[1], 4)
    return answer.ulp + (corrected * relative * size).nan_to_num(0.0).reshape(answer.exact.shape)


def _switched_off(names: tuple[str, ...], draw: Draw) -> dict[str, bool]:
    return {name: False for name in names if draw.flag(f"no {name}", one_in=3)}


for _name, _reference, _flags in (
    ("skew", _skew, ("bias",)),
    ("kurtosis", _kurtosis, ("bias", "fisher")),
):
    reduction(
        _name,
        _INTEGERS,
        reference=_reference,
        cases=over_dims(
            (*ROW_VALUES, values.normal), partial(_switched_off, _flags), ours=RANGE_VALUES
        ),
        judge=homogeneous(
            partial(_shape_allowance, order=2 + len(_flags)),
            "1 ulp + k·mean|z|^k times the relative bound of the variance",
            partial(_exponents, 0),
        ),
        strict_gradient=_strict_gradient(_reference, 0),
    )
