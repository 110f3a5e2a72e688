"""The ways in which a tensor of a given shape can lie in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Geometry(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0


class Layout(NamedTuple):
    """Below `min_rank` dimensions, a layout is no different from a simpler one."""

    arrange: Callable[[Shape], Geometry]
    min_rank: int


def dense(shape: Sequence[int], outermost_first: Sequence[int] | None = None) -> Geometry:
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if outermost_first is None else outermost_first):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return Geometry(tuple(strides))


def _transposed(shape: Shape) -> Geometry:
    dims = range(len(shape))
    return dense(shape, [*dims[:-2], *reversed(dims[-2:])])


def _channels_last(shape: Shape) -> Geometry:
    dims = range(len(shape))
    return dense(shape, [*dims[:1], *dims[2:], *dims[1:2]])


def _sliced(shape: Shape) -> Geometry:
    """`x[1:, ..., 1:-2]`: rows of any width start at any alignment."""
    strides = dense([*shape[:-1], *(size + 3 for size in shape[-1:])]).strides
    return Geometry(strides, 1 + sum(strides[:-1][:1]))


def _padded(shape: Shape) -> Geometry:
    """Rows with gaps between them that still start aligned, as the halves of a projection do."""
    return dense([*shape[:-1], *(size + 8 - size % 8 for size in shape[-1:])])


def _stepped(shape: Shape) -> Geometry:
    """`x[..., ::2]`. A dimension of size 1 may have any stride, and gets one like no other."""
    pairs = zip(shape, dense(shape).strides, strict=True)
    return Geometry(tuple(7 if size == 1 else 2 * stride for size, stride in pairs))


def _offset(shape: Shape) -> Geometry:
    """`x[1:]`, reshaped: contiguous, but off every vector's alignment."""
    return Geometry(dense(shape).strides, 1)


def _far(shape: Shape) -> Geometry:
    """A few slices of a vast tensor: the last lies more than 2^31 elements from the first."""
    strides = list(dense(shape).strides)
    if outermost := [dim for dim, size in enumerate(shape) if size > 1][:1]:
        (dim,) = outermost
        strides[dim] = max(strides[dim], (2**31 // (shape[dim] - 1) // 16 + 1) * 16)
    return Geometry(tuple(strides))


def expand(shape: Shape, *, last: bool) -> Geometry:
    """A zero stride in the first, or the last, dimension that has several elements."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    repeated = dims[-1:] if last else dims[:1]
    strides = dense([1 if dim in repeated else size for dim, size in enumerate(shape)]).strides
    return Geometry(tuple(0 if dim in repeated else step for dim, step in enumerate(strides)))


LAYOUTS = {
    "contiguous": Layout(dense, 0),
    "transposed": Layout(_transposed, 2),
    "sliced": Layout(_sliced, 1),
    "padded": Layout(_padded, 2),
    "stepped": Layout(_stepped, 1),
    "offset": Layout(_offset, 0),
    "expanded": Layout(lambda shape: expand(shape, last=False), 1),
    "channels_last": Layout(_channels_last, 3),
    # As `z.conj()` is for complex numbers, and `z.conj().imag` for floats.
    "lazy": Layout(_stepped, 0),
    "far": Layout(_far, 2),
}
# Only a lead tensor lies far apart, as each that does takes gigabytes of address space.
NEAR_LAYOUTS = tuple(name for name in LAYOUTS if name != "far")
