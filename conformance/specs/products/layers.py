"""Specs for a model's linear layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import layouts, values
from conformance.bounds import SUM_RULE, Answer, Inputs, drift, growth, sum_error, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.products.common import Operands, mismatch, on_dense, operands, product_error
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.dtypes import COMPLEX, FLOAT8, REALS

_FORMS = ("matrices", "matrices", "batch by matrix", "vector by matrix")
_STEEPEST_SLOPE = 1.13  # That of GELU.
# Hopper adds float8 products in 14 bits, and so many of them before they move to a float.
_FLOAT8_EPS, _FLOAT8_RUN = 2.0**-13, 128


def _layer(draw: Draw, input: str = "x") -> tuple[Operands, Recipe | None]:
    drawn = operands(draw, (input, "weight"), _FORMS, by_rows=True)
    if draw.flag("no bias", one_in=4):
        return drawn, None
    return drawn, draw.tensor("bias", drawn.second.shape[:1], values=drawn.values)


_linear = on_dense(F.linear)


def _linear_cases(draw: Draw) -> Arguments:
    (input, weight, _), bias = _layer(draw, "input")
    return call(input, weight, bias)


_SUMMED = within(lambda answer, x, *rest, **named: product_error(answer, x.shape[-1] + 2), SUM_RULE)

built_in(
    "linear",
    reference=_linear,
    cases=_linear_cases,
    dtypes=(*REALS, *COMPLEX),
    judge=_SUMMED,
    errors={"shapes": mismatch(("input", "weight"), (2, 3), (5, 4))},
    baseline=F.linear,
    light=True,
)


def _linear_act_cases(draw: Draw) -> Arguments:
    (x, weight, _), bias = _layer(draw)
    return call(
        x, weight, bias, draw.choice("activation", ("gelu", "relu", "silu", "sigmoid", "tanh"))
    )


def _linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "gelu"
) -> Tensor:
    activated: Tensor = getattr(F, activation)(_linear(x, weight, bias))
    return activated


def _linear_act_allowance(
    answer: Answer, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "gelu"
) -> Tensor:
    inputs, limits = Inputs(_linear, (x, weight, bias), {}), answer.accumulator
    wide = torch.promote_types(answer.dtype, torch.float32)
    before = Answer(inputs.native[0], wide, inputs, 0)
    moved = product_error(before, x.shape[-1] + 1, None if wide is answer.dtype else "ieee")
    return (
        4 * answer.ulp + _STEEPEST_SLOPE * moved + limits.eps * before.exact.abs().nan_to_num(0.0)
    )


built_in(
    "linear_act",
    reference=_linear_act,
    cases=_linear_act_cases,
    judge=within(_linear_act_allowance, "4 ulp + eps·|x| + 1.13 × the bound of the sum x"),
    baseline=lambda x, weight, bias=None, activation="gelu": getattr(F, activation)(
        F.linear(x, weight, bias)
    ),
    errors={
        "activation": Invalid(
            lambda draw: call(
                draw.tensor("x", (2, 2)), draw.tensor("weight", (2, 2)), None, "mish"
            ),
            ValueError,
            names="activation",
        )
    },
)


def _linear_residual_cases(draw: Draw) -> Arguments:
    (x, weight, kind), bias = _layer(draw)
    return call(
        x, weight, draw.tensor("residual", (*x.shape[:-1], weight.shape[0]), values=kind), bias
    )


built_in(
    "linear_residual",
    reference=lambda x, weight, residual, bias=None: (
        _linear(x, weight, bias) + residual
    ).contiguous(),
    cases=_linear_residual_cases,
    judge=_SUMMED,
    baseline=lambda x, weight, residual, bias=None: F.linear(x, weight, bias) + residual,
    errors={
        "residual": Invalid(
            lambda draw: call(
                *map(draw.tensor, ("x", "weight", "residual"), ((2, 3), (4, 3), (2, 3)))
            ),
            RuntimeError,
            names="residual",
        )
    },
    light=True,
)


def _scaled_mm_cases(draw: Draw) -> Arguments:
    a, b, kind = operands(draw, "ab", ["matrices"], dtype=draw.choice("b dtype", FLOAT8))
    if draw.choice("b by columns", (True, True, False)):  # As a weight is, and the GPU prefers.
        b = replace(b, strides=layouts.dense(b.shape, (1, 0)).strides, offset=0)
    is_by_row, (m, n) = draw.flag("a scale for each row"), (a.shape[0], b.shape[1])
    scales = (
        draw.tensor(name, shape if is_by_row else (), torch.float32, kind)
        for name, shape in (("scale_a", (m, 1)), ("scale_b", (1, n)))
    )
    dtype = draw.choice("out_dtype", (torch.bfloat16, torch.float16, torch.float32))
    bias = draw.tensor("bias", (n,), dtype, kind) if draw.flag("bias") else None
    return call(a, b, *scales, bias, dtype)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    product = a.double() @ b.double() * scale_a.double() * scale_b.double()
    usual = torch.float64 if a.dtype is torch.float64 else torch.bfloat16
    return (product if bias is None else product + bias).to(out_dtype or usual).contiguous()


def _scaled_mm_allowance(answer: Answer, a: Tensor, *rest: Any, **named: Any) -> Tensor:
    terms, limits = a.shape[1] + 2, answer.accumulator
    rough = growth(min(terms, _FLOAT8_RUN)) * _FLOAT8_EPS / limits.eps
    return sum_error(answer, growth(terms) + rough, limits, drift(terms))


built_in(
    "scaled_mm",
    reference=_scaled_mm,
    cases=_scaled_mm_cases,
    dtypes=FLOAT8,
    judge=within(_scaled_mm_allowance, f"{SUM_RULE}, with runs of 128 terms in 14 bits"),
    errors={
        "scale": Invalid(
            lambda draw: call(
                *map(draw.tensor, "ab", ((2, 3), (3, 2))),
                *(
                    draw.tensor(name, (2,), torch.float32, values.ones)
                    for name in ("scale_a", "scale_b")
                ),
            ),
            RuntimeError,
            names="scale_a",
        )
    },
    baseline=partial(compat.scaled_mm, out_dtype=torch.bfloat16),
    light=True,
)
