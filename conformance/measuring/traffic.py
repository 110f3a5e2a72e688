"""The bytes that a call must read and write once. Over a copy's rate, they give its roof."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tuned_kernels._torch_compat import tree_leaves
from tuned_kernels.runtime import sparsity


def least_bytes(op: str, args: Any, kwargs: Any, result: object) -> int:
    inputs = {name: value for name, value in kwargs.items() if name != "out"}
    total = sum(map(distinct_bytes, tree_leaves((args, inputs, result))))
    return total - _UNREAD[op](*args, **inputs) if op in _UNREAD else total


def distinct_bytes(value: object) -> int:
    if not isinstance(value, Tensor):
        return 0
    if sparsity.is_sparse(value):
        return sum(map(distinct_bytes, sparsity.parts(value)))
    sizes = (
        size if step else min(size, 1)
        for size, step in zip(value.shape, value.stride(), strict=True)
    )
    return math.prod(sizes) * value.dtype.itemsize


def _rows_not_picked(input: Tensor, dim: int, index: Tensor) -> int:
    """A gather reads each distinct row once. Along the last dimension, whole lines come anyway."""
    if input.ndim == 0 or not input.numel() or input.stride(dim) == 1:
        return 0
    rows = input.shape[dim]
    return distinct_bytes(input) * (rows - len(index.long().unique())) // rows


# What an op is given but need not read.
_UNREAD: dict[str, Callable[..., int]] = {"index_select": _rows_not_picked}
