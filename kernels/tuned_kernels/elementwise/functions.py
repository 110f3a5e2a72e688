"""Functions of one operand."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.elementwise.declare import Unary, of_one_operand, unary
from tuned_kernels.elementwise.derivatives import ZERO, chained, times
from tuned_kernels.elementwise.rules import FLOATING, SAME_DTYPE, Role, Rules
from tuned_kernels.elementwise.template import Elementwise, Form
from tuned_kernels.runtime.dtypes import (
    COMPLEX,
    FLOATS,
    INEXACT,
    NUMBERS,
    NUMBERS_BUT_BOOL,
    ORDERED,
    REALS,
)
from tuned_kernels.runtime.parsing import integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten


def _elementary(name: str, meaning: str, derivative: str) -> Unary:
    """The function of this name in `math.cuh`. Integers are taken as floats."""
    doc, aten = f"{meaning}, as `torch.{name}`.", Aten(name, in_place=True)
    return unary(name, f"{name}(input)", doc, derivative=derivative, aten=aten)


def _analytic(name: str, meaning: str, derivative: str, complex_derivative: str) -> Unary:
    """An elementary function that `analytic.cuh` has for complex numbers too."""
    op = Elementwise(
        name,
        f"{name}(input)",
        by_dtype=dict.fromkeys(COMPLEX, f"Analytic::{name}(input)"),
        operands={"input": Role.TENSOR},
        dtypes=INEXACT,
        rules=FLOATING,
        derivatives={"input": derivative},
        complex_derivatives={"input": complex_derivative},
    )
    doc = f"{meaning}, as `torch.{name}`."
    return operation(of_one_operand(op, name, doc), aten=Aten(name, in_place=True))


def _rounding(name: str, direction: str) -> Unary:
    doc = f"`input` rounded {direction} to an integer, as `torch.{name}`."
    aten = Aten(name, in_place=True)
    return unary(name, f"{name}(input)", doc, REALS, SAME_DTYPE, derivative=ZERO, aten=aten)


neg = unary(
    "neg",
    "-input",
    "`-input`, as `torch.neg`.",
    NUMBERS_BUT_BOOL,
    SAME_DTYPE,
    derivative="-grad",
    aten=Aten("neg", in_place=True),
)
abs = unary(
    "abs",
    "abs(input)",
    "The magnitude of `input`, as `torch.abs`.",
    NUMBERS_BUT_BOOL,
    Rules(result=torch.dtype.to_real, casts_out=False),
    derivative="grad * direction(Ranged::moderated(input))",
    aten=Aten("abs", in_place=True),
)
sign = unary(
    "sign",
    "(0 < input) - (input < 0)",
    "-1, 0 or 1, as `torch.sign`. NaN gives 0.",
    ORDERED,
    SAME_DTYPE,
    derivative=ZERO,
    aten=Aten("sign", in_place=True),
)
square = unary(
    "square",
    "Ranged::mul(input, input)",
    "`input * input`, as `torch.square`.",
    NUMBERS,
    Rules(lift=lambda dtype: torch.int64 if dtype is torch.bool else dtype),
    derivative="Ranged::add_mul(conjugate(input), conjugate(input), grad)",
)
reciprocal = unary(
    "reciprocal",
    "Ranged::div(T{1}, input)",
    "`1 / input`, as `torch.reciprocal`.",
    INEXACT,
    derivative="-Ranged::div(Ranged::div(grad, conjugate(input)), conjugate(input))",
    aten=Aten("reciprocal", in_place=True),
)
cbrt = unary(
    "cbrt",
    "cbrt(input)",
    "The real cube root, as `numpy.cbrt`.",
    derivative="grad / (3 * cbrt(input) * cbrt(input))",
)
sqrt = _analytic(
    "sqrt",
    "The square root",
    "grad * (rsqrt(input) / 2)",
    "Ranged::div(grad, conjugate(Analytic::sqrt(input) * T{2, 0}))",
)
rsqrt = _elementary("rsqrt", "`1 / sqrt(input)`", "grad * (rsqrt(input) / -2) / input")
exp = _analytic("exp", "`e ** input`", chained("Exp", "input"), times("Analytic::exp(input)"))
exp2 = _elementary("exp2", "`2 ** input`", chained("Exp2", "input"))
expm1 = _elementary("expm1", "`exp(input) - 1`, accurate near 0", chained("Exp", "input"))
log = _analytic(
    "log", "The natural logarithm", "grad / input", "Ranged::div(grad, conjugate(input))"
)
log2 = _elementary("log2", "The logarithm to base 2", "grad / input * T(1.44269504088896340736)")
log10 = _elementary("log10", "The logarithm to base 10", "grad * T(0.43429448190325182765) / input")
log1p = _elementary("log1p", "`log(1 + input)`, accurate near 0", "grad / (1 + input)")
sin = _elementary("sin", "The sine", "grad * cos(input)")
cos = _elementary("cos", "The cosine", "-grad * sin(input)")
tan = _elementary("tan", "The tangent", "grad * (1 + tan(input) * tan(input))")
asin = _elementary("asin", "The inverse sine", "grad * rsqrt((1 - input) * (1 + input))")
acos = _elementary("acos", "The inverse cosine", "-grad * rsqrt((1 - input) * (1 + input))")
atan = _elementary("atan", "The inverse tangent", chained("Atan", "input"))
sinh = _elementary("sinh", "The hyperbolic sine", chained("Hyperbolic<false>", "input"))
cosh = _elementary("cosh", "The hyperbolic cosine", chained("Hyperbolic<true>", "input"))
tanh = _elementary("tanh", "The hyperbolic tangent", "grad * (4 * sigmoid_slope(2 * input))")
asinh = _elementary("asinh", "The inverse hyperbolic sine", "grad / hypot(input, T(1))")
acosh = _elementary(
    "acosh",
    "The inverse hyperbolic cosine",
    "grad * (rsqrt(fabs(input) - 1) * rsqrt(fabs(input) + 1))",
)
atanh = _elementary("atanh", "The inverse hyperbolic tangent", "grad / ((1 - input) * (1 + input))")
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
    derivatives={"input": ZERO},
    form_derivatives={"fractions": {"input": ZERO}, "multiples": {"input": ZERO}},
)


@operation(aten=Aten("round", in_place=True))
def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """`input` rounded to `decimals` places, with ties to even, as `torch.round`."""
    if type(decimals) is not int:
        decimals = int(integer("round", "decimals", decimals))
    if not decimals:
        return _round.run((input,), (), out)
    form, places = ("fractions", decimals) if decimals > 0 else ("multiples", -decimals)
    # The power of ten comes as two factors, each of which the dtype holds.
    most = 308 if getattr(input, "dtype", None) is torch.float64 else 38
    scale, rest = (10.0 ** min(max(each, 0), most) for each in (places, places - most))
    return _round.run((input, scale, rest), (form,), out)
