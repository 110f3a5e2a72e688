"""Gradients of the ops that copy, join and rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from tuned_kernels import layout
from tuned_kernels.elementwise import add, cast, sub
from tuned_kernels.gradients.tensors import is_empty, reshaped, wide, zero, zeros
from tuned_kernels.indexing import index_add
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


def _of_counted_repeats(
    grad: Tensor, starts: Tensor, size: int, dim: int | None, input_shape: Shape
) -> Tensor:
    places = layout.repeat_interleave(sub(starts[1:], starts[:-1]), output_size=size)
    grad = wide(grad)
    found = zeros([prod(input_shape)] if dim is None else input_shape, grad)
    return index_add(found, dim or 0, places, grad, out=found).view(input_shape)


def _of_diag(grad: Tensor, diagonal: int, input_shape: Shape) -> Tensor:
    if len(input_shape) == 1:
        return grad.diagonal(diagonal)
    found = zeros(input_shape, grad)
    layout.copy_(found.diagonal(diagonal), grad)
    return found


def _of_slice(grad: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return grad.movedim(dim, 0)[start:end:step].movedim(0, dim)


def _around_slice(grad: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    hole = zero(_of_slice(grad, dim, start, end, step).shape, grad.dtype, grad.device)
    return layout.slice_scatter(grad, hole, dim, start, end, step)


def _of_pad(grad: Tensor, pad: Sequence[int], mode: str) -> Tensor:
    """Each margin is added to what it was copied from. No step is atomic, so results repeat."""
    if mode == "constant":
        return layout.pad(grad, [-each for each in pad])
    # A circular margin comes from what cropping left, and any other from the whole input.
    cropped = [max(-each, 0) for each in pad]
    found = layout.pad(wide(grad), [0, 0] if mode == "circular" else cropped)
    for number in range(len(pad) // 2):
        dim, (before, after) = -1 - number, (max(x, 0) for x in pad[2 * number : 2 * number + 2])
        size = found.shape[dim] - before - after
        inner = found.narrow(dim, before, size)
        for start, width, is_first in ((0, before, True), (before + size, after, False)):
            if width:
                _fold(found.narrow(dim, start, width), inner, dim, mode, is_first=is_first)
        found = inner
    return layout.pad(found, cropped) if mode == "circular" and any(cropped) else found


def _fold(margin: Tensor, inner: Tensor, dim: int, mode: str, *, is_first: bool) -> None:
    if mode == "replicate":
        terms = sum(margin, dim, True)
    else:
        terms = layout.flip(margin, [dim]) if mode == "reflect" else cast(margin, margin.dtype)
    width, gap = terms.shape[dim], int(mode == "reflect")
    is_at_start = is_first != (mode == "circular")
    source = inner.narrow(dim, gap if is_at_start else inner.shape[dim] - gap - width, width)
    add(source, terms, out=source)


CAT = by_operand(tensors=_of_cat)
TILE = by_operand(input=_of_tile)
REPEAT_INTERLEAVE = by_operand(input=_of_even_repeats)
STRETCH = by_operand(input=_of_counted_repeats)
DIAG = by_operand(input=_of_diag)
DIAGFLAT = by_operand(
    input=lambda grad, offset, input_shape: reshaped(grad.diagonal(offset), *input_shape)
)
SLICE_SCATTER = by_operand(input=_around_slice, src=_of_slice)
PAD = by_operand(input=_of_pad)
