"""The places that a key names, worked out once for each plan from its pattern."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch

from tuned_kernels.indexing.keys import INTEGER, TENSOR, UNREAD, WHOLE, Mask, Pattern
from tuned_kernels.indexing.places import Pick, Places, Run
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.errors import IndexOutOfRange
from tuned_kernels.runtime.operands import Operand, TensorInfo, check_index_dtype, require_tensor
from tuned_kernels.runtime.promotion import Encoder

T = TypeVar("T")


class _Sliced(NamedTuple):
    """A dimension that a slice or a None makes, with its stride in a view of the tensor."""

    size: int
    run: Run | None
    stride: int


class KeyReader:
    """Works out the places that a key names, by PyTorch's rules.

    Integers drop their dimension first. The index tensors then broadcast to one block of
    dimensions, which stands in their place if they are neighbours and otherwise comes first.
    """

    def __init__(
        self, op: str, tensor: TensorInfo, pattern: Pattern, operands: Sequence[Operand]
    ) -> None:
        self._op, self._tensor, self._operands = op, tensor, iter(operands)
        self._dim = 0
        self._sliced: list[_Sliced] = []
        self._starts: dict[int, int] = {}
        self._fixed: dict[int, int] = {}
        # Each index's dimension in the tensor, if it has one, and the column that it is in.
        self._indices: list[tuple[int | None, TensorInfo, int]] = []
        self._block_places: set[int] = set()
        self.encoders: dict[int, Encoder] = {}

        unnamed = len(tensor.shape) - sum(map(_dims_named, pattern))
        if unnamed < 0:
            raise IndexError(
                f"{op}: key indexes {len(tensor.shape) - unnamed} dimensions, and x has shape "
                f"{list(tensor.shape)}"
            )
        if pattern.count(...) > 1:
            raise IndexError(f"{op}: key may hold only one ellipsis")
        for number, entry in enumerate(pattern if ... in pattern else (*pattern, ...)):
            for each in [WHOLE] * unnamed if entry is ... else [entry]:
                self._read(each, f"key[{number}]")

        try:
            self._block = layout.broadcast_shape(op, [index for _, index, _ in self._indices])
        except RuntimeError as error:
            raise IndexError(*error.args) from None
        self._block_at = min(self._block_places) if len(self._block_places) == 1 else 0

    @cached_property
    def places(self) -> Places:
        nothing = [0] * len(self._sliced)
        picks = [
            Pick(
                dim,
                index,
                self._around(nothing, layout.broadcast_strides(index, self._block)),
                start,
            )
            for dim, index, start in self._indices
            if dim is not None
        ]
        shape = self._around([each.size for each in self._sliced], self._block)
        runs = self._around([each.run for each in self._sliced], [None] * len(self._block))
        return Places(shape, runs, picks, wraps=True, starts=self._starts, fixed=self._fixed)

    def result_strides(self) -> tuple[int, ...]:
        """PyTorch lays `tensor[key]` out as it would an elementwise op on views of these tensors.

        Even their strides in dimensions of size 1 bear on that, so it makes the indices' views.
        """
        shape = self.places.shape
        strides = self._around([each.stride for each in self._sliced], [0] * len(self._block))
        views = [replace(self._tensor, shape=shape, strides=strides)]
        padded = self._around([1] * len(self._sliced), self._block)
        for _, index, _ in self._indices:
            placeholder = torch.empty_strided(index.shape, index.strides, device="meta")
            view = placeholder.expand(self._block).view(padded)
            views.append(replace(index, shape=padded, strides=view.stride()))
        return layout.elementwise_strides(shape, views, beside_number=False)

    def _around(self, sliced: Sequence[T], block: Sequence[T]) -> tuple[T, ...]:
        """Something for each dimension of the places, given in two parts."""
        return (*sliced[: self._block_at], *block, *sliced[self._block_at :])

    def _read(self, entry: Any, name: str) -> None:
        if entry is None:
            rest = self._tensor.shape[self._dim :]
            stride = rest[0] * self._tensor.strides[self._dim] if rest else 1
            self._sliced.append(_Sliced(1, None, stride))
        elif isinstance(entry, bool):  # A new dimension, of which it picks the one element or none.
            self._add_index(
                None, replace(self._tensor, name=name, shape=(int(entry),), strides=(1,))
            )
        elif isinstance(entry, Mask):
            self._read_mask(entry.shape, name)
        elif entry in (TENSOR, UNREAD):
            index = replace(require_tensor(self._op, next(self._operands)), name=name)
            check_index_dtype(self._op, index, IndexError)
            self._add_index(self._dim, index)
        elif entry == INTEGER:
            slot, size = next(self._operands).slot, self._tensor.shape[self._dim]
            self._fixed[self._dim] = slot
            self.encoders[slot] = partial(_from_start, self._op, name, self._dim, size)
        else:
            self._read_slice(slice(*entry), name)
        self._dim += _dims_named(entry)

    def _read_slice(self, entry: slice, name: str) -> None:
        if entry.step is not None and entry.step <= 0:
            raise ValueError(f"{self._op}: {name} has step {entry.step}, which must be positive")
        size, step = self._tensor.shape[self._dim], entry.step or 1
        self._starts[self._dim], count = layout.sliced(size, entry.start, entry.stop, step)
        stride = step * self._tensor.strides[self._dim]
        self._sliced.append(_Sliced(count, Run(self._dim, step), stride))

    def _read_mask(self, shape: tuple[int, ...], name: str) -> None:
        covered = self._tensor.shape[self._dim : self._dim + len(shape)]
        if covered != shape:
            raise IndexError(
                f"{self._op}: {name} is a mask of shape {list(shape)}, and x has sizes "
                f"{list(covered)} from dimension {self._dim} on"
            )
        table = require_tensor(self._op, next(self._operands))
        column = replace(table, name=name, shape=table.shape[:1], strides=table.strides[:1])
        for number in range(len(shape)):
            self._add_index(self._dim + number, column, number * table.strides[1])

    def _add_index(self, dim: int | None, index: TensorInfo, start: int = 0) -> None:
        self._indices.append((dim, index, start))
        if index.shape:
            self._block_places.add(len(self._sliced))


def _dims_named(entry: Any) -> int:
    if isinstance(entry, Mask):
        return len(entry.shape)
    return 0 if entry is None or entry is ... or isinstance(entry, bool) else 1


def _from_start(op: str, name: str, dim: int, size: int, position: int) -> int:
    if not -size <= position < size:
        raise IndexOutOfRange(
            f"{op}: {name} is {position}, which is out of range for dimension {dim} of size {size}"
        )
    return position % size
