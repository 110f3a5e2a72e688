"""Specs for functions of one operand, for the parts of complex numbers, and for casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import (
    Answer,
    Inputs,
    Judge,
    Verify,
    exact,
    is_inexact,
    ulps,
    within,
)
from conformance.comparison import bits, compare
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, dense, some_values
from conformance.specs.elementwise.binary import product_allowance, quotient_allowance
from conformance.specs.elementwise.cases import (
    FORMS,
    NO_KERNEL,
    NOT_A_TENSOR,
    function_error,
    lead,
    mismatched,
    promoted,
    scattered,
    unary_cases,
    unary_input,
    unsupported,
)
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS, NUMBERS, REALS

_ORDERED = (*REALS, torch.bool)
# Halfway from 448, the largest float8_e4m3fn, to the next step.
_E4M3_OVERFLOW = 464
_ERRORS = {"number": NOT_A_TENSOR}
_NO_BOOL = {**_ERRORS, "bool": unsupported(torch.bool, "input")}
_NO_COMPLEX = {**_ERRORS, "complex": unsupported(torch.complex64, "input")}

ELEMENTARY = (
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos"),
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


def _unary(name: str, **fields: Any) -> None:
    usual = {"cases": unary_cases, "errors": _ERRORS, "out": True, "light": True}
    built_in(name, **{"reference": getattr(torch, name, None), **usual, **fields})


def _library_function(name: str) -> Judge:
    """Integers are rounded to the result's dtype first."""

    def allowance(answer: Answer, input: Tensor) -> Tensor:
        allowed = function_error(answer, 4)
        if answer.dtype.is_complex:
            # The rounded modulus of a number near the unit circle moves its logarithm by this.
            allowed = 2 * allowed + answer.accumulator.eps * (name == "log")
            # PyTorch's devices differ from one another, and from C, beside an infinity or a NaN.
            return allowed.masked_fill(~input.isfinite(), torch.inf)
        if name == "rsqrt":  # On the CPU, PyTorch rounds the root of a half before inverting it.
            return allowed.maximum(2 * answer.ulp)
        return allowed

    judge = within(allowance, "4 ulp, 1 for halves, and 8 if complex")
    return lambda inputs: (judge if is_inexact(inputs.args[0]) else promoted(judge))(inputs)


def _cbrt(input: Tensor) -> Tensor:
    like, sign = torch.sqrt(input.detach()), torch.where(input.signbit(), -1.0, 1.0)
    size = input.double() * sign
    root = size ** (1 / 3)
    # A third is not exact, and one step of Newton's method repairs what that costs.
    step = ((size / root / root - root) / 3).detach()
    return like.copy_((root + torch.where(step.isnan(), 0.0, step)) * sign)


def _by_numpy(name: str) -> Callable[[Tensor], Tensor]:
    def reference(input: Tensor) -> Tensor:
        result: Tensor = getattr(torch, name)(input)
        if input.dtype is torch.float64 and input.is_cpu:
            with numpy.errstate(all="ignore"):
                result.data.copy_(torch.as_tensor(getattr(numpy, name)(input.numpy(force=True))))
        return result

    return reference


# PyTorch's CPU kernels overflow in exp(x), before they halve it.
_REFERENCES = {name: _by_numpy(name) for name in ("sinh", "cosh")}
_ANALYTIC = ("sqrt", "exp", "log")
for _name in ELEMENTARY:
    _torchs = getattr(torch, _name)
    _unary(
        _name,
        reference=_REFERENCES.get(_name, _torchs),
        baseline=_torchs,
        dtypes=NUMBERS if _name in _ANALYTIC else _ORDERED,
        judge=_library_function(_name),
    )
_unary("cbrt", reference=_cbrt, dtypes=_ORDERED, judge=_library_function("cbrt"))
_unary("angle", dtypes=NUMBERS, judge=_library_function("angle"))
_unary("neg", dtypes=(*REALS, *COMPLEX), judge=ulps(0), errors=_NO_BOOL)
_unary("sign", dtypes=_ORDERED, judge=ulps(0), errors=_NO_COMPLEX)
_unary(
    "abs",
    dtypes=(*REALS, *COMPLEX),
    judge=within(lambda answer, input: 3 * answer.ulp * input.is_complex(), "exact; complex 3 ulp"),
)
_unary(
    "square",
    dtypes=NUMBERS,
    judge=within(product_allowance, "correctly rounded; 4 ulp if complex"),
)
_unary(
    "reciprocal", dtypes=NUMBERS, judge=promoted(within(quotient_allowance, "2 ulp; 8 if complex"))
)
for _name in ("floor", "ceil", "trunc"):
    _unary(_name, dtypes=REALS, errors=_NO_COMPLEX)
for _name in ("isnan", "isinf", "logical_not", "conj_physical"):
    _unary(_name, dtypes=NUMBERS)
_unary("real", dtypes=NUMBERS, out=False)
_unary(
    "imag",
    dtypes=COMPLEX,
    out=False,
    errors={**_ERRORS, "real": unsupported(torch.float32, "input", raises=(RuntimeError,))},
)


def _halves(fill: values.Fill) -> Tensor:
    """Every other one is a tie."""
    return values.small_integers(fill) + (fill.integers(0, 2) / 2 if fill.is_inexact else 0)


def _round_cases(draw: Draw) -> Arguments:
    decimals = draw.choice("decimals", (0, 0, 2, -1) if draw.dtype in FLOATS else (0,))
    kinds = (values.normal, scattered) if decimals else (_halves, values.special, scattered)
    kind = some_values(draw, kinds, (values.near_top,))
    input = draw.tensor("input", shapes.shape(draw), values=kind, lead=True)
    return call(input, decimals=decimals) if decimals else call(input)


def _round_allowance(answer: Answer, input: Tensor, decimals: int = 0) -> Tensor:
    """Scaling rounds, so a number that is nearly a tie may go either way."""
    if not decimals:
        return torch.zeros_like(input)
    scaled, limits = input.abs() * 10.0**decimals, torch.finfo(answer.dtype)
    is_near_tie = (scaled.frac() - 0.5).abs() <= limits.eps * scaled
    allowed = 2 * answer.ulp + is_near_tie * 1.01 * 10.0**-decimals
    return allowed if answer.inputs.strict else allowed.masked_fill(scaled > limits.max, torch.inf)


def _round(input: Tensor, decimals: int = 0) -> Tensor:
    """A number that scaling would overflow has no fraction."""
    if decimals <= 0:
        return torch.round(input, decimals=decimals) if decimals else torch.round(input)
    return torch.round(input, decimals=decimals).where(input.abs() < 2.0**53, input)


_unary(
    "round",
    reference=_round,
    baseline=torch.round,
    cases=_round_cases,
    dtypes=REALS,
    judge=within(_round_allowance, "exact; with decimals, 2 ulp and either side of a near tie"),
    errors={
        **_NO_COMPLEX,
        "decimals of integers": Invalid(
            lambda draw: call(*dense(draw, torch.int32, input=(2,)), decimals=1),
            NO_KERNEL,
            names="input",
        ),
    },
)


def _complex_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", (values.normal, values.special))
    form = draw.choice("imag form", ("full", *FORMS))
    return call(
        lead(draw, shape, kind, "real"), draw.tensor("imag", FORMS[form](shape), values=kind)
    )


_unary(
    "complex",
    cases=_complex_cases,
    dtypes=(torch.float32, torch.float64),
    errors={
        "shapes": mismatched("real", "imag"),
        "integers": unsupported(torch.int32, "real", "imag"),
        "two dtypes": Invalid(
            lambda draw: call(
                *dense(draw, torch.float32, real=(2,)), *dense(draw, torch.float64, imag=(2,))
            ),
            RuntimeError,
            names="imag",
        ),
    },
)


def _small_positive(fill: values.Fill) -> Tensor:
    """Any integer dtype holds these, once their fractions are dropped."""
    return fill.integers(0, 400) / 4


def _cast_cases(draw: Draw) -> Arguments:
    dtype = draw.choice("to", EVERY_DTYPE)
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    if is_integer and (draw.dtype.is_floating_point or draw.dtype.is_complex):
        # What a float becomes in an integer dtype that cannot hold it differs between devices.
        return call(draw.tensor("x", shapes.shape(draw), values=_small_positive, lead=True), dtype)
    return call(unary_input(draw, "x"), dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def _judge_cast(inputs: Inputs) -> Verify:
    """Exact. What overflows float8_e4m3fn saturates from torch 2.13 on, and was NaN before."""
    x, dtype = inputs.args
    (expected,) = inputs.native
    if dtype is not torch.float8_e4m3fn:
        return exact(inputs)
    wide, largest = x.real.float(), torch.finfo(dtype).max
    saturated = wide.clamp(-largest, largest).to(dtype)

    def verify(got: Sequence[Tensor]) -> None:
        (result,) = (each.to(expected.device) for each in got)
        may_be_nan = result.float().isnan() & (wide.abs() > _E4M3_OVERFLOW)
        compare(result, torch.where(may_be_nan, bits(result), bits(saturated)).view(dtype))

    return verify


_unary(
    "cast",
    reference=_cast,
    has_baseline=True,
    cases=_cast_cases,
    dtypes=EVERY_DTYPE,
    judge=_judge_cast,
    errors={
        "number": Invalid(lambda draw: call(1.0, torch.float16), TypeError, names="x"),
        "name for dtype": Invalid(
            lambda draw: call(*dense(draw, x=(2,)), ["half"]), TypeError, names="dtype"
        ),
    },
)
