"""The derivative of each elementwise formula, as C++: an operand's gradient, given the result's.

A slope may call the functions of `derivatives.cuh` and `ranged.cuh`. Its factors are in an order
that overflows only if the gradient does. At a kink it takes the side that PyTorch takes.
"""

from __future__ import annotations

from typing import NamedTuple

SAME, ZERO = "grad", "T{}"


class Slope(NamedTuple):
    """C++ for one operand's gradient, and the slots of the operands that it `reads`."""

    code: str
    reads: frozenset[int]


def _times(operand: str) -> str:
    return f"Ranged::mul(grad, conjugate({operand}))"


def _chained(slope: str, operands: str) -> str:
    """For a slope that may be out of range where the gradient is not."""
    return f"Ranged::chain(grad, Ranged::{slope}{{}}, {operands})"


_OF_ONE = {
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "round"), ZERO),
    **dict.fromkeys(("round/fractions", "round/multiples"), ZERO),
    "neg": "-grad",
    "abs": "grad * direction(Ranged::moderated(input))",
    "angle": "Ranged::div(grad * turning(Ranged::moderated(input)), Ranged::unit(input))",
    "conj_physical": "conjugate(grad)",
    "square": "Ranged::add_mul(conjugate(input), conjugate(input), grad)",
    "reciprocal": "-Ranged::div(Ranged::div(grad, conjugate(input)), conjugate(input))",
    **dict.fromkeys(("sqrt", "pow/sqrt"), "grad * (rsqrt(input) / 2)"),
    **dict.fromkeys(("rsqrt", "pow/rsqrt"), "grad * (rsqrt(input) / -2) / input"),
    "cbrt": "grad / (3 * cbrt(input) * cbrt(input))",
    "exp": _chained("Exp", "input"),
    "exp2": _chained("Exp2", "input"),
    "expm1": _chained("Exp", "input"),
    "log": "grad / input",
    "log2": "grad / input * T(1.44269504088896340736)",
    "log10": "grad * T(0.43429448190325182765) / input",
    "log1p": "grad / (1 + input)",
    "sin": "grad * cos(input)",
    "cos": "-grad * sin(input)",
    "tan": "grad * (1 + tan(input) * tan(input))",
    "asin": "grad * rsqrt((1 - input) * (1 + input))",
    "acos": "-grad * rsqrt((1 - input) * (1 + input))",
    "atan": _chained("Atan", "input"),
    "sinh": _chained("Hyperbolic<false>", "input"),
    "cosh": _chained("Hyperbolic<true>", "input"),
    "tanh": "grad * (4 * sigmoid_slope(2 * input))",
    "asinh": "grad / hypot(input, T(1))",
    "acosh": "grad * (rsqrt(fabs(input) - 1) * rsqrt(fabs(input) + 1))",
    "atanh": "grad / ((1 - input) * (1 + input))",
    "pow/square": "grad * input * 2",
    "pow/cube": "grad * input * input * 3",
    "pow/inverse": "-grad / input / input",
    "relu": "input <= 0 ? 0 : grad",
    "leaky_relu": "input > 0 ? grad : grad * negative_slope",
    "elu": "input > 0 ? grad : grad * (alpha * exp(input))",
    "softplus": "input * beta > threshold ? grad : grad * sigmoid(input * beta)",
    "sigmoid": "grad * sigmoid_slope(input)",
    "silu": "grad * silu_slope(input)",
    "gelu": "grad * gelu_slope(input)",
    "gelu/tanh": "grad * tanh_gelu_slope(input)",
}
_GATES = {
    "silu_mul": "silu",
    "gelu_mul": "gelu",
    "gelu_mul/tanh": "tanh_gelu",
    "sigmoid_mul": "sigmoid",
}

# By the op's name, with any form after a slash, and then by operand.
SLOPES: dict[str, dict[str, str]] = {
    **{name: {"input": slope} for name, slope in _OF_ONE.items()},
    **{
        name: {"a": f"grad * {gate}_slope(a) * b", "b": f"grad * {gate}(a)"}
        for name, gate in _GATES.items()
    },
    "relu_mul": {"a": "a <= 0 ? 0 : grad * b", "b": "grad * (a < 0 ? 0 : a)"},
    "mul_add": {"a": _times("b"), "b": _times("a"), "c": SAME},
    "add_mul": {
        **dict.fromkeys("ab", _times("c")),
        "c": "Ranged::add_mul(conjugate(a), conjugate(b), grad)",
    },
    "add": {"input": SAME, "other": SAME},
    "sub": {"input": SAME, "other": "-grad"},
    "mul": {"input": _times("other"), "other": _times("input")},
    "div": {
        "input": "Ranged::div(grad, conjugate(other))",
        "other": _chained("Divisor", "conjugate(input), conjugate(other)"),
    },
    **{f"div/{mode}": {"input": ZERO, "other": ZERO} for mode in ("floor", "trunc")},
    "remainder": {"input": SAME, "other": "-grad * floor_divide(input, other)"},
    "pow": {
        "input": "exponent == 0 ? 0 : " + _chained("Base", "input, exponent"),
        "exponent": "input == 0 && exponent >= 0 ? 0 : " + _chained("Exponent", "input, exponent"),
    },
    "atan2": {
        "input": "other == 0 ? 0 : " + _chained("Angle", "other, input"),
        "other": "input == 0 ? 0 : -" + _chained("Angle", "input, other"),
    },
    "maximum": {"input": "if_larger(input, other, grad)", "other": "if_larger(other, input, grad)"},
    "minimum": {"input": "if_larger(other, input, grad)", "other": "if_larger(input, other, grad)"},
    "where": {"input": "condition ? grad : T{}", "other": "condition ? T{} : grad"},
    "clamp": {
        "input": "input >= min && input <= max ? grad : 0",
        "min": "input < min && min < max ? grad : 0",
        "max": "input > max || max < min ? grad : 0",
    },
    "clamp/min": {"input": "input >= min ? grad : 0", "min": "input < min ? grad : 0"},
    "clamp/max": {"input": "input <= max ? grad : 0", "max": "input > max ? grad : 0"},
}
