"""Arithmetic on two operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from tuned_kernels.elementwise.declare import binary
from tuned_kernels.elementwise.derivatives import SAME, ZERO, chained, times
from tuned_kernels.elementwise.headers import with_headers
from tuned_kernels.elementwise.problem import Input
from tuned_kernels.elementwise.rules import FLOATING, Role, Rules
from tuned_kernels.elementwise.template import Definition, Elementwise, Form
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS, INEXACT, NUMBERS, NUMBERS_BUT_BOOL, REALS
from tuned_kernels.runtime.operands import Number, Operand, ScalarInfo
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten, Unsupported, Use

_PAIR = {"input": Role.VALUE, "other": Role.VALUE}
_SCALED = {**_PAIR, "alpha": Role.COEFFICIENT}
_DIFFERENCE = Rules(takes_bools=False)
_CHECKED = "Divided<T>{{T({}), other == 0}}"

_add = Elementwise(
    "add",
    "input + other",
    forms={
        "scaled": Form(
            "input + alpha * other",
            NUMBERS,
            by_dtype=dict.fromkeys(INEXACT, "Ranged::mul_add(alpha, other, input)"),
        )
    },
    operands=_SCALED,
    dtypes=NUMBERS,
    derivatives={"input": SAME, "other": SAME},
)
_sub = Elementwise(
    "sub",
    "input - other",
    forms={"scaled": "Ranged::mul_add(T(-alpha), other, input)"},
    operands=_SCALED,
    dtypes=NUMBERS,
    rules=_DIFFERENCE,
    derivatives={"input": SAME, "other": "-grad"},
)
_rsub = Elementwise(
    "rsub",
    "other - input",
    forms={"scaled": "Ranged::mul_add(T(-alpha), input, other)"},
    operands={"other": Role.VALUE, "input": Role.TENSOR, "alpha": Role.COEFFICIENT},
    dtypes=NUMBERS,
    rules=_DIFFERENCE,
)
_mul = Elementwise(
    "mul",
    "input * other",
    by_dtype=dict.fromkeys(COMPLEX, "Ranged::mul(input, other)"),
    operands=_PAIR,
    dtypes=NUMBERS,
    rules=Rules(scales=True),
    derivatives={"input": times("other"), "other": times("input")},
)


class _Division(Elementwise):
    """An integer `other` must not be zero."""

    @property
    def generated_source(self) -> str:
        return with_headers(_CHECKED) + super().generated_source

    def definition(self, form: Form, inputs: Sequence[Input], dtype: torch.dtype) -> Definition:
        if kind(dtype) > 1:
            return super().definition(form, inputs, dtype)
        checked = form._replace(code=_CHECKED.format(form.code))
        return super().definition(checked, inputs, dtype)._replace(divisors={1})


_remainder = _Division(
    "remainder",
    "remainder(input, other)",
    operands=_PAIR,
    dtypes=REALS,
    rules=Rules(rounds_numbers=True),
    derivatives={"input": SAME, "other": "-grad * floor_divide(input, other)"},
)
_div = _Division(
    "div",
    "Ranged::div(input, other)",
    forms={
        "floor": Form("floor_divide(input, other)", REALS),
        "trunc": Form("trunc_divide(input, other)", REALS),
    },
    operands=_PAIR,
    dtypes=INEXACT,
    rules=replace(FLOATING, scales=True),
    derivatives={
        "input": "Ranged::div(grad, conjugate(other))",
        "other": chained("Divisor", "conjugate(input), conjugate(other)"),
    },
    form_derivatives={
        "floor": {"input": ZERO, "other": ZERO},
        "trunc": {"input": ZERO, "other": ZERO},
    },
)


class _Power(Elementwise):
    def strides(self, shape: Sequence[int], operands: Sequence[Operand]) -> tuple[int, ...]:
        """PyTorch's powers of a number are contiguous, whatever the exponents' layout."""
        base = operands[0]
        if isinstance(base, ScalarInfo) and not base.is_tensor:
            return layout.dense_strides(shape)
        return super().strides(shape, operands)


# As in PyTorch, the commonest exponents have formulas of their own, which run at memory speed.
_EXPONENTS = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "inverse"}
_WHOLE_NUMBERS = (int, numpy.integer)
_REAL_NUMBERS = (*_WHOLE_NUMBERS, float)
_pow = _Power(
    "pow",
    "pow(input, exponent)",
    forms={
        "square": "input * input",
        "cube": "input * input * input",
        "sqrt": "sqrt(input)",
        "rsqrt": "rsqrt(input)",
        "inverse": "1 / input",
    },
    by_dtype=dict.fromkeys(COMPLEX, "Analytic::pow(input, exponent)"),
    operands={"input": Role.VALUE, "exponent": Role.LIMITED},
    dtypes=NUMBERS_BUT_BOOL,
    derivatives={
        "input": "exponent == 0 ? 0 : " + chained("Base", "input, exponent"),
        "exponent": "input == 0 && exponent >= 0 ? 0 : " + chained("Exponent", "input, exponent"),
    },
    complex_derivatives={
        "input": times("Analytic::by_base(input, exponent)"),
        "exponent": times("Analytic::by_exponent(input, exponent)"),
    },
    form_derivatives={
        "sqrt": {"input": "grad * (rsqrt(input) / 2)"},
        "rsqrt": {"input": "grad * (rsqrt(input) / -2) / input"},
        "square": {"input": "grad * input * 2"},
        "cube": {"input": "grad * input * input * 3"},
        "inverse": {"input": "-grad / input / input"},
    },
)


@operation(gradient="elementwise.ADD", aten=Aten("add.Tensor", in_place=True))
def add(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + alpha * other`, as `torch.add`."""
    if type(alpha) is int and alpha == 1:
        return _add.run((input, other), (), out)
    return _add.run((input, other, alpha), ("scaled",), out)


@operation(gradient="elementwise.SUB", aten=Aten("sub.Tensor", in_place=True))
def sub(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input - alpha * other`, as `torch.sub`."""
    if type(alpha) is int and alpha == 1:
        return _sub.run((input, other), (), out)
    return _sub.run((input, other, alpha), ("scaled",), out)


@operation(gradient="elementwise.RSUB")
def rsub(
    input: Tensor, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`other - alpha * input`, as `torch.rsub`."""
    if type(alpha) is int and alpha == 1:
        return _rsub.run((other, input), (), out)
    return _rsub.run((other, input, alpha), ("scaled",), out)


def _as_div(input: Any, other: Any, **options: Any) -> Use:
    if options.get("rounding_mode"):
        _leave_integer_divisors(input, other)
    return Use("div", (input, other), options)


def _as_remainder(input: Any, other: Any, **options: Any) -> Use:
    _leave_integer_divisors(input, other)
    return Use("remainder", (input, other), options)


def _leave_integer_divisors(input: Any, other: Any) -> None:
    """On a GPU, PyTorch lets `where(b != 0, a % b, 0)` pass, where our kernel stops at a zero."""
    is_on_gpu = isinstance(other, Tensor) and other.is_cuda
    if is_on_gpu and not torch.result_type(input, other).is_floating_point:
        raise Unsupported("its divisor is a tensor of integers")


@operation(
    aten=[Aten("div.Tensor", in_place=True), Aten("div.Tensor_mode", _as_div, in_place=True)]
)
def div(
    input: Tensor | Number,
    other: Tensor | Number,
    *,
    rounding_mode: Literal["floor", "trunc"] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input / other`, as `torch.div`. A rounded division of integers by 0 is an error."""
    if rounding_mode is None:
        return _div.run((input, other), (), out)
    if rounding_mode not in ("floor", "trunc"):
        raise RuntimeError(
            f'div: rounding_mode must be None, "floor" or "trunc", not {rounding_mode!r}'
        )
    return _div.run((input, other), (rounding_mode,), out)


@operation(aten=["pow.Tensor_Scalar", "pow.Tensor_Tensor"])
def pow(input: Tensor | Number, exponent: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`, as `torch.pow`."""
    if isinstance(exponent, _REAL_NUMBERS) and isinstance(input, Tensor):
        if isinstance(exponent, _WHOLE_NUMBERS) and exponent < 0 and kind(input.dtype) < 2:
            raise RuntimeError(
                f"pow: integers cannot be raised to the negative integer exponent {exponent}. "
                "Make one of them a float."
            )
        if (form := _EXPONENTS.get(exponent)) and not input.dtype.is_complex:
            return _pow.run((input, exponent), (form,), out)
    return _pow.run((input, exponent), (), out)


@operation(aten=Aten("mul.Tensor", in_place=True))
def mul(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`input * other`, as `torch.mul`."""
    return _mul.run((input, other), (), out)


@operation(aten=Aten("remainder.Tensor", _as_remainder, in_place=True))
def remainder(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input % other`, with the sign of `other`, as `torch.remainder`.

    An integer modulo 0 is an error.
    """
    return _remainder.run((input, other), (), out)


atan2 = binary(
    "atan2",
    "atan2(input, other)",
    "The angle of the point (`other`, `input`), as `torch.atan2`.",
    FLOATS,
    FLOATING,
    (Role.TENSOR, Role.TENSOR),
    derivatives={
        "input": "other == 0 ? 0 : " + chained("Angle", "other, input"),
        "other": "input == 0 ? 0 : -" + chained("Angle", "input, other"),
    },
    aten=Aten("atan2", in_place=True),
)
