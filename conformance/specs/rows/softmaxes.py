"""Specs for `softmax` and `log_softmax`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import StrictGradient, built_in
from conformance.specs.common import (
    ROW_VALUES,
    after_cast,
    another_dtype,
    bad_dim,
    huge_by_rows,
    some_values,
)
from conformance.specs.reduce.common import bad_dtype
from tuned_kernels.runtime.dtypes import FLOATS

_ERRORS = {"dim": bad_dim(), "integers": bad_dtype(torch.int64, 1, error=NotImplementedError)}
_STRICT = StrictGradient((values.off_centre, values.large, values.near_top))


def _cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw)
    kind = some_values(draw, (*ROW_VALUES, values.masked), (values.near_top, values.at_any_scale))
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    return call(input, dim, **another_dtype(draw, FLOATS))


def softmax_error(answer: Answer, input: Tensor, dim: int) -> Tensor:
    """An error of one part in the exponent's argument is one of |argument| parts in its value."""
    if not input.numel():
        return input
    below_maximum = (input.amax(dim, keepdim=True) - input).nan_to_num(0.0, 0.0)
    width = shapes.size_at(tuple(input.shape), dim)
    return ((growth(width) + drift(width)) / 2 + below_maximum) * (2 * answer.accumulator.eps)


def _softmax_allowance(answer: Answer, input: Tensor, dim: int, **options: Any) -> Tensor:
    relative = softmax_error(answer, input, dim) * answer.exact.nan_to_num(0.0)
    # Fast exponentials flush subnormals.
    return 2 * answer.ulp + relative + answer.accumulator.tiny


def _log_softmax_allowance(answer: Answer, input: Tensor, dim: int, **options: Any) -> Tensor:
    return 2 * answer.ulp + softmax_error(answer, input, dim)


built_in(
    "softmax",
    reference=torch.softmax,
    cases=_cases,
    judge=after_cast(
        within(_softmax_allowance, "2 ulp + (4 + 2√n + n/2 + 2·|x - max|)·eps·|result|")
    ),
    out=True,
    errors=_ERRORS,
    strict_gradient=_STRICT,
    huge={"rows": huge_by_rows(-1)},
)
built_in(
    "log_softmax",
    reference=torch.log_softmax,
    cases=_cases,
    judge=after_cast(within(_log_softmax_allowance, "2 ulp + (4 + 2√n + n/2 + 2·|x - max|)·eps")),
    out=True,
    errors=_ERRORS,
    strict_gradient=_STRICT,
    light=True,
)
