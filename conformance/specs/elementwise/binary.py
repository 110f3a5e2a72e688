"""Specs for arithmetic, comparisons and choices between operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, ulps, within
from conformance.comparison import bits
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, dense
from conformance.specs.elementwise.add_and_where import SUM_RULE, sum_allowance
from conformance.specs.elementwise.cases import (
    ANY_NUMBER,
    FORMS,
    NO_KERNEL,
    binary_cases,
    function_error,
    is_extreme,
    lead,
    mismatched,
    operand,
    promoted,
    rounding_error,
    scattered,
    unsupported,
)
from tuned_kernels.runtime.dtypes import COMPLEX, NUMBERS, REALS

_ORDERED = (*REALS, torch.bool)
_WITH_TIES = (values.normal, values.special, values.small_integers)
_SHAPES = {"shapes": mismatched("input", "other")}
_NO_COMPLEX = {**_SHAPES, "complex": unsupported(torch.complex64, "input", "other")}
_tensor_pair = partial(binary_cases, numbers={})


def _binary(name: str, **fields: Any) -> None:
    usual = {"reference": getattr(torch, name), "errors": _SHAPES, "out": True, "light": True}
    built_in(name, **{**usual, **fields})


def _difference_cases(draw: Draw) -> Arguments:
    arguments = binary_cases(draw, {name: n for name, n in ANY_NUMBER.items() if n is not True})
    alpha = draw.choice("alpha", (1, 1, 2, -3, *[0.5] * draw.dtype.is_floating_point))
    return arguments if alpha == 1 else call(*arguments.args, alpha=alpha)


def _reversed_allowance(answer: Answer, input: Any, other: Any, alpha: float = 1) -> Tensor:
    return sum_allowance(answer, other, input, alpha)


for _name, _allowance in (("sub", sum_allowance), ("rsub", _reversed_allowance)):
    _binary(
        _name,
        cases=_difference_cases,
        dtypes=(*REALS, *COMPLEX),
        judge=promoted(within(_allowance, SUM_RULE)),
        errors={
            **_SHAPES,
            "bool": Invalid(
                lambda draw: call(*dense(draw, torch.bool, input=(2,)), 1),
                RuntimeError,
                names="input",
            ),
        },
    )


def product_allowance(answer: Answer, *factors: Any) -> Tensor:
    """A part of a complex product is a sum, so its error goes by the whole's magnitude."""
    if not answer.dtype.is_complex:
        return rounding_error(answer)
    return (4 * answer.ulp).masked_fill(is_extreme(answer, *factors), torch.inf)


def quotient_allowance(answer: Answer, *operands: Any, rounding_mode: str | None = None) -> Tensor:
    """A division by a number may be a multiplication by its reciprocal."""
    if not answer.dtype.is_complex:
        return function_error(answer, 2)
    return (8 * answer.ulp).masked_fill(is_extreme(answer, *operands), torch.inf)


def _small_divisors(fill: values.Fill) -> Tensor:
    return fill.among(torch.tensor([1, 2, 3, 7, *[-2, -3] * fill.dtype.is_signed]))


def _div_cases(draw: Draw) -> Arguments:
    modes = (None, "floor", "trunc") if draw.dtype in REALS else (None,)
    if (mode := draw.choice("rounding_mode", modes)) is None:
        return binary_cases(draw)
    # Rounding a quotient is a step function, so only exact operands give it one right answer.
    kind = values.small_integers if draw.dtype.is_floating_point else values.special
    shape = shapes.shape(draw)
    return call(lead(draw, shape, kind), _divisor(draw, shape, _small_divisors), rounding_mode=mode)


def _divisor(draw: Draw, shape: tuple[int, ...], kind: values.Values) -> Recipe | complex:
    """Never an integer zero, which is an error."""
    if draw.flag("other is a number", one_in=5):
        return draw.choice("other number", (3, 4, *[-2] * draw.dtype.is_signed))
    form = draw.choice("other form", ("full", *FORMS))
    return draw.tensor("other", FORMS[form](shape), values=kind)


def _by_zero(**options: str) -> dict[str, Invalid]:
    def dividing(other: Callable[[Draw], object]) -> Invalid:
        return Invalid(
            lambda draw: call(*dense(draw, torch.int32, input=(2,)), other(draw), **options),
            (RuntimeError, ZeroDivisionError),
            names="other",
        )

    def one_zero(draw: Draw) -> Recipe:
        return draw.tensor("other", (2,), torch.int32, values.listed(3, 0), layout="contiguous")

    return {"integers by 0": dividing(lambda draw: 0), "a 0 among divisors": dividing(one_zero)}


def _divisors(fill: values.Fill) -> Tensor:
    return values.normal(fill) if fill.is_inexact else fill.integers(1, 101)


def _remainder_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _WITH_TIES)
    divisors = kind if draw.dtype.is_floating_point else _small_divisors
    return call(lead(draw, shape, kind), _divisor(draw, shape, divisors))


def _remainder_allowance(answer: Answer, input: Tensor, other: Any) -> Tensor:
    # PyTorch's vectorised fmod gives up where the quotient overflows.
    overflows = ((input / other).abs() > answer.accumulator.max / 2**30) & (other != 0)
    return rounding_error(answer).masked_fill(overflows & input.isfinite(), torch.inf)


def _pow_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _WITH_TIES)
    sort = draw.choice("exponent", ("tensor", "tensor", "number", "number", "of a number"))
    if sort == "of a number":
        exponents = draw.tensor("exponent", shape, values=kind, lead=True)
        return call(draw.choice("base", (2, 0.5, 10)), exponents)
    base = lead(draw, shape, kind)
    if sort == "tensor":
        return call(base, operand(draw, "exponent", shape, kind, draw.dtypes, {}))
    negative = (-1, -2) if draw.dtype.is_floating_point else (-1.0,)
    return call(base, draw.choice("exponent number", (2, 3, 0.5, -0.5, 0, 1, 5, 1.5, *negative)))


def _complex_pow_allowance(answer: Answer, input: Any, exponent: Any) -> Tensor:
    """The exponential magnifies the error of exponent·log(input), which ours finds in doubles."""
    base, power = (
        torch.as_tensor(x).to(answer.exact) if isinstance(x, Tensor) else answer.exact.new_tensor(x)
        for x in (input, exponent)
    )
    eps = torch.finfo(torch.float64).eps if answer.inputs.strict else answer.accumulator.eps
    turned = 4 * eps * power.abs() * (1 + base.log().abs())
    allowed = 4 * answer.ulp + turned * answer.exact.abs()
    is_open = ~(turned < 1) | ~(answer.exact.abs() < answer.accumulator.max)
    if not isinstance(exponent, Tensor) and exponent in (2, 3, -1, -2):
        is_open |= is_extreme(answer, base)  # PyTorch multiplies or divides.
    return allowed.masked_fill(is_open, torch.inf)


def _pow_allowance(answer: Answer, input: Any, exponent: Any) -> Tensor:
    if answer.dtype.is_complex:
        return _complex_pow_allowance(answer, input, exponent)
    allowed = function_error(answer, 4)
    if isinstance(exponent, Tensor) or exponent not in (3, -2, 0.5, -0.5):
        return allowed
    if abs(exponent) == 0.5:  # Either the root or the power, which differ at -inf and -0.
        allowed = allowed.maximum(2 * answer.ulp)
        return allowed.masked_fill(input.signbit() & (input.isinf() | (input == 0)), torch.inf)
    # A product, in which PyTorch rounds each step to the dtype.
    limits, square = torch.finfo(answer.dtype), input * input
    return (4 * answer.ulp).masked_fill((square > limits.max) | (square < limits.tiny), torch.inf)


_binary(
    "mul",
    cases=binary_cases,
    dtypes=NUMBERS,
    judge=promoted(within(product_allowance, "correctly rounded; 4 ulp if complex")),
)
_binary(
    "div",
    cases=_div_cases,
    dtypes=NUMBERS,
    judge=promoted(within(quotient_allowance, "2 ulp; 8 if complex")),
    fill=lambda **named: {"other": _divisors},
    errors={
        **_SHAPES,
        **_by_zero(rounding_mode="floor"),
        "rounding_mode": Invalid(
            lambda draw: call(*dense(draw, input=(2,), other=(2,)), rounding_mode="up"),
            RuntimeError,
            names="rounding_mode",
        ),
        "rounded complex": Invalid(
            lambda draw: call(*dense(draw, torch.cfloat, input=(2,)), 2, rounding_mode="floor"),
            NO_KERNEL,
            names="input",
        ),
    },
)
_binary(
    "remainder",
    cases=_remainder_cases,
    dtypes=REALS,
    judge=promoted(within(_remainder_allowance, "correctly rounded"), numbers_too=True),
    fill=lambda **named: {"other": _divisors},
    errors={**_NO_COMPLEX, **_by_zero()},
)
_binary(
    "pow",
    cases=_pow_cases,
    dtypes=(*REALS, *COMPLEX),
    judge=promoted(
        within(_pow_allowance, "4 ulp; if complex, + 4·eps·|result·exponent|·(1 + |log input|)")
    ),
    errors={
        "shapes": mismatched("input", "exponent"),
        "negative power of integers": Invalid(
            lambda draw: call(*dense(draw, torch.int32, input=(2,)), -1),
            RuntimeError,
            names="exponent",
        ),
    },
)


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    """PyTorch's gradient squares an integer operand in its own dtype, where that wraps."""
    if input.requires_grad or other.requires_grad:
        dtype = torch.result_type(input, other)
        input, other = input.to(dtype), other.to(dtype)
    return torch.atan2(input, other)


_binary(
    "atan2",
    reference=_atan2,
    baseline=torch.atan2,
    cases=partial(_tensor_pair, kinds=(values.normal, values.special, scattered)),
    dtypes=_ORDERED,
    judge=promoted(within(lambda answer, *args: function_error(answer, 4), "4 ulp")),
    errors=_NO_COMPLEX,
)

for _name in ("maximum", "minimum"):
    _binary(_name, cases=_tensor_pair, dtypes=_ORDERED, judge=promoted(ulps(0)), errors=_NO_COMPLEX)
for _name in ("eq", "ne"):
    _binary(_name, cases=partial(binary_cases, kinds=_WITH_TIES), dtypes=NUMBERS)
for _name in ("lt", "le", "gt", "ge"):
    _binary(
        _name, cases=partial(binary_cases, kinds=_WITH_TIES), dtypes=_ORDERED, errors=_NO_COMPLEX
    )
for _name in ("logical_and", "logical_or", "logical_xor"):
    _binary(_name, cases=partial(_tensor_pair, kinds=_WITH_TIES[:0:-1]), dtypes=NUMBERS)


def _clamp_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _WITH_TIES)
    input, names = lead(draw, shape, kind), draw.choice("bounds", ("min max", "min", "max")).split()
    if draw.flag("bounds are tensors"):
        bounds = {name: operand(draw, name, shape, kind, draw.dtypes, {}) for name in names}
    else:
        numbers = (1, 3, 0.5, -0.5, torch.nan, torch.inf, -torch.inf)
        bounds = {name: draw.choice(f"{name} number", numbers) for name in names}
    return call(input, **bounds)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """PyTorch 2.11 ignores a lone bound that is the number NaN, though not two, nor a tensor."""
    result = torch.clamp(input, min, max)
    has_nan = any(isinstance(bound, float) and math.isnan(bound) for bound in (min, max))
    return result.fill_(torch.nan) if has_nan else result


_binary(
    "clamp",
    reference=_clamp,
    baseline=torch.clamp,
    cases=_clamp_cases,
    dtypes=REALS,
    judge=promoted(ulps(0), numbers_too=True),
    errors={
        "shapes": mismatched("input", "min"),
        "no bound": Invalid(lambda draw: call(*dense(draw, input=(2,))), RuntimeError, names="min"),
        "bound overflows": Invalid(
            lambda draw: call(*dense(draw, torch.int8, input=(2,)), min=300),
            RuntimeError,
            names="min",
        ),
    },
)


def _masked_fill_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", _WITH_TIES[:2])
    form = draw.choice("mask form", (*["full"] * 3, *FORMS))
    tensors = lead(draw, shape, kind), draw.tensor("mask", FORMS[form](shape), torch.bool)
    if draw.flag("value is a tensor", one_in=4):
        return call(*tensors, draw.tensor("value", (), values=kind, layout="contiguous"))
    infinite = [-torch.inf] * (draw.dtype.is_floating_point and draw.dtype.itemsize > 1)
    return call(*tensors, draw.choice("value", (3, 0, 2.7, True, *infinite)))


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if input.dtype in NUMBERS:
        return torch.masked_fill(input, mask, value)
    return torch.masked_fill(bits(input), mask, bits(torch.as_tensor(value).to(input))).view(
        input.dtype
    )


def _filling(
    dtype: torch.dtype, mask: torch.dtype, value: Callable[[Draw], object], names: str
) -> Invalid:
    def cases(draw: Draw) -> Arguments:
        tensors = *dense(draw, dtype, input=(2,)), *dense(draw, mask, mask=(2,))
        return call(*tensors, value(draw))

    return Invalid(cases, RuntimeError, names=names)


_binary(
    "masked_fill",
    reference=_masked_fill,
    baseline=torch.masked_fill,
    cases=_masked_fill_cases,
    dtypes=EVERY_DTYPE,
    errors={
        "mask of bytes": _filling(torch.float32, torch.uint8, lambda draw: 1, "mask"),
        "value overflows": _filling(torch.float16, torch.bool, lambda draw: -1e9, "value"),
        "NaN for integers": _filling(torch.int32, torch.bool, lambda draw: torch.nan, "value"),
        "complex for reals": _filling(torch.float32, torch.bool, lambda draw: 1j, "value"),
        "vector for value": _filling(
            torch.float32, torch.bool, lambda draw: dense(draw, value=(2,))[0], "value"
        ),
    },
)
