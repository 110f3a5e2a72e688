"""Two elementwise ops in one pass over memory. Halves are rounded once, at the end."""

from __future__ import annotations

from torch import Tensor

from tuned_kernels.elementwise.activations import tanh_form
from tuned_kernels.elementwise.derivatives import SAME, times
from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime.dtypes import FLOATS, NUMBERS, REALS
from tuned_kernels.runtime.operands import Number
from tuned_kernels.runtime.public import operation

_GATED = {"a": Role.TENSOR, "b": Role.VALUE}


def _of_gate(function: str) -> dict[str, str]:
    return {"a": f"grad * {function}_slope(a) * b", "b": f"grad * {function}(a)"}


_silu_mul = Elementwise(
    "silu_mul", "silu(a) * b", operands=_GATED, dtypes=FLOATS, derivatives=_of_gate("silu")
)
_gelu_mul = Elementwise(
    "gelu_mul",
    "gelu(a) * b",
    forms={"tanh": "tanh_gelu(a) * b"},
    operands=_GATED,
    dtypes=FLOATS,
    derivatives=_of_gate("gelu"),
    form_derivatives={"tanh": _of_gate("tanh_gelu")},
)
_relu_mul = Elementwise(
    "relu_mul",
    "(a < 0 ? 0 : a) * b",
    operands=_GATED,
    dtypes=REALS,
    derivatives={"a": "a <= 0 ? 0 : grad * b", "b": "grad * (a < 0 ? 0 : a)"},
)
_sigmoid_mul = Elementwise(
    "sigmoid_mul", "sigmoid(a) * b", operands=_GATED, dtypes=FLOATS, derivatives=_of_gate("sigmoid")
)

_THREE = dict.fromkeys("abc", Role.VALUE)
_mul_add = Elementwise(
    "mul_add",
    "Ranged::mul_add(a, b, c)",
    operands=_THREE,
    dtypes=NUMBERS,
    derivatives={"a": times("b"), "b": times("a"), "c": SAME},
)
_add_mul = Elementwise(
    "add_mul",
    "Ranged::add_mul(a, b, c)",
    operands=_THREE,
    dtypes=NUMBERS,
    derivatives={
        "a": times("c"),
        "b": times("c"),
        "c": "Ranged::add_mul(conjugate(a), conjugate(b), grad)",
    },
)


@operation
def silu_mul(a: Tensor, b: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`silu(a) * b`, the gate of SwiGLU. `a` and `b` may be the halves of one projection."""
    return _silu_mul.run((a, b), (), out)


@operation
def gelu_mul(
    a: Tensor, b: Tensor | Number, *, approximate: str = "none", out: Tensor | None = None
) -> Tensor:
    """`gelu(a, approximate) * b`, the gate of GeGLU."""
    options = () if approximate == "none" else tanh_form("gelu_mul", approximate)
    return _gelu_mul.run((a, b), options, out)


@operation
def relu_mul(a: Tensor, b: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`relu(a) * b`, the gate of ReGLU."""
    return _relu_mul.run((a, b), (), out)


@operation
def sigmoid_mul(a: Tensor, b: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """`sigmoid(a) * b`, the gate of GLU."""
    return _sigmoid_mul.run((a, b), (), out)


@operation
def mul_add(
    a: Tensor | Number, b: Tensor | Number, c: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`a * b + c`, with all three promoted to one dtype first."""
    return _mul_add.run((a, b, c), (), out)


@operation
def add_mul(
    a: Tensor | Number, b: Tensor | Number, c: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`(a + b) * c`, with all three promoted to one dtype first."""
    return _add_mul.run((a, b, c), (), out)
