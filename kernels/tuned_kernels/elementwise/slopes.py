"""The derivative of each pointwise formula, as C++: an operand's gradient, given the result's.

A slope may call the functions of `slopes.cuh`. At a kink it takes the side that PyTorch takes.
"""

from __future__ import annotations

SAME, ZERO = "grad", "T{}"

_OF_ONE = {
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "round"), ZERO),
    **dict.fromkeys(("round/fractions", "round/multiples"), ZERO),
    "neg": "-grad",
    "abs": "grad * direction(input)",
    "angle": "grad * turning(input)",
    "conj_physical": "conjugate(grad)",
    "square": "grad * conjugate(input + input)",
    "reciprocal": "-divide(divide(grad, conjugate(input)), conjugate(input))",
    "sqrt": "grad * rsqrt(input) / 2",
    "rsqrt": "grad * rsqrt(input) / input / -2",
    "cbrt": "grad / (3 * cbrt(input) * cbrt(input))",
    "exp": "grad * exp(input)",
    "exp2": "grad * exp2(input) * T(0.69314718055994530942)",
    "expm1": "grad * exp(input)",
    "log": "grad / input",
    "log2": "grad * T(1.44269504088896340736) / input",
    "log10": "grad * T(0.43429448190325182765) / input",
    "log1p": "grad / (1 + input)",
    "sin": "grad * cos(input)",
    "cos": "-grad * sin(input)",
    "tan": "grad * (1 + tan(input) * tan(input))",
    "asin": "grad * rsqrt((1 - input) * (1 + input))",
    "acos": "-grad * rsqrt((1 - input) * (1 + input))",
    "atan": "grad / (1 + input * input)",
    "sinh": "grad * cosh(input)",
    "cosh": "grad * sinh(input)",
    "tanh": "grad * 4 * sigmoid_slope(2 * input)",
    "asinh": "grad / hypot(input, T(1))",
    "acosh": "grad * rsqrt(fabs(input) - 1) * rsqrt(fabs(input) + 1)",
    "atanh": "grad / ((1 - input) * (1 + input))",
    "pow/square": "grad * 2 * input",
    "pow/cube": "grad * 3 * input * input",
    "pow/sqrt": "grad * rsqrt(input) / 2",
    "pow/rsqrt": "grad * rsqrt(input) / input / -2",
    "pow/inverse": "-grad / input / input",
    "relu": "input <= 0 ? 0 : grad",
    "leaky_relu": "input > 0 ? grad : grad * negative_slope",
    "elu": "input > 0 ? grad : grad * alpha * exp(input)",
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
        name: {"a": f"grad * b * {gate}_slope(a)", "b": f"grad * {gate}(a)"}
        for name, gate in _GATES.items()
    },
    "relu_mul": {"a": "a <= 0 ? 0 : grad * b", "b": "grad * (a < 0 ? 0 : a)"},
    "mul_add": {"a": "grad * conjugate(b)", "b": "grad * conjugate(a)", "c": SAME},
    "add_mul": {**dict.fromkeys("ab", "grad * conjugate(c)"), "c": "grad * conjugate(a + b)"},
    "add": {"input": SAME, "other": SAME},
    "sub": {"input": SAME, "other": "-grad"},
    "mul": {"input": "grad * conjugate(other)", "other": "grad * conjugate(input)"},
    "div": {
        "input": "divide(grad, conjugate(other))",
        "other": "-grad * conjugate(divide(divide(input, other), other))",
    },
    **{f"div/{mode}": {"input": ZERO, "other": ZERO} for mode in ("floor", "trunc")},
    "remainder": {"input": SAME, "other": "-grad * floor_divide(input, other)"},
    "pow": {
        "input": "exponent == 0 ? 0 : grad * exponent * pow(input, exponent - 1)",
        "exponent": "input == 0 && exponent >= 0 ? 0 : grad * pow(input, exponent) * log(input)",
    },
    "atan2": {
        "input": "other == 0 ? 0 : grad * (other / hypot(input, other)) / hypot(input, other)",
        "other": "input == 0 ? 0 : -grad * (input / hypot(input, other)) / hypot(input, other)",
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
