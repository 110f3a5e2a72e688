"""Tensors seen as batches of matrices, and the checks that every op makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.arguments import Argument, Field, pointer
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    require_tensor,
)

DTYPES = (torch.float32, torch.float64, *dtypes.COMPLEX)
# Kernels count rows and columns in 32 bits, with room to step past the last.
LONGEST_SIDE = 2**30


@dataclass(frozen=True)
class Matrices:
    """`Batch` in `matrix.cuh`. With no `tensor`, it is an operand that the call does not have."""

    tensor: TensorInfo | None = None
    batch: tuple[int, ...] = ()
    batch_strides: tuple[int, ...] = ()
    rows: int = 0
    columns: int = 0
    down: int = 0
    across: int = 0
    offset: int = 0

    @classmethod
    def of(cls, tensor: TensorInfo, dims: int = 2) -> Matrices:
        """The last `dims` dimensions hold a matrix, a column or a number."""
        split, missing = len(tensor.shape) - dims, 2 - dims
        rows, columns = (*tensor.shape[split:], *[1] * missing)
        down, across = (*tensor.strides[split:], *[0] * missing)
        return cls(
            tensor, tensor.shape[:split], tensor.strides[:split], rows, columns, down, across
        )

    def transposed(self, condition: bool = True) -> Matrices:
        if not condition:
            return self
        return replace(
            self, rows=self.columns, columns=self.rows, down=self.across, across=self.down
        )

    def upside_down(self) -> Matrices:
        return replace(self, down=-self.down, offset=self.offset + (self.rows - 1) * self.down)

    def reversed(self) -> Matrices:
        """Last row and last column first, which makes an upper triangle a lower one."""
        return self.upside_down().transposed().upside_down().transposed()

    def argument(self, strides: Sequence[int]) -> Argument:
        address: Field = ("Q", 0)
        is_conjugated = is_negated = False
        if tensor := self.tensor:
            (address,) = pointer("char", tensor.slot, self.offset * tensor.dtype.itemsize).fields
            is_conjugated, is_negated = tensor.conj, tensor.neg
        fields: tuple[Field, ...] = (
            address,
            *(("q", self.down), ("q", self.across), ("i", self.rows), ("i", self.columns)),
            *(("B", is_conjugated), ("B", is_negated), ("6s", b"")),
            *(("q", stride) for stride in strides),
        )
        return Argument("Batch", fields)


NONE = Matrices()


def require_matrices(
    op: str, operand: Operand, *, square: bool = False, takes: tuple[torch.dtype, ...] = DTYPES
) -> TensorInfo:
    tensor = require_tensor(op, operand)
    described = f"{op}: {tensor.name} has shape {list(tensor.shape)}, and"
    if len(tensor.shape) < 2:
        raise RuntimeError(f"{described} must have at least 2 dimensions")
    if square and tensor.shape[-2] != tensor.shape[-1]:
        raise RuntimeError(f"{described} must be a square matrix or a batch of square matrices")
    if max(tensor.shape[-2:]) > LONGEST_SIDE:
        raise RuntimeError(f"{described} a matrix may have at most 2^30 rows and 2^30 columns")
    check_dtype(op, tensor, takes)
    return tensor


def common_batch(op: str, *operands: Matrices) -> tuple[int, ...]:
    batches = [
        replace(each.tensor, name=f"the batch of {each.tensor.name}", shape=each.batch)
        for each in operands
        if each.tensor
    ]
    return layout.broadcast_shape(op, batches)


def result(
    to: Destination,
    like: TensorInfo,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    *,
    by_columns: bool = False,
) -> TensorInfo:
    """A result on the device of `like`. Most matrices lie by columns, as PyTorch's do."""
    order = list(reversed(range(len(shape))))
    if by_columns:
        order[0], order[1] = order[1], order[0]
    dtype = dtype or like.dtype
    to.require_dtype(dtype)
    return to.describe(shape, layout.dense_strides(shape, order), dtype, like.device)


def one_of(op: str, name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{op}: {name} must be a string, not {type(value).__name__}")
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise RuntimeError(f"{op}: {name} is {value!r}, and must be one of {listed}")
    return value
