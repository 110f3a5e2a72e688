"""The norms' rules for shapes: which dimensions make a row, and how a weight lies along them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.operands import (
    WIDEST_ACCESS,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    optional_tensor,
)

_PARAMETERS = ("weight", "bias")
_WIDEST_PACK = 8


class RowLayout(NamedTuple):
    """A row's `dims`, in a `view` of the tensors in which they broadcast.

    Each element of a weight or a bias stands for a `run` of columns.
    """

    dims: tuple[int, ...]
    view: Callable[[TensorInfo], TensorInfo] = lambda tensor: tensor
    run: int = 1


# It takes an op's name, its input, its tensors by name and its first option.
Extent = Callable[[str, TensorInfo, Mapping[str, TensorInfo], Any], RowLayout]


def given_tensors(op: str, operands: Sequence[Operand]) -> dict[str, TensorInfo]:
    """The operands that were given, by name. They must be on one device."""
    present = filter(None, (optional_tensor(op, each) for each in operands))
    given = {each.name: each for each in present}
    common_device(op, given.values())
    return given


def given_floats(op: str, operands: Sequence[Operand], lead: str) -> dict[str, TensorInfo]:
    """As `given_tensors`. All but a weight and a bias have `lead`'s shape."""
    given = given_tensors(op, operands)
    for each in given.values():
        check_dtype(op, each, dtypes.STORED_FLOATS, NotImplementedError)
        if each.name not in _PARAMETERS and each.shape != given[lead].shape:
            raise RuntimeError(
                f"{op}: {each.name} has shape {list(each.shape)}, and must have "
                f"{list(given[lead].shape)} as {lead} does"
            )
    return given


def last_dims(
    op: str, input: TensorInfo, given: Mapping[str, TensorInfo], extent: tuple[int, ...]
) -> RowLayout:
    shape, rank = input.shape, len(input.shape)
    if not extent or shape[-len(extent) :] != extent:
        error = ValueError if len(extent) > rank and "rms" in op else RuntimeError
        raise error(
            f"{op}: normalized_shape is {list(extent)}, and must be the last one or more sizes of "
            f"{input.name}, which has shape {list(shape)}"
        )
    _check_parameters(op, given, extent)
    return RowLayout(tuple(range(rank - len(extent), rank)))


def channel_groups(
    op: str, input: TensorInfo, given: Mapping[str, TensorInfo], groups: int
) -> RowLayout:
    """A row is one sample's group of channels, with all their positions."""
    shape = input.shape
    if len(shape) < 2:
        raise RuntimeError(f"{op}: input has shape {list(shape)}, and needs a batch and channels")
    check_groups(op, groups, shape[1], shape)
    _check_parameters(op, given, shape[1:2])
    channels, positions = shape[1] // groups, math.prod(shape[2:])

    def grouped(tensor: TensorInfo) -> TensorInfo:
        sizes, steps = tensor.shape, tensor.strides
        if len(sizes) == 1:
            ones = (1,) * (len(shape) - 2)
            sizes, steps = (1, *sizes, *ones), (0, *steps, *ones)
        return replace(
            tensor,
            shape=(sizes[0], groups, channels, *sizes[2:]),
            strides=(steps[0], channels * steps[1], *steps[1:]),
        )

    def flattened(tensor: TensorInfo) -> TensorInfo:
        width, step = channels * positions, tensor.strides[0]
        if len(tensor.shape) == 1:
            return replace(tensor, shape=(1, groups, width), strides=(0, channels * step, step))
        return replace(tensor, shape=(shape[0], groups, width), strides=(step, width, 1))

    # A row that keeps its channels apart has no packs, unless they end where a channel does.
    images = (each for name, each in given.items() if name not in _PARAMETERS)
    straddles = positions > _WIDEST_PACK and positions * input.dtype.itemsize % WIDEST_ACCESS
    if straddles and all(each.strides[1:] == dense_strides(shape[1:]) for each in images):
        return RowLayout((2,), flattened, positions)
    return RowLayout(tuple(range(2, len(shape) + 1)), grouped)


def check_groups(op: str, groups: int, channels: int, shape: Sequence[int]) -> None:
    if groups < 1 or channels % groups:
        raise RuntimeError(
            f"{op}: num_groups is {groups}, and must divide the {channels} channels of input, "
            f"which has shape {list(shape)}"
        )


def _check_parameters(op: str, given: Mapping[str, TensorInfo], shape: tuple[int, ...]) -> None:
    for each in filter(None, map(given.get, _PARAMETERS)):
        if each.shape != shape:
            raise RuntimeError(
                f"{op}: {each.name} has shape {list(each.shape)}, and must have {list(shape)}"
            )
