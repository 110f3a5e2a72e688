"""A model's linear layers. All that follows the product is a part of its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.products.cublas import by_cublas
from tuned_kernels.products.problem import Product
from tuned_kernels.products.template import (
    MULTIPLIED,
    arithmetic,
    check_dtypes,
    contract,
    refusal,
    shown,
)
from tuned_kernels.products.variants import ARITHMETIC_VARIANTS, FEW_ROWS, VENDOR
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.flags import matmul_precision
from tuned_kernels.runtime.layout import broadcasts_to, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    check_result_dtype,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.public import operation

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", None)
_SCALED_RESULTS = (torch.bfloat16, torch.float16, torch.float32)
# PyTorch would round between the steps, which is a different result.
_FUSED_VARIANTS = tuple(each for each in ARITHMETIC_VARIANTS if each is not VENDOR)


class _Linear(Op[Product]):
    optional = ("bias",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, (precision, *activation) = self.name, options
        x, weight = (require_tensor(name, each) for each in operands[:2])
        extras = {each.name: optional_tensor(name, each) for each in operands[2:]}
        if name == "linear" and len(weight.shape) > 2:
            raise refusal(name, "weight must be a matrix or a vector", x, weight)
        check_dtypes(name, dtypes.FLOATS if activation else MULTIPLIED, x, weight, *extras.values())
        if activation and activation[0] not in _ACTIVATIONS:
            raise ValueError(
                f"{name}: activation is {activation[0]!r}, and must be in {_ACTIVATIONS}"
            )
        return contract(
            name,
            x,
            weight,
            to,
            by_rows=True,
            extras=extras,
            activation=next(iter(activation), None) or "none",
            vendor=by_cublas(F.linear, x.dtype)
            if name == "linear" and _is_one_call(x, weight, extras["bias"])
            else None,
            **arithmetic(x.dtype, precision),
        )


def _is_one_call(x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None) -> bool:
    """Otherwise PyTorch rounds the product before it adds the bias."""
    is_flat = len(x.shape) == 2 or (len(x.shape) == 3 and x.strides == dense_strides(x.shape))
    return len(weight.shape) == 2 and (bias is None or (is_flat and bias.strides == (1,)))


class _MixedLinear(Op[Product]):
    optional = ("bias",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, bias = self.name, optional_tensor(self.name, operands[2])
        x, weight = (require_tensor(name, each) for each in operands[:2])
        if len(weight.shape) != 2:
            raise refusal(name, "weight must be a matrix", x, weight)
        check_dtypes(name, (torch.float16, torch.bfloat16), x, weight)
        dtype, allowed = options[0] or x.dtype, (x.dtype, torch.float32)
        check_result_dtype(name, dtype, allowed)
        if bias:
            check_dtype(name, bias, allowed)
        fields = {"extras": {"bias": bias}, **arithmetic(x.dtype)}
        return contract(name, x, weight, to, by_rows=True, dtype=dtype, **fields)


class _ScaledMm(Op[Product]):
    optional = ("bias",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, (dtype,), bias = self.name, options, optional_tensor(self.name, operands[4])
        a, b, scale_a, scale_b = (require_tensor(name, each) for each in operands[:4])
        if min(len(a.shape), len(b.shape)) < 2:
            raise refusal(name, "the operands must be matrices, or batches of them", a, b)
        if not {a.dtype, b.dtype} <= set(dtypes.FLOAT8):
            raise NotImplementedError(f"{name}: the operands must be float8: {shown(a, b)}")
        if dtype not in _SCALED_RESULTS:
            raise TypeError(
                f"{name}: out_dtype is {dtype}, and must be one of {dtypes.names(_SCALED_RESULTS)}"
            )
        for scale, side, shape in (
            (scale_a, a, (*a.shape[:-1], 1)),
            (scale_b, b, (*b.shape[:-2], 1, b.shape[-1])),
        ):
            check_dtype(name, scale, (torch.float32,))
            if scale.numel != 1 and not (
                len(scale.shape) > 1 and broadcasts_to(scale.shape, shape)
            ):
                cause = (
                    f"{scale.name} must be one element, or matrices that broadcast to {list(shape)}"
                )
                raise refusal(name, cause, side, scale)
        if bias:
            check_dtype(name, bias, _SCALED_RESULTS)
        extras = {"alpha": scale_a, "scale": scale_b, "bias": bias}
        vendor = (
            _by_cublaslt(dtype) if _cublaslt_takes(a, b, scale_a, scale_b, bias, dtype) else None
        )
        return contract(
            name, a, b, to, dtype=dtype, extras=extras, vendor=vendor, **arithmetic(a.dtype)
        )


def _has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _cublaslt_takes(
    a: TensorInfo,
    b: TensorInfo,
    scale_a: TensorInfo,
    scale_b: TensorInfo,
    bias: TensorInfo | None,
    dtype: torch.dtype,
) -> bool:
    if len(a.shape) > 2 or len(b.shape) > 2:
        return False
    (_, k), (_, n) = a.shape, b.shape
    is_laid_out = (a.strides, b.strides) == ((k, 1), (1, k)) and not (
        a.phase or b.phase or k % 16 or n % 16
    )
    is_plain = bias is None or (
        (bias.dtype, bias.shape, bias.strides, bias.phase, bias.neg)
        == (dtype, (n,), (1,), 0, False)
        and dtype.itemsize == 2
    )
    is_whole = all(
        each.numel == 1 and not each.is_lazy and not each.phase for each in (scale_a, scale_b)
    )
    return (
        _has_float8(a.device)
        and k > 0
        and is_laid_out
        and is_plain
        and is_whole
        and torch.float8_e4m3fn in (a.dtype, b.dtype)
    )


def _by_cublaslt(dtype: torch.dtype) -> Callable[..., Tensor]:
    def call(operands: tuple[Any, ...], out: None) -> Tensor:
        a, b, scale_a, scale_b, bias = operands
        return compat.scaled_mm(a, b, scale_a.view(()), scale_b.view(()), bias, out_dtype=dtype)

    return call


_linear = _Linear(
    "linear",
    operands=("input", "weight", "bias"),
    options=("precision",),
    variants=ARITHMETIC_VARIANTS,
)
_linear_act = _Linear(
    "linear_act",
    operands=("x", "weight", "bias"),
    options=("precision", "activation"),
    variants=_FUSED_VARIANTS,
)
_linear_residual = _Linear(
    "linear_residual",
    operands=("x", "weight", "residual", "bias"),
    options=("precision",),
    variants=_FUSED_VARIANTS,
)
_mixed_linear = _MixedLinear(
    "mixed_linear", operands=("x", "weight", "bias"), options=("dtype",), variants=_FUSED_VARIANTS
)
_scaled_mm = _ScaledMm(
    "scaled_mm",
    operands=("a", "b", "scale_a", "scale_b", "bias"),
    options=("out_dtype",),
    variants=[each for each in ARITHMETIC_VARIANTS if each is not FEW_ROWS],
)


def _over_rows(bias: Tensor | None, x: Tensor, weight: Tensor) -> Tensor | None:
    """Beside a batch of weights, a bias with one dimension fewer has a vector for each of them."""
    rank = getattr(weight, "ndim", 0)
    if (
        rank > 2
        and isinstance(bias, Tensor)
        and bias.ndim == rank - 1
        and getattr(x, "ndim", 0) > 1
    ):
        return bias.unsqueeze(-2)
    return bias


@operation(gradient="products.LINEAR")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, as `torch.nn.functional.linear`."""
    return _linear.run((input, weight, bias), (matmul_precision(),))


@operation(gradient="products.LINEAR_ACT")
def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = "gelu"
) -> Tensor:
    """`activation(x @ weight.mT + bias)`. `weight` and `bias` may be batches of them.

    `activation` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
    """
    bias = _over_rows(bias, x, weight)
    return _linear_act.run((x, weight, bias), (matmul_precision(), activation))


@operation(gradient="products.LINEAR_RESIDUAL")
def linear_residual(
    x: Tensor, weight: Tensor, residual: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`x @ weight.mT + bias + residual`. `weight` and `bias` may be batches of them.

    The residual broadcasts to the result.
    """
    bias = _over_rows(bias, x, weight)
    return _linear_residual.run((x, weight, residual, bias), (matmul_precision(),))


@operation(is_internal=True)
def mixed_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`linear` of halves, whose `bias` and whose result's `dtype` may each be float32."""
    return _mixed_linear.run((x, weight, bias), (dtype,))


@operation
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for float8 matrices or batches of them.

    A scale is float32. It has one element, or one for each matrix as [..., 1, 1], or one for each
    row of `a` as [..., M, 1] and for each column of `b` as [..., 1, N].
    """
    bias = _over_rows(bias, a, b)
    return _scaled_mm.run((a, b, scale_a, scale_b, bias), (out_dtype,))
