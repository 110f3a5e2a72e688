"""Specs for a model's linear layers."""

from __future__ import annotations

from dataclasses import replace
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
_BATCH_FORMS = ("batches", "matrix by batch", "broadcast batches")
_ACTIVATIONS = ("gelu", "relu", "silu", "sigmoid", "tanh")
_STEEPEST_SLOPE = 1.13  # That of GELU.
# Hopper adds float8 products in 14 bits, and so many of them before they move to a float.
_FLOAT8_EPS, _FLOAT8_RUN = 2.0**-13, 128


def _layer(draw: Draw, input: str = "x") -> tuple[Operands, Recipe | None]:
    """Our fused layers also take a weight for each matrix of a batch."""
    forms = (*_FORMS, *_BATCH_FORMS) if draw.extended and input == "x" else _FORMS
    drawn = operands(draw, (input, "weight"), forms, by_rows=True)
    if draw.flag("no bias", one_in=4):
        return drawn, None
    shape = drawn.second.shape[:-1]
    is_shared = len(shape) == 1 or draw.flag("one bias for all")
    return drawn, draw.tensor("bias", shape[-1:] if is_shared else shape, values=drawn.values)


def _with_bias(product: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
    if bias is None:
        return product
    is_batch = weight.ndim > 2 and bias.ndim == weight.ndim - 1 and product.ndim >= weight.ndim
    return product + (bias[..., None, :] if is_batch else bias)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias) if weight.ndim < 3 else _with_bias(x @ weight.mT, bias, weight)


def _activated(x: Tensor, activation: str | None) -> Tensor:
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return x if activation is None else getattr(F, activation)(x)


_linear = on_dense(_affine)


def _linear_cases(draw: Draw) -> Arguments:
    (input, weight, _), bias = _layer(draw, "input")
    return call(input, weight, bias)


_SUMMED = within(lambda answer, x, *rest, **named: product_error(answer, x.shape[-1] + 2), SUM_RULE)

built_in(
    "linear",
    reference=on_dense(F.linear),
    cases=_linear_cases,
    dtypes=(*REALS, *COMPLEX),
    judge=_SUMMED,
    errors={"shapes": mismatch(("input", "weight"), (2, 3), (5, 4))},
    baseline=F.linear,
    light=True,
)


def _mixed_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    result = F.linear(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide))
    return result.to(torch.promote_types(x.dtype, dtype or x.dtype))


def _mixed_linear_cases(draw: Draw) -> Arguments:
    x, weight, kind = operands(draw, ("x", "weight"), _FORMS, by_rows=True)
    dtype = torch.float32 if draw.flag("wide result") else None
    if draw.flag("no bias", one_in=4):
        return call(x, weight, None, dtype)
    of_bias = torch.float32 if draw.flag("wide bias") else x.dtype
    return call(x, weight, draw.tensor("bias", weight.shape[:1], of_bias, kind), dtype)


built_in(
    "mixed_linear",
    reference=on_dense(_mixed_linear),
    cases=_mixed_linear_cases,
    dtypes=(torch.bfloat16, torch.float16),
    judge=within(
        lambda answer, x, *_, **__: product_error(answer, x.shape[-1] + 2, "ieee"), SUM_RULE
    ),
    errors={"shapes": mismatch(("x", "weight"), (2, 3), (5, 4))},
    light=True,
)


def _linear_act_cases(draw: Draw) -> Arguments:
    (x, weight, _), bias = _layer(draw)
    kinds = (*_ACTIVATIONS, "gelu_tanh", None) if draw.extended else _ACTIVATIONS
    return call(x, weight, bias, draw.choice("activation", kinds))


def _linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = "gelu"
) -> Tensor:
    return _activated(_linear(x, weight, bias), activation)


def _linear_act_allowance(
    answer: Answer,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = "gelu",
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
    baseline=lambda x, weight, bias=None, activation="gelu": _activated(
        _affine(x, weight, bias), activation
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
    batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    shape = (*batch, *x.shape[-2:-1], weight.shape[-2])
    return call(x, weight, draw.tensor("residual", shape, values=kind), bias)


built_in(
    "linear_residual",
    reference=lambda x, weight, residual, bias=None: (
        _linear(x, weight, bias) + residual
    ).contiguous(),
    cases=_linear_residual_cases,
    judge=_SUMMED,
    baseline=lambda x, weight, residual, bias=None: _affine(x, weight, bias) + residual,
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
    forms = (
        ("matrices", "matrices", "batch by matrix", *_BATCH_FORMS)
        if draw.extended
        else ("matrices",)
    )
    a, b, kind = operands(draw, "ab", forms, dtype=draw.choice("b dtype", FLOAT8))
    if draw.choice("b by columns", (True, True, False)):  # As a weight is, and the GPU prefers.
        b = replace(b, strides=layouts.LAYOUTS["transposed"].arrange(b.shape).strides, offset=0)
    is_by_row, n = draw.flag("a scale for each row"), b.shape[-1]
    is_by_matrix = len(a.shape) + len(b.shape) > 4 and draw.flag("a scale for each matrix")
    scales = []
    for name, side, by_row in (("scale_a", a, (a.shape[-2], 1)), ("scale_b", b, (1, n))):
        shape = by_row if is_by_row else (1, 1) if is_by_matrix else ()
        batch = side.shape[:-2] if is_by_matrix else ()
        scales.append(draw.tensor(name, (*batch, *shape), torch.float32, kind))
    dtype = draw.choice("out_dtype", (torch.bfloat16, torch.float16, torch.float32))
    batch = b.shape[:-2] if is_by_matrix else ()
    bias = draw.tensor("bias", (*batch, n), dtype, kind) if draw.flag("bias") else None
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
    return _with_bias(product, bias, b).to(out_dtype or usual).contiguous()


def _scaled_mm_by_torch(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """PyTorch has no float8 product of batches."""
    if a.ndim == b.ndim == 2:
        return compat.scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
    product = a.bfloat16() @ b.bfloat16() * (scale_a * scale_b)
    return _with_bias(product, bias, b).to(out_dtype)


def _scaled_mm_allowance(answer: Answer, a: Tensor, *rest: Any, **named: Any) -> Tensor:
    terms, limits = a.shape[-1] + 2, answer.accumulator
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
    baseline=_scaled_mm_by_torch,
    light=True,
)
