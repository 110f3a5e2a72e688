"""Gradients of the ops that copy, join and rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tuned_kernels.gradients.rules import derivatives
from tuned_kernels.gradients.tensors import is_empty, reshaped
from tuned_kernels.layout import flip, roll, tril, triu
from tuned_kernels.reduce import sum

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


derivatives("contiguous", x=lambda grad: grad)
derivatives("copy_", src=lambda grad: grad)
derivatives("fill_", value=lambda grad: grad)
derivatives("cat", tensors=_of_cat)
derivatives("stack", tensors=lambda grad, dim: grad.unbind(dim))
derivatives("flip", input=lambda grad, dims: flip(grad, dims))
derivatives("roll", input=lambda grad, shifts, dims: roll(grad, [-n for n in shifts], dims or None))
derivatives("triu", input=lambda grad, diagonal: triu(grad, diagonal))
derivatives("tril", input=lambda grad, diagonal: tril(grad, diagonal))
derivatives("tile", input=_of_tile)
derivatives("repeat_interleave", input=_of_even_repeats)
