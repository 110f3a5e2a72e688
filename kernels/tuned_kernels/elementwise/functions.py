"""Functions of one operand."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.elementwise.declare import Unary, unary
from tuned_kernels.elementwise.rules import SAME_DTYPE, Role, Rules
from tuned_kernels.elementwise.template import Elementwise, Form
from tuned_kernels.runtime.dtypes import (
    FLOATS,
    INEXACT,
    NUMBERS,
    NUMBERS_BUT_BOOL,
    ORDERED,
    REALS,
)
from tuned_kernels.runtime.public import operation


def _elementary(name: str, meaning: str) -> Unary:
    """The function of this name in `math.cuh`. Integers are taken as floats."""
    return unary(name, f"{name}(input)", f"{meaning}, as `torch.{name}`.")


def _rounding(name: str, direction: str) -> Unary:
    doc = f"`input` rounded {direction} to an integer, as `torch.{name}`."
    return unary(name, f"{name}(input)", doc, REALS, SAME_DTYPE)


neg = unary("neg", "-input", "`-input`, as `torch.neg`.", NUMBERS_BUT_BOOL, SAME_DTYPE)
abs = unary(
    "abs",
    "abs(input)",
    "The magnitude of `input`, as `torch.abs`.",
    NUMBERS_BUT_BOOL,
    Rules(result=torch.dtype.to_real, casts_out=False),
)
sign = unary(
    "sign",
    "(0 < input) - (input < 0)",
    "-1, 0 or 1, as `torch.sign`. NaN gives 0.",
    ORDERED,
    SAME_DTYPE,
)
square = unary(
    "square",
    "Ranged::mul(input, input)",
    "`input * input`, as `torch.square`.",
    NUMBERS,
    Rules(lift=lambda dtype: torch.int64 if dtype is torch.bool else dtype),
)
reciprocal = unary(
    "reciprocal", "Ranged::div(T{1}, input)", "`1 / input`, as `torch.reciprocal`.", INEXACT
)
cbrt = unary("cbrt", "cbrt(input)", "The real cube root, as `numpy.cbrt`.")
sqrt = _elementary("sqrt", "The square root")
rsqrt = _elementary("rsqrt", "`1 / sqrt(input)`")
exp = _elementary("exp", "`e ** input`")
exp2 = _elementary("exp2", "`2 ** input`")
expm1 = _elementary("expm1", "`exp(input) - 1`, accurate near 0")
log = _elementary("log", "The natural logarithm")
log2 = _elementary("log2", "The logarithm to base 2")
log10 = _elementary("log10", "The logarithm to base 10")
log1p = _elementary("log1p", "`log(1 + input)`, accurate near 0")
sin = _elementary("sin", "The sine")
cos = _elementary("cos", "The cosine")
tan = _elementary("tan", "The tangent")
asin = _elementary("asin", "The inverse sine")
acos = _elementary("acos", "The inverse cosine")
atan = _elementary("atan", "The inverse tangent")
sinh = _elementary("sinh", "The hyperbolic sine")
cosh = _elementary("cosh", "The hyperbolic cosine")
tanh = _elementary("tanh", "The hyperbolic tangent")
asinh = _elementary("asinh", "The inverse hyperbolic sine")
acosh = _elementary("acosh", "The inverse hyperbolic cosine")
atanh = _elementary("atanh", "The inverse hyperbolic tangent")
floor = _rounding("floor", "down")
ceil = _rounding("ceil", "up")
trunc = _rounding("trunc", "towards zero")

_round = Elementwise(
    "round",
    "rint(input)",
    forms={
        "fractions": Form("Ranged::to_fractions(input, scale, rest)", FLOATS, SAME_DTYPE),
        "multiples": Form("Ranged::to_multiples(input, scale, rest)", FLOATS, SAME_DTYPE),
    },
    operands={"input": Role.TENSOR, "scale": Role.COEFFICIENT, "rest": Role.COEFFICIENT},
    dtypes=REALS,
    rules=SAME_DTYPE,
)


@operation
def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """`input` rounded to `decimals` places, with ties to even, as `torch.round`."""
    if type(decimals) is not int:
        raise TypeError(f"round: decimals must be an integer, not {type(decimals).__name__}")
    if not decimals:
        return _round.run((input,), (), out)
    form, places = ("fractions", decimals) if decimals > 0 else ("multiples", -decimals)
    # The power of ten comes as two factors, each of which the dtype holds.
    most = 308 if getattr(input, "dtype", None) is torch.float64 else 38
    scale, rest = (10.0 ** min(max(each, 0), most) for each in (places, places - most))
    return _round.run((input, scale, rest), (form,), out)
