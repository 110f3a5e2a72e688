"""Specs for `add` and `where`, whose cases reach every path of the elementwise kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, within
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, by_bits, dense, huge_matrix
from conformance.specs.elementwise.cases import (
    FORMS,
    VALUES,
    binary_cases,
    is_not_finite,
    lead,
    mismatched,
    must_stay_in_range,
    operand,
    promoted,
)
from tuned_kernels.runtime.dtypes import NUMBERS


def _add_cases(draw: Draw) -> Arguments:
    arguments = binary_cases(draw)
    other = arguments.args[1]
    is_bool = other is True or getattr(other, "dtype", None) is torch.bool
    alphas: tuple[float, ...] = (1, 1, 1, 2, -3, *[0.5] * (draw.dtype.is_floating_point))
    alpha = draw.choice("alpha", (1,) if draw.dtype is torch.bool and is_bool else alphas)
    return arguments if alpha == 1 else call(*arguments.args, alpha=alpha)


SUM_RULE = "correctly rounded; with alpha, 1 ulp + eps·|product|"


def sum_allowance(answer: Answer, input: Any, other: Any, alpha: float = 1) -> Tensor:
    if alpha == 1 and not answer.dtype.is_complex:
        return answer.ulp / 2
    # The product may be fused with the addition, or rounded first as in `input + alpha * other`.
    product = abs(alpha * other) + torch.zeros_like(answer.exact).abs()
    limits = torch.finfo(answer.dtype)
    allowed = answer.ulp + limits.eps * product.nan_to_num(0.0, 0.0)
    # By its parts, as a modulus can overflow where neither part does.
    parts = other + 0j
    is_held = (abs(parts.real) <= limits.max) & (abs(parts.imag) <= limits.max)
    overflows = (product > limits.max) & is_held & (abs(alpha) > 1)
    if must_stay_in_range(answer):
        overflows = overflows & is_not_finite(answer, input)
    return allowed.masked_fill(overflows, torch.inf)


def _where_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", VALUES)
    form = draw.choice("condition form", (*["full"] * 3, *FORMS))
    dtype = draw.choice("condition dtype", (*[torch.bool] * 12, *NUMBERS * draw.extended))
    truths = values.normal if dtype is torch.bool else _zero_or_special
    condition = draw.tensor("condition", FORMS[form](shape), dtype, truths)
    both = [lead(draw, shape, kind), operand(draw, "other", shape, kind, NUMBERS)]
    return call(condition, *(reversed(both) if draw.flag("swapped", one_in=4) else both))


def _zero_or_special(fill: values.Fill) -> Tensor:
    return values.special(fill).masked_fill(fill.one_in(2), 0)


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    if condition.dtype is not torch.bool:
        condition = _same_layout(condition != 0, condition)  # The result's strides depend on it.
    return by_bits(lambda a, b: torch.where(condition, a, b), input, other)


def _same_layout(tensor: Tensor, like: Tensor) -> Tensor:
    distinct = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    twin = torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device=like.device)
    twin[distinct] = tensor[distinct]
    return twin


def _mask(draw: Draw, shape: Shape) -> Recipe:
    return draw.tensor("condition", shape, torch.bool, layout="contiguous")


def _out(draw: Draw, shape: Shape, dtype: torch.dtype, layout: str = "contiguous") -> Recipe:
    return draw.tensor("out", shape, dtype, layout=layout)


def _huge_add(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    row = draw.tensor("other", input.shape[1:], input.dtype, layout="offset")
    return Arguments((input, row), split=(input,))


def _huge_where(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input", "transposed")
    condition = _mask(draw, (HUGE_ROWS, input.shape[1]))
    return Arguments((condition, input, 3), split=(condition, input))


built_in(
    "add",
    reference=torch.add,
    cases=_add_cases,
    dtypes=NUMBERS,
    judge=promoted(within(sum_allowance, SUM_RULE)),
    out=True,
    errors={
        "shapes": mismatched("input", "other"),
        "not a number": Invalid(
            lambda draw: call(*dense(draw, input=(2,)), "1"), TypeError, names="other"
        ),
        "float alpha for integers": Invalid(
            lambda draw: call(draw.tensor("input", (2,), torch.int32), 1, alpha=0.5),
            RuntimeError,
            names="alpha",
        ),
        "out of a lower kind": Invalid(
            lambda draw: call(*dense(draw, input=(2,)), 0.5, out=_out(draw, (2,), torch.int32)),
            RuntimeError,
            names="out",
        ),
        "expanded out": Invalid(
            lambda draw: call(
                *dense(draw, input=(3, 2)), 1, out=_out(draw, (3, 2), draw.dtype, "expanded")
            ),
            RuntimeError,
            names="out",
        ),
    },
    huge={"misaligned row": _huge_add},
)

built_in(
    "where",
    reference=_where,
    baseline=torch.where,
    cases=_where_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    errors={
        "shapes": Invalid(
            lambda draw: call(_mask(draw, (2, 3)), *dense(draw, input=(4,), other=(2, 3))),
            RuntimeError,
            names="condition",
            mentions="3.*4",
        ),
        "number for condition": Invalid(
            lambda draw: call(True, *dense(draw, input=(2,), other=(2,))),
            TypeError,
            names="condition",
        ),
        "out of another dtype": Invalid(
            lambda draw: call(
                _mask(draw, (2,)),
                *dense(draw, input=(2,), other=(2,)),
                out=_out(draw, (2,), torch.complex32),
            ),
            RuntimeError,
            names="out",
        ),
    },
    huge={"transposed": _huge_where},
)
