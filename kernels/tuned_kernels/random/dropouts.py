"""`dropout`. Its backward makes the mask again from the seed, so no mask is ever stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.random.domains import ValueOutOfRange
from tuned_kernels.random.seeds import next_seed
from tuned_kernels.random.template import Sample, Sampler, device_of
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.dtypes import FLOATS
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.parsing import real
from tuned_kernels.runtime.public import operation


class _Dropout(Sample):
    out_name = "input"

    def strides(self, shape: Sequence[int], tensors: Sequence[TensorInfo]) -> tuple[int, ...]:
        return layout.elementwise_strides(shape, tensors, beside_number=False)


_dropout = _Dropout(
    "dropout",
    Sampler("bits(stream)", "input * (happens(noise, p) ? 0 : scale)"),
    dict.fromkeys(("input", "p", "scale")),
)


def _masked(input: Tensor, p: float, inplace: bool, key: int | Tensor, call: int) -> Tensor:
    operands = key, call, input, p, 1 / (1 - p) if p < 1 else 0.0
    return _dropout.run(operands, (None, None, input.device), input if inplace else None)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, input: Tensor, p: float, inplace: bool, key: int | Tensor, call: int
    ) -> Tensor:
        context.mask = p, False, key, call
        if inplace:
            context.mark_dirty(input)
        return _masked(input, p, inplace, key, call)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _apply(*gradients, *context.mask), None, None, None, None


def _apply(input: Tensor, *mask: Any) -> Tensor:
    if input.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(input, *mask)  # type: ignore[no-untyped-call]
    return _masked(input, *mask)


@operation(gradient=NoRules.BY_TORCH)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    It is `torch.nn.functional.dropout`, and has gradients of every order.
    """
    chance = real("dropout", "p", p)
    if not 0 <= chance <= 1:
        raise ValueOutOfRange(f"dropout: p must be from 0 to 1, and is {p}")
    if not (training and chance) and isinstance(input, Tensor):
        return input
    device = device_of("dropout", input, FLOATS)
    if inplace and input.requires_grad and input.is_leaf and torch.is_grad_enabled():
        raise RuntimeError("dropout: input is a leaf that requires grad, so it cannot be inplace")
    return _apply(input, chance, inplace, *next_seed("dropout", None, device))
