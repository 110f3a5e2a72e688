"""Whether strided tensors share memory, answered exactly by NumPy's solver."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy
import torch

# The problem is NP-complete in general. Layouts that need more steps count as overlapping.
_MAX_WORK = 1_000_000
_ORIGIN = 1 << 56


class Strided(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def overlap(first: Strided, second: Strided, distance: int) -> bool:
    """Whether the two share a byte, when `second` starts `distance` bytes after `first`."""
    pair = _phantom(first, _ORIGIN), _phantom(second, _ORIGIN + distance)
    try:
        return numpy.shares_memory(*pair, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True


def overlaps_itself(tensor: Strided) -> bool:
    """Whether two elements lie at one address."""
    if _is_nested(tensor):
        return False
    # Two such elements first differ in some dimension, and one can be slid to its start.
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
        if size > 1 and 0 not in tensor.shape:
            inner, strides = tensor.shape[dim + 1 :], tensor.strides[dim:]
            head = _View((1, *inner), strides, tensor.dtype)
            tail = _View((size - 1, *inner), strides, tensor.dtype)
            if overlap(head, tail, int(stride) * tensor.dtype.itemsize):
                return True
    return False


def _is_nested(tensor: Strided) -> bool:
    """Whether each stride steps past the smaller ones. Unlike the solver, this takes symbols."""
    span = 1
    for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if size > 1:
            if stride < span:
                return False
            span = stride * size
    return True


def _phantom(tensor: Strided, address: int) -> numpy.ndarray[Any, Any]:
    """An array with the tensor's geometry at an address that is never read."""
    size = tensor.dtype.itemsize
    dims = [(n, stride) for n, stride in zip(tensor.shape, tensor.strides, strict=True) if n != 1]
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": tuple(int(n) for n, _ in dims),
        "strides": tuple(int(stride) * size for _, stride in dims),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
