"""Specs for ops that normalise each row by a statistic of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import bad_dim, huge_by_rows, huge_matrix

_ROW_VALUES = (
    *(values.normal, values.ones, values.spike, values.large, values.off_centre),
    *(values.some_nan, values.some_infinite),
)


def _softmax_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw)
    kind = draw.choice("values", (*_ROW_VALUES, values.masked))
    return call(draw.tensor("input", shape, values=kind, along=dim, lead=True), dim)


def _softmax_allowance(answer: Answer, input: Tensor, dim: int) -> Tensor:
    if not input.numel():
        return answer.ulp
    # An error of one part in the exponent's argument is an error of |argument| parts in its value.
    below_maximum = (input.amax(dim, keepdim=True) - input).nan_to_num(0.0, 0.0)
    width = shapes.size_at(tuple(input.shape), dim)
    epsilons = growth(width) + drift(width) + 2 * below_maximum
    relative = epsilons * answer.accumulator.eps * answer.exact.nan_to_num(0.0)
    # Fast exponentials flush subnormals.
    return 2 * answer.ulp + relative + answer.accumulator.tiny


built_in(
    "softmax",
    reference=torch.softmax,
    cases=_softmax_cases,
    judge=within(_softmax_allowance, "2 ulp + (4 + 2√n + n/2 + 2·|x - max|)·eps·|result|"),
    errors={"dim": bad_dim()},
    huge={"rows": huge_by_rows(-1)},
)


def _rms_norm_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw, shapes.RANKS[:-1])
    count = draw.choice("normalized dims", (*[1] * 5, *[2] * (len(shape) > 1)))
    kind = draw.choice("values", (*_ROW_VALUES, values.tiny))
    input = draw.tensor("input", shape, values=kind, lead=True)
    weight = None if draw.flag("no weight", one_in=5) else draw.tensor("weight", shape[-count:])
    return call(input, shape[-count:], weight, draw.choice("eps", (1e-6, 1e-5, 1e-2)))


def _rms_norm_allowance(
    answer: Answer,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float,
) -> Tensor:
    width = math.prod(normalized_shape)
    relative = (growth(width) + drift(width)) * answer.accumulator.eps
    # Many models round the normalised value before they weight it, perhaps to a subnormal.
    limits = torch.finfo(answer.dtype)
    underflow = limits.tiny * limits.eps * (1.0 if weight is None else weight.abs())
    return 2 * answer.ulp + relative * answer.exact.abs().nan_to_num(0.0) + underflow


def _huge_rms_norm(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    weight = draw.tensor("weight", input.shape[1:], input.dtype, layout="contiguous")
    return Arguments((input, input.shape[1:], weight, 1e-6), split=(input,))


built_in(
    "rms_norm",
    reference=torch.nn.functional.rms_norm,
    cases=_rms_norm_cases,
    judge=within(_rms_norm_allowance, "2 ulp + (4 + 2√n + n/2)·eps·|result|"),
    errors={
        "normalized_shape": Invalid(
            lambda draw: call(draw.tensor("input", (3, 4), lead=True), (5,), None, 1e-6),
            RuntimeError,
            names="normalized_shape",
            mentions="5",
        ),
    },
    huge={"rows": _huge_rms_norm},
)
