"""Gradients of the matrix products, the layers and the convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels import elementwise
from tuned_kernels.elementwise import mul
from tuned_kernels.elementwise.backward import pointwise_backward
from tuned_kernels.gradients.tensors import reshaped, scaled, wide, zero
from tuned_kernels.layout import contiguous
from tuned_kernels.products import addmm, conv2d, linear, matmul
from tuned_kernels.products.convolution_gradients import conv2d_input, conv2d_weight
from tuned_kernels.reduce import sum
from tuned_kernels.rows.backward import activation_backward
from tuned_kernels.runtime.gradient import Gradient, by_operand, joint_rule
from tuned_kernels.runtime.observing import restated
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Number

Shape = Sequence[int]
# The activations of `linear_act` whose input is saved, each as an elementwise op and its form.
_CURVES: dict[str, tuple[str, ...]] = {
    name: (name,) for name in ("gelu", "silu", "sigmoid", "tanh")
}
_CURVES["gelu_tanh"] = "gelu", "tanh"


def _solid(grad: Tensor) -> Tensor:
    """The gradient of a sum is one value repeated, which the fast products do not take."""
    return contiguous(grad) if 0 in grad.stride() else grad


def _as_matrix(tensor: Tensor) -> Tensor:
    return reshaped(tensor, math.prod(tensor.shape[:-1]), tensor.shape[-1])


def with_both_sides(grad: Tensor, left_rank: int, right_rank: int) -> Tensor:
    """A product's gradient, with the dimensions that a vector among its operands took away."""
    grad = grad.unsqueeze(-1) if right_rank == 1 else grad
    return grad.unsqueeze(-2) if left_rank == 1 else grad


def _of_left(grad: Tensor, right: Tensor, left_shape: Shape) -> Tensor:
    grad = _solid(with_both_sides(grad, len(left_shape), right.ndim))
    return matmul(grad, right.mH if right.ndim > 1 else right.conj()[None])


def _of_right(grad: Tensor, left: Tensor, right_shape: Shape) -> Tensor:
    grad = _solid(with_both_sides(grad, left.ndim, len(right_shape)))
    if len(right_shape) <= 2:  # The sum over the batch is then a part of the product.
        left, grad = _as_matrix(left), _as_matrix(grad)
    found = matmul(left.mH if left.ndim > 1 else left.conj()[:, None], grad)
    return found if len(right_shape) > 1 else found[..., 0]


MATMUL = by_operand(
    input=lambda grad, other, input_shape: _of_left(grad, other, input_shape),
    other=lambda grad, input, other_shape: _of_right(grad, input, other_shape),
)
MM = by_operand(
    input=lambda grad, mat2: matmul(_solid(grad), mat2.mH),
    mat2=lambda grad, input: matmul(input.mH, _solid(grad)),
)
MV = by_operand(
    input=lambda grad, vec: mul(grad[:, None], vec.conj()),
    vec=lambda grad, input: matmul(input.mH, grad),
)


def _scaled_product(left: Tensor, right: Tensor, alpha: Number) -> Tensor:
    """The product is scaled before it is rounded, as it may not fit a half type until then."""
    if alpha == 1:
        return matmul(left, right)
    unread = zero((1, 1), left.dtype, left.device)
    return addmm(unread, left, right, beta=0, alpha=alpha.conjugate())


ADDMM = by_operand(
    input=lambda grad, beta: scaled(grad, beta),
    mat1=lambda grad, mat2, alpha: _scaled_product(_solid(grad), mat2.mH, alpha),
    mat2=lambda grad, mat1, alpha: _scaled_product(mat1.mH, _solid(grad), alpha),
)


def _of_features(grad: Tensor, weight: Tensor, x_shape: Shape) -> Tensor:
    if weight.ndim == 1:
        return mul(grad[..., None], weight.conj())
    if weight.ndim > 2:
        return _of_left(grad, weight.mT, x_shape)
    return matmul(_solid(grad), weight.conj())


def _of_weight(grad: Tensor, x: Tensor, weight_shape: Shape) -> Tensor:
    if len(weight_shape) > 2:
        grad = _solid(with_both_sides(grad, x.ndim, 2))
        return matmul(grad.mT, torch.atleast_2d(x).conj())
    grad = _solid(grad if len(weight_shape) > 1 else grad[..., None])
    return matmul(_as_matrix(grad).T, _as_matrix(x).conj())


LINEAR = by_operand(
    input=lambda grad, weight, input_shape: _of_features(grad, weight, input_shape),
    weight=lambda grad, input, weight_shape: _of_weight(grad, input, weight_shape),
    bias=lambda grad: grad,
)
LINEAR_RESIDUAL = by_operand(
    x=_of_features, weight=_of_weight, bias=lambda grad: grad, residual=lambda grad: grad
)


def _activate_and_keep(
    op: Op[Any], operands: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """Only ReLU's derivative follows from its result: a sigmoid rounds to 1 before it is flat."""
    if options[1] in tuple(_CURVES) and torch.is_floating_point(operands[0]):
        (name, *form), is_batch = _CURVES[options[1]], operands[1].ndim > 2
        with restated(lambda call: None):
            before = op.run(operands, (options[0], None)) if is_batch else linear(*operands)
            return getattr(elementwise, name)(before, *form), before
    result = op.run(operands, options)
    return result, result


def _of_linear_act(
    grad: Tensor,
    second_result: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Shape,
    activation: str | None,
    needs: set[str],
) -> Sequence[Tensor | None]:
    if activation is None:
        of_bias = grad
    elif activation in ("gelu_tanh", "sigmoid", "tanh"):
        name, *form = _CURVES[activation]
        grad = of_bias = pointwise_backward(
            name, (0,), grad, (second_result,), next(iter(form), None)
        )
    else:
        shape, features = grad.shape, ([None] if weight.ndim == 1 else [])
        grad, totals = activation_backward(
            grad[..., *features], second_result[..., *features], activation
        )
        grad = grad.view(shape)
        of_bias = totals if len(bias_shape) <= 1 - len(features) else grad
    return (
        _of_features(grad, weight, x.shape) if "x" in needs else None,
        _of_weight(grad, x, weight.shape) if "weight" in needs else None,
        of_bias,
    )


LINEAR_ACT = joint_rule(_of_linear_act, of=["x", "weight", "bias"]) + Gradient(
    (), _activate_and_keep
)


class _Filtering:
    """A convolution's geometry, with a batch dimension and a value for each of the others."""

    def __init__(self, weight_shape: Shape, stride: Any, padding: Any, dilation: Any) -> None:
        self.rank = len(weight_shape) - 2
        padding = padding if isinstance(padding, str) else self._in_2d(padding, 0)
        self.in_2d = self._in_2d(stride, 1), padding, self._in_2d(dilation, 1)

    def _in_2d(self, sizes: tuple[int, ...], neutral: int) -> tuple[int, ...]:
        return sizes if self.rank == 2 else (neutral, *sizes)

    def in_four_dims(self, shape: Shape) -> list[int]:
        rank = self.rank
        return [*[1] * (rank + 2 - len(shape)), *shape[:-rank], *[1] * (2 - rank), *shape[-rank:]]

    def as_images(self, tensor: Tensor) -> Tensor:
        tensor = self.batched(tensor)
        return tensor if tensor.ndim == 4 else tensor[:, :, None]

    def batched(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == self.rank + 2 else tensor[None]


def _of_image(
    grad: Tensor,
    weight: Tensor,
    input_shape: Shape,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    how = _Filtering(weight.shape, stride, padding, dilation)
    size, filters = how.in_four_dims(input_shape), how.as_images(weight)
    found = conv2d_input(size, filters, how.as_images(_solid(grad)), *how.in_2d, groups)
    return found.view(input_shape)


def _of_filters(
    grad: Tensor,
    input: Tensor,
    weight_shape: Shape,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    how = _Filtering(weight_shape, stride, padding, dilation)
    input, grad = how.as_images(input), how.as_images(_solid(grad))
    size = how.in_four_dims(weight_shape)
    return conv2d_weight(input, size, grad, *how.in_2d, groups).view(weight_shape)


def _of_bias(grad: Tensor, weight_shape: Shape) -> Tensor:
    channels = grad.ndim - len(weight_shape) + 1
    return sum(grad, [dim for dim in range(grad.ndim) if dim != channels])


CONVOLUTION = by_operand(input=_of_image, weight=_of_filters, bias=_of_bias)
# Each of those gradients is linear in both its tensors.
CONV2D_INPUT = by_operand(
    weight=lambda grad, grad_output, weight_shape, stride, padding, dilation, groups: conv2d_weight(
        grad, weight_shape, grad_output, stride, padding, dilation, groups
    ),
    grad_output=lambda grad, weight, stride, padding, dilation, groups: conv2d(
        grad, weight, None, stride, padding, dilation, groups
    ),
)
CONV2D_WEIGHT = by_operand(
    input=lambda grad, grad_output, input_shape, stride, padding, dilation, groups: conv2d_input(
        input_shape, grad, grad_output, stride, padding, dilation, groups
    ),
    grad_output=lambda grad, input, stride, padding, dilation, groups: conv2d(
        input, grad, None, stride, padding, dilation, groups
    ),
)


def _of_factor(grad: Tensor, other: Tensor, shape: Shape, *, is_outer: bool) -> Tensor:
    """In a Kronecker product each dimension is a pair: the outer factor's, and the inner one's."""
    own, theirs = ([1] * (grad.ndim - len(each)) + list(each) for each in (shape, other.shape))
    pairs = zip(*((own, theirs) if is_outer else (theirs, own)), strict=True)
    split = reshaped(wide(grad), *(size for pair in pairs for size in pair))
    spaced = other.conj().view(theirs)[(None, slice(None))[:: 1 if is_outer else -1] * grad.ndim]
    return sum(mul(split, spaced), tuple(range(is_outer, split.ndim, 2)))


KRON = by_operand(
    input=lambda grad, other, input_shape: _of_factor(grad, other, input_shape, is_outer=True),
    other=lambda grad, input, other_shape: _of_factor(grad, input, other_shape, is_outer=False),
)
KHATRI_RAO = by_operand(
    a=lambda grad, b: sum(mul(wide(grad).unflatten(0, (-1, len(b))), b.conj()), 1),
    b=lambda grad, a: sum(mul(wide(grad).unflatten(0, (len(a), -1)), a.conj()[:, None]), 0),
)
