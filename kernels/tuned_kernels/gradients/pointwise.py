"""Gradients of the elementwise ops. Nearly all come from their slopes, two to a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import add, masked_fill, mul, neg, where
from tuned_kernels.elementwise.backward import pointwise_backward, slopes_of
from tuned_kernels.elementwise.derivatives import SAME, SLOPES, ZERO
from tuned_kernels.elementwise.rotary import rope_backward
from tuned_kernels.elementwise.rules import to_bool
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.gradients.rules import (
    RULES,
    USERS_FORMULA,
    WITHOUT_GRADIENT,
    Saved,
    Step,
    derivatives,
)
from tuned_kernels.gradients.tensors import scaled, summed_dims, wide
from tuned_kernels.layout import cat
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.registry import short_name


def _from_slopes(
    op: Any, options: tuple[Any, ...], count: int, needed: Sequence[int]
) -> list[Step]:
    form = next(iter(options), None)
    slopes, steps, computed = slopes_of(op, form), [], []
    for slot in filter(slopes.__contains__, needed):
        if slopes[slot].code == SAME:
            steps.append(Step([slot], lambda saved: saved.grads))
        elif slopes[slot].code == ZERO:
            steps.append(Step([slot], lambda saved: [None]))
        else:
            computed.append(slot)
    for slots in (tuple(computed[first : first + 2]) for first in range(0, len(computed), 2)):
        reads = frozenset().union(*(slopes[slot].reads for slot in slots))
        steps.append(Step(slots, partial(_of_operands, op, form, slots, reads), reads))
    return steps


def _of_operands(
    op: Elementwise, form: str | None, slots: tuple[int, ...], reads: frozenset[int], saved: Saved
) -> Sequence[Tensor]:
    name, grad = op.name if op.is_built_in else short_name(op.name), saved.grads[0]
    operands = tuple([each if n in reads else False for n, each in enumerate(saved.operands)])
    if grad.dtype is torch.float16:
        # A term may be too large for float16 where its sum over a broadcast is not.
        dtypes = [torch.float32 if summed_dims(grad, saved.shapes[n]) else None for n in slots]
        if any(dtypes):
            pairs = zip(slots, dtypes, strict=True)
            return [pointwise_backward(name, (n,), grad, operands, form, to) for n, to in pairs]
    found = pointwise_backward(name, slots, grad, operands, form)
    return found if len(slots) > 1 else [found]


for _name in {name.partition("/")[0] for name in SLOPES} - {"add", "sub", "relu"}:
    RULES[_name] = [_from_slopes]
RULES[USERS_FORMULA] = [_from_slopes]
WITHOUT_GRADIENT.update(
    name
    for name, op in OPS.items()
    if isinstance(op, Elementwise) and op.usual.rules.result is to_bool
)


def _subtracted(grad: Tensor, alpha: Any) -> Tensor:
    return neg(grad) if alpha is None else scaled(grad, -alpha)


derivatives("add", input=lambda grad: grad, other=lambda grad, alpha: scaled(grad, alpha))
derivatives("sub", input=lambda grad: grad, other=_subtracted)
derivatives("rsub", other=lambda grad: grad, input=_subtracted)
# The result has the input's slope, and the next layer keeps it anyway.
derivatives("relu", input=lambda grad, result: pointwise_backward("relu", (0,), grad, (result,)))
derivatives("cast", x=lambda grad: grad)
derivatives("complex", real=lambda grad: grad.real, imag=lambda grad: grad.imag)
derivatives(
    "masked_fill",
    input=lambda grad, mask: masked_fill(grad, mask, 0),
    value=lambda grad, mask: where(mask, grad, 0),
)


def _of_table(first: Tensor, second: Tensor, table_shape: Sequence[int]) -> Tensor:
    """From the gradients of a table's two halves, which may be one and the same."""
    return add(first, second) if table_shape[-1] == first.shape[-1] else cat([first, second], -1)


def _of_cos(grad: Tensor, x: Tensor, cos_shape: Sequence[int]) -> Tensor:
    first, second = mul(wide(grad), x).chunk(2, -1)
    return _of_table(first, second, cos_shape)


def _of_sin(grad: Tensor, x: Tensor, sin_shape: Sequence[int]) -> Tensor:
    (grad0, grad1), (x0, x1) = wide(grad).chunk(2, -1), x.chunk(2, -1)
    return _of_table(neg(mul(grad0, x1)), mul(grad1, x0), sin_shape)


derivatives("rope", x=rope_backward, cos=_of_cos, sin=_of_sin)
