"""Shapes and strides: broadcasting, PyTorch's output strides, and merging dimensions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuned_kernels.runtime.operands import TensorInfo


class Dim(NamedTuple):
    """One dimension of an iteration space, with a stride for each tensor. The output is first."""

    size: int
    strides: tuple[int, ...]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def power_of_two(least: int) -> int:
    """The smallest that is no less than `least`."""
    return 1 << max(least - 1, 0).bit_length()


def power_of_two_within(most: int) -> int:
    """The largest that is no more than `most`."""
    return 1 << (most.bit_length() - 1)


def sliced(size: int, start: int | None, stop: int | None, step: int) -> tuple[int, int]:
    """Where a slice starts, and its length. A `range` would fix a symbolic size."""

    def clamped(bound: int) -> int:
        return max(bound + size, 0) if bound < 0 else min(bound, size)

    first, end = clamped(start) if start else 0, size if stop is None else clamped(stop)
    return first, ceil_div(max(end - first, 0), step)


def broadcast_shape(op: str, tensors: Sequence[TensorInfo]) -> tuple[int, ...]:
    shape = []
    for dim in range(-max((len(tensor.shape) for tensor in tensors), default=0), 0):
        sized = [each for each in tensors if len(each.shape) >= -dim and each.shape[dim] != 1]
        for other in sized[1:]:
            if other.shape[dim] != sized[0].shape[dim]:
                first, place = sized[0], "the last dimension" if dim == -1 else f"dimension {dim}"
                raise RuntimeError(
                    f"{op}: shapes {list(first.shape)} ({first.name}) and {list(other.shape)} "
                    f"({other.name}) do not broadcast: sizes {first.shape[dim]} and "
                    f"{other.shape[dim]} in {place}"
                )
        shape.append(sized[0].shape[dim] if sized else 1)
    return tuple(shape)


def broadcasts_to(own: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def broadcast_strides(tensor: TensorInfo, shape: Sequence[int]) -> tuple[int, ...]:
    """The tensor's strides when it is expanded to `shape`."""
    added = len(shape) - len(tensor.shape)
    kept = zip(tensor.shape, tensor.strides, shape[added:], strict=True)
    return (0,) * added + tuple(stride if own == size else 0 for own, stride, size in kept)


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists dimensions innermost first, and defaults to C order."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape))) if order is None else order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def elementwise_strides(
    shape: Sequence[int], tensors: Sequence[TensorInfo], *, beside_number: bool
) -> tuple[int, ...]:
    """The strides that PyTorch gives an elementwise result: dense, in the inputs' memory order."""
    strides = [broadcast_strides(tensor, shape) for tensor in tensors]
    if not beside_number and all(tensor.shape == tuple(shape) for tensor in tensors):
        # Memory formats take precedence. That only shows in dimensions of size 1.
        formats = [None, (1, 3, 2, 0)] if len(shape) == 4 else [None]
        for dense in (dense_strides(shape, order) for order in formats):
            if all(same_layout(shape, dense, each) for each in strides):
                return dense
        by_stride = sorted(range(len(shape)), key=strides[0].__getitem__)
        are_alike = all(each == strides[0] for each in strides)
        if are_alike and same_layout(shape, strides[0], dense_strides(shape, by_stride)):
            return strides[0]
    return dense_strides(shape, _memory_order(shape, strides))


def preserved_strides(tensor: TensorInfo) -> tuple[int, ...]:
    """Those of `tensor.clone()`: dense, in the tensor's own memory order."""
    return elementwise_strides(tensor.shape, [tensor], beside_number=False)


def same_layout(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides put each element of `shape` in the same place."""
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def lie_alike(first: TensorInfo, second: TensorInfo) -> bool:
    """Whether the two would be the very same view if they started at one address."""
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and same_layout(first.shape, first.strides, second.strides)


def _memory_order(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    """Dimensions innermost first. The first tensor that tells two apart decides between them."""

    def compare(inner: int, outer: int) -> int:
        for each in strides:
            if each[inner] and each[outer]:
                if each[inner] != each[outer]:
                    return each[inner] - each[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # The relation is not transitive, so only PyTorch's own insertion sort gives PyTorch's order.
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            verdict = compare(order[earlier], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
    return order


def make_dims(shape: Sequence[int], *strides: Sequence[int]) -> list[Dim]:
    return [Dim(size, tuple(each)) for size, *each in zip(shape, *strides, strict=True)]


def merge_dims(dims: Iterable[Dim]) -> list[Dim]:
    """The fewest dimensions that visit the same elements, in the output's memory order."""
    return merge_neighbours(sorted(dims, key=lambda dim: dim.strides[0]))


def merge_neighbours(dims: Iterable[Dim]) -> list[Dim]:
    """The fewest dimensions that visit the same elements in the same order, innermost first."""
    merged: list[Dim] = []
    for dim in (dim for dim in dims if dim.size != 1):
        if merged and dim.strides == tuple(merged[-1].size * step for step in merged[-1].strides):
            merged[-1] = Dim(merged[-1].size * dim.size, merged[-1].strides)
        else:
            merged.append(dim)
    return merged
