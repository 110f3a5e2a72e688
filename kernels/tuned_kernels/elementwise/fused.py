"""Two elementwise ops in one pass over memory. Halves are rounded once, at the end."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.elementwise.activations import tanh_form
from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime.dtypes import FLOATS, NUMBERS, REALS
from tuned_kernels.runtime.operands import Number
from tuned_kernels.runtime.public import operation


def _gated(
    name: str, gate: str, dtypes: tuple[torch.dtype, ...] = FLOATS, **forms: str
) -> Elementwise:
    operands = {"a": Role.TENSOR, "b": Role.VALUE}
    return Elementwise(name, gate, operands=operands, dtypes=dtypes, forms=forms)


_silu_mul = _gated("silu_mul", "silu(a) * b")
_gelu_mul = _gated("gelu_mul", "gelu(a) * b", tanh="tanh_gelu(a) * b")
_relu_mul = _gated("relu_mul", "(a < 0 ? 0 : a) * b", REALS)
_sigmoid_mul = _gated("sigmoid_mul", "sigmoid(a) * b")

_THREE = dict.fromkeys("abc", Role.VALUE)
_mul_add = Elementwise("mul_add", "Ranged::mul_add(a, b, c)", operands=_THREE, dtypes=NUMBERS)
_add_mul = Elementwise("add_mul", "Ranged::add_mul(a, b, c)", operands=_THREE, dtypes=NUMBERS)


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
