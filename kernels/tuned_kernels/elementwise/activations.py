"""Activation functions, with the signatures of `torch.nn.functional`."""

from __future__ import annotations

from torch import Tensor

from tuned_kernels.elementwise.declare import unary
from tuned_kernels.elementwise.rules import SAME_DTYPE, Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.runtime.dtypes import FLOATS, REALS
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten


def _activation(name: str, formula: str, derivative: str, *coefficients: str) -> Elementwise:
    operands = {"input": Role.TENSOR, **dict.fromkeys(coefficients, Role.COEFFICIENT)}
    return Elementwise(
        name,
        formula,
        operands=operands,
        dtypes=FLOATS,
        rules=SAME_DTYPE,
        derivatives={"input": derivative},
    )


_relu = Elementwise(
    "relu",
    "input < 0 ? 0 : input",
    operands={"input": Role.TENSOR},
    dtypes=REALS,
    derivatives={"input": "input <= 0 ? 0 : grad"},
)
_silu = _activation("silu", "silu(input)", "grad * silu_slope(input)")
_gelu = Elementwise(
    "gelu",
    "Normal<Math>::gelu(input)",
    forms={"tanh": "tanh_gelu(input)"},
    operands={"input": Role.TENSOR},
    dtypes=FLOATS,
    rules=SAME_DTYPE,
    derivatives={"input": "grad * gelu_slope(input)"},
    form_derivatives={"tanh": {"input": "grad * tanh_gelu_slope(input)"}},
)
_leaky_relu = _activation(
    "leaky_relu",
    "input > 0 ? input : input * negative_slope",
    "input > 0 ? grad : grad * negative_slope",
    "negative_slope",
)
_elu = _activation(
    "elu",
    "input > 0 ? input : alpha * expm1(input)",
    "input > 0 ? grad : grad * (alpha * exp(input))",
    "alpha",
)
_softplus = _activation(
    "softplus",
    "input * beta > threshold ? input"
    " : (input * beta > 0 ? input : 0) + log1p(exp(-fabs(input * beta))) / beta",
    "input * beta > threshold ? grad : grad * sigmoid(input * beta)",
    "beta",
    "threshold",
)

sigmoid = unary(
    "sigmoid",
    "sigmoid(input)",
    "`1 / (1 + exp(-input))`, as `torch.sigmoid`.",
    derivative="grad * sigmoid_slope(input)",
    aten=Aten("sigmoid", in_place=True),
)


def _in_place(op: str, input: Tensor, out: Tensor | None) -> Tensor:
    if out is not None:
        raise TypeError(f"{op}: give inplace=True or out, not both")
    return input


def tanh_form(op: str, approximate: object) -> tuple[str]:
    """The options of a GELU whose `approximate` is not "none"."""
    if approximate != "tanh":
        raise RuntimeError(f'{op}: approximate must be "none" or "tanh", not {approximate!r}')
    return ("tanh",)


@operation(gradient="elementwise.RELU", aten=Aten("relu", in_place=True))
def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(input, 0)`, as `torch.nn.functional.relu`. NaN stays NaN."""
    return _relu.run((input,), (), _in_place("relu", input, out) if inplace else out)


@operation(aten=Aten("silu", in_place=True))
def silu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`input * sigmoid(input)`, as `torch.nn.functional.silu`."""
    return _silu.run((input,), (), _in_place("silu", input, out) if inplace else out)


@operation(aten=Aten("gelu", in_place=True))
def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """`input` times the normal distribution function, as `torch.nn.functional.gelu`."""
    return _gelu.run((input,), () if approximate == "none" else tanh_form("gelu", approximate), out)


@operation(aten=Aten("leaky_relu", in_place=True))
def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`input`, times `negative_slope` where it is negative, as `torch.nn.functional.leaky_relu`."""
    out = _in_place("leaky_relu", input, out) if inplace else out
    return _leaky_relu.run((input, negative_slope), (), out)


@operation
def elu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`input` if it is positive, else `alpha * expm1(input)`, as `torch.nn.functional.elu`."""
    return _elu.run((input, alpha), (), _in_place("elu", input, out) if inplace else out)


@operation(aten="softplus")
def softplus(
    input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, out: Tensor | None = None
) -> Tensor:
    """`log1p(exp(beta * input)) / beta`, as `torch.nn.functional.softplus`.

    Where `beta * input` exceeds `threshold`, the result is `input`.
    """
    return _softplus.run((input, beta, threshold), (), out)
