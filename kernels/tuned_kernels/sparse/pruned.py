"""2:4 sparsity: `prune_24`, `to_dense_24` and `matmul_24`. `pruned.cuh` describes the format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.fake import Fake
from tuned_kernels.runtime.layout import ceil_div, dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    Out,
    TensorInfo,
    check_dtype,
    check_same_dtype,
    common_device,
    describe,
    require_tensor,
)
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.sparse.matrix import check_dense, check_takes
from tuned_kernels.sparse.positions import check, check_once, trust
from tuned_kernels.sparse.pruned_variants import ByMma, ByWgmma, Directly, PrunedProduct
from tuned_kernels.sparse.steps import New, Step, summed_as


class _Spread(Step):
    def run(self, operands: tuple[Any, ...], options: tuple[Any, ...] = (), out: Out = None) -> Any:
        result = super().run(operands, options, out)
        check(self.operation, operands[1])
        return result


operation = Namespace("sparse").operation
_prune = Step("sparse.prune_24/prune", "pruned.cu")
_spread = _Spread("sparse.to_dense_24/spread", "pruned.cu")


class Pruned(NamedTuple):
    """A 2:4 matrix. `values` has half its columns, and `positions` says where each belongs."""

    values: Tensor
    positions: Tensor


def positions_shape(rows: int, depth: int) -> tuple[int, int]:
    return ceil_div(rows, 16), 32 * ceil_div(depth, 64)


def _parts(op: str, input: object) -> tuple[Any, ...]:
    if not isinstance(input, tuple | list) or len(input) != 2:
        raise TypeError(
            f"{op}: input must be the pair that prune_24 returns, not {type(input).__name__}"
        )
    return tuple(input)


def _checked_shape(op: str, values: TensorInfo, positions: TensorInfo) -> tuple[int, int]:
    """The shape of the whole matrix."""
    check_dtype(op, values, dtypes.FLOATS)
    check_dtype(op, positions, (torch.int32,))
    common_device(op, (values, positions))
    if len(values.shape) == 2:
        rows, depth = values.shape[0], 2 * values.shape[1]
        if depth % 4 == 0 and positions.shape == positions_shape(rows, depth):
            return rows, depth
    raise RuntimeError(
        f"{op}: input has values of shape {list(values.shape)} and positions of shape "
        f"{list(positions.shape)}, which prune_24 does not return together"
    )


class _Matmul(Op[PrunedProduct]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> PrunedProduct:
        op = self.name
        values, positions, other = (require_tensor(op, each) for each in operands)
        rows, depth = _checked_shape(op, values, positions)
        check_same_dtype(op, other, values)
        if len(other.shape) != 2 or other.shape[0] != depth:
            raise RuntimeError(
                f"{op}: other has shape {list(other.shape)}, and must be a matrix of {depth} rows, "
                f"as input has shape {[rows, depth]}"
            )
        shape, device = (rows, other.shape[1]), common_device(op, (values, other))
        output = to.describe(shape, dense_strides(shape), values.dtype, device)
        return PrunedProduct(output=output, values=values, positions=positions, other=other)

    def run(self, operands: tuple[Any, ...], options: tuple[Any, ...] = (), out: Out = None) -> Any:
        result = super().run(operands, options, out)
        check_once(self.name, operands[1])
        return result


_matmul = _Matmul(
    "sparse.matmul_24",
    operands=("input.values", "input.positions", "other"),
    variants=(ByWgmma(), ByMma(), Directly()),
)


def _fake_parts(input: Tensor) -> tuple[Tensor, Tensor]:
    values = input.new_empty(input.shape[0], input.shape[1] // 2)
    return values, input.new_empty(positions_shape(*input.shape), dtype=torch.int32)


@operation(
    fake=Fake(_fake_parts, wrapper=lambda add_node, input: Pruned(*add_node(input)), waits=False)
)
def prune_24(input: Tensor) -> Pruned:
    """Keeps the two largest magnitudes in each group of four along the rows of a matrix.

    Of equal ones the earlier stays, and NaN counts as the largest.
    """
    op = "sparse.prune_24"
    check_dense(op, "input", input, (2,))
    check_takes(op, "input", input.dtype, dtypes.FLOATS)
    rows, depth = input.shape
    if depth % 4:
        raise RuntimeError(f"{op}: input has {depth} columns, and must have a multiple of 4")
    bands, words = positions_shape(rows, depth)
    results = New(input.dtype, (rows, depth // 2)), New(torch.int32, (bands, words))
    arguments, types = (input, rows, depth, words // 32), (summed_as(input.dtype),)
    pruned = Pruned(*_prune(8 * bands * words, arguments, *results, types=types))
    trust(pruned.positions)
    return pruned


def _fake_dense(input: Sequence[Tensor]) -> Tensor:
    return input[0].new_empty(input[0].shape[0], 2 * input[0].shape[1])


@operation(fake=Fake(_fake_dense, waits=False))
def to_dense_24(input: Pruned) -> Tensor:
    """The matrix that `prune_24` was given, with zeros in place of what it dropped."""
    op = "sparse.to_dense_24"
    values, positions = parts = _parts(op, input)
    named = zip(("input.values", "input.positions"), parts, strict=True)
    rows, depth = _checked_shape(op, *(require_tensor(op, describe(op, n, 0, x)) for n, x in named))
    arguments = values, positions, rows, depth // 4
    return _spread(rows * depth // 4, arguments, New(values.dtype, (rows, depth)))


@operation
def matmul_24(input: Pruned, other: Tensor) -> Tensor:
    """A matrix from `prune_24` times a dense one. For a linear layer, `other` is `x.T`."""
    return _matmul.run((*_parts(_matmul.name, input), other))
