"""Gradients of the ops that copy, join and rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuned_kernels.gradients.tensors import is_empty, reshaped
from tuned_kernels.reduce import sum
from tuned_kernels.runtime.gradient import by_operand

Shape = Sequence[int]


def _of_cat(grad: Tensor, dim: int, tensors_shape: Sequence[Shape]) -> list[Tensor | None]:
    pieces: list[Tensor | None] = []
    start = 0
    for shape in tensors_shape:
        pieces.append(None if is_empty(shape) else grad.narrow(dim, start, shape[dim]))
        start += 0 if is_empty(shape) else shape[dim]
    return pieces


def _of_tile(grad: Tensor, input_shape: Shape) -> Tensor:
    sizes = [1] * (grad.ndim - len(input_shape)) + list(input_shape)
    split = [n for tiled, own in zip(grad.shape, sizes, strict=True) for n in (tiled // own, own)]
    return sum(reshaped(grad, *split), tuple(range(0, len(split), 2)))


def _of_even_repeats(grad: Tensor, repeats: int, dim: Any, input_shape: Shape) -> Tensor:
    cut = len(input_shape) if dim is None else dim % len(input_shape) + 1
    return sum(reshaped(grad, *input_shape[:cut], repeats, *input_shape[cut:]), cut)


CAT = by_operand(tensors=_of_cat)
TILE = by_operand(input=_of_tile)
REPEAT_INTERLEAVE = by_operand(input=_of_even_repeats)
