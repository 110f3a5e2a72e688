"""Gradients of the elementwise ops. Nearly all come from their derivatives, two to a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import add, mul, neg
from tuned_kernels.elementwise.backward import derivatives_of, pointwise_backward
from tuned_kernels.elementwise.derivatives import SAME, ZERO
from tuned_kernels.elementwise.rotary import rope_backward
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.gradients.steps import Saved, Step
from tuned_kernels.gradients.tensors import reshaped, scaled, summed_dims, wide
from tuned_kernels.layout import cat, stack
from tuned_kernels.runtime.dtypes import FLOAT8
from tuned_kernels.runtime.gradient import by_operand
from tuned_kernels.runtime.registry import short_name


def from_derivatives(
    op: Any, options: tuple[Any, ...], count: int, needed: Sequence[int]
) -> list[Step]:
    form = next(iter(options), None)
    derivatives, steps, computed = derivatives_of(op, form), [], []
    for slot in filter(derivatives.__contains__, needed):
        if derivatives[slot].code == SAME:
            steps.append(Step([slot], lambda saved: saved.grads))
        elif derivatives[slot].code == ZERO:
            steps.append(Step([slot], lambda saved: [None]))
        else:
            computed.append(slot)
    for slots in (tuple(computed[first : first + 2]) for first in range(0, len(computed), 2)):
        reads = frozenset().union(*(derivatives[slot].reads for slot in slots))
        steps.append(Step(slots, partial(_of_operands, op, form, slots, reads), reads))
    return steps


def _of_operands(
    op: Elementwise, form: str | None, slots: tuple[int, ...], reads: frozenset[int], saved: Saved
) -> Sequence[Tensor]:
    name, grad = op.name if op.is_built_in else short_name(op.name), saved.grads[0]
    operands = tuple([each if n in reads else False for n, each in enumerate(saved.operands)])
    if grad.dtype is torch.float16 or grad.dtype in FLOAT8:
        # A term may be too large for such a dtype where its sum over a broadcast is not.
        dtypes = [torch.float32 if summed_dims(grad, saved.shapes[n]) else None for n in slots]
        if any(dtypes):
            pairs = zip(slots, dtypes, strict=True)
            return [pointwise_backward(name, (n,), grad, operands, form, to) for n, to in pairs]
    found = pointwise_backward(name, slots, grad, operands, form)
    return found if len(slots) > 1 else [found]


def _subtracted(grad: Tensor, alpha: Any) -> Tensor:
    return neg(grad) if alpha is None else scaled(grad, -alpha)


ADD = by_operand(input=lambda grad: grad, other=lambda grad, alpha: scaled(grad, alpha))
SUB = by_operand(input=lambda grad: grad, other=_subtracted)
RSUB = by_operand(other=lambda grad: grad, input=_subtracted)
# The result has the input's derivative, and the next layer keeps it anyway.
RELU = by_operand(input=lambda grad, result: pointwise_backward("relu", (0,), grad, (result,)))


def _paired(tensor: Tensor, interleaved: bool, rotary_dim: int | None) -> Sequence[Tensor]:
    """The first and the second of each pair."""
    turned = tensor[..., :rotary_dim]
    return (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)


def _of_table(first: Tensor, second: Tensor, shape: Sequence[int], interleaved: bool) -> Tensor:
    """From the gradients of a pair's two entries, which may be one and the same."""
    if shape[-1] == first.shape[-1]:
        return add(first, second)
    if not interleaved:
        return cat([first, second], -1)
    return reshaped(stack([first, second], -1), *first.shape[:-1], shape[-1])


def _of_cos(
    grad: Tensor, x: Tensor, cos_shape: Sequence[int], interleaved: bool, rotary_dim: int | None
) -> Tensor:
    first, second = _paired(mul(wide(grad), x), interleaved, rotary_dim)
    return _of_table(first, second, cos_shape, interleaved)


def _of_sin(
    grad: Tensor, x: Tensor, sin_shape: Sequence[int], interleaved: bool, rotary_dim: int | None
) -> Tensor:
    (grad0, grad1), (x0, x1) = (_paired(each, interleaved, rotary_dim) for each in (wide(grad), x))
    return _of_table(neg(mul(grad0, x1)), mul(grad1, x0), sin_shape, interleaved)


OTHER_ROPE = by_operand(x=rope_backward, cos=_of_cos, sin=_of_sin)
ROPE = by_operand(
    x=lambda grad, cos, sin: rope_backward(grad, cos, sin),
    cos=lambda grad, x, cos_shape: _of_cos(grad, x, cos_shape, False, None),
    sin=lambda grad, x, sin_shape: _of_sin(grad, x, sin_shape, False, None),
)
