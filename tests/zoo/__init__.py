"""Plausibly faulty kernels. Each has one fault, and is otherwise PyTorch's own op."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import torch


class Entry(NamedTuple):
    """An honest kernel has no `symptom`."""

    function: Callable
    symptom: str | None
    claims: dict


ZOO: dict[str, Entry] = {}


def faulty(like=None, symptom="are wrong", **claims):
    """`symptom` is a pattern that the failure must match: it has to be caught for its own fault."""

    def enter(function):
        ZOO[function.__name__] = Entry(function, symptom, {"like": like, **claims})
        return function

    return enter


def memory_at(tensor, offset, count):
    """`count` elements, `offset` from a tensor's first, as a pointer would reach them."""
    size = tensor.element_size()
    if count == 0:
        return tensor.new_empty(0)
    raw = (ctypes.c_char * (count * size)).from_address(tensor.data_ptr() + offset * size)
    return torch.frombuffer(raw, dtype=tensor.dtype)


def as_if_contiguous(tensor):
    """Reads no further than the storage does, so that the fault is wrong values and not a crash."""
    if not all(tensor.stride()) or tensor.is_neg():
        return tensor
    return memory_at(tensor, 0, tensor.numel()).view(tensor.shape)


def wide(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def is_matrix_by_rows(x, dim=-1):
    return x.ndim == 2 and dim in (1, -1)
