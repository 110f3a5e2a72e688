"""The strides that PyTorch gives a result, by its rules for memory formats."""

from __future__ import annotations

from collections.abc import Sequence

from tuned_kernels.runtime import layout


def format_strides(shape: Sequence[int], *, channels_last: bool) -> tuple[int, ...]:
    return layout.dense_strides(shape, _channels_last_order(len(shape)) if channels_last else None)


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether strides grow in channels-last order. Where sizes of 1 leave that open, they don't."""
    if len(shape) not in (4, 5) or not strides[1] or not all(shape):
        return False
    reach = strides[1]
    for dim in _channels_last_order(len(shape)):
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True


def _channels_last_order(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]
