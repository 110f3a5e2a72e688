"""`nonzero` and `masked_select`. Each marks a mask, reads the count back, and then compacts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from tuned_kernels.indexing.masks_variants import (
    CompactProblem,
    Coordinates,
    Mark,
    MarkProblem,
    Values,
    marks_length,
)
from tuned_kernels.runtime import dtypes, layout
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    check_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.public import operation


class _MarkOp(Op[MarkProblem]):
    """Marks the last of its operands, broadcast with any other. `takes` are that one's dtypes."""

    def __init__(self, name: str, operands: Sequence[str], takes: tuple[torch.dtype, ...]) -> None:
        super().__init__(name, operands=operands, variants=(Mark(),))
        self._takes = takes

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MarkProblem:
        tensors = [require_tensor(self.name, operand) for operand in operands]
        mask, device = tensors[-1], common_device(self.name, tensors)
        check_dtype(self.name, mask, self._takes)
        shape = layout.broadcast_shape(self.name, tensors)
        output = to.describe([marks_length(math.prod(shape))], [1], torch.int64, device)
        return MarkProblem(output=output, source=mask, shape=shape)


class _CompactOp(Op[CompactProblem]):
    """Takes the operands of its `_MarkOp`, that op's result, and the count.

    One plan serves every count, apart from those for which the option `rows` repeats it.
    """

    def __init__(self, name: str, marker: _MarkOp, variant: Values | Coordinates) -> None:
        operands = (*marker.operands, "marks", "count")
        super().__init__(name, operands=operands, options=("rows",), variants=(variant,))
        self._marker, self._lists_coordinates = marker, isinstance(variant, Coordinates)

    def __call__(self, tensors: tuple[Tensor, ...], out: Tensor | None) -> Tensor:
        marks = self._marker.run(tensors)
        count = marks[-1].item() if marks.numel() else 0
        rows = None if count and out is None else count
        return self.run((*tensors, marks, count), (rows,), out)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> CompactProblem:
        *tensors, marks = (require_tensor(self.operation, each) for each in operands[:-1])
        source, count_slot, (rows,) = tensors[0], operands[-1].slot, options
        shape, device = layout.broadcast_shape(self.operation, tensors), source.device
        dtype = torch.int64 if self._lists_coordinates else source.dtype
        columns = (len(shape),) * self._lists_coordinates
        to.require_dtype(dtype)

        def geometry(count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
            """As in PyTorch, coordinates lie column by column."""
            return (count, *columns), (1, count or 1) if columns else (1,)

        def allocate(given: tuple[Any, ...]) -> Tensor:
            return torch.empty_strided(*geometry(given[count_slot]), dtype=dtype, device=device)

        return CompactProblem(
            output=to.describe(
                *geometry(math.prod(shape) if rows is None else rows), dtype, device
            ),
            encoders={count_slot: int},
            allocate=allocate if rows is None else None,
            source=source,
            shape=shape,
            marks=marks,
            count_slot=count_slot,
        )


_nonzero = _CompactOp(
    "nonzero/list", _MarkOp("nonzero", ("input",), dtypes.READABLE), Coordinates()
)
_masked_select = _CompactOp(
    "masked_select/gather", _MarkOp("masked_select", ("input", "mask"), (torch.bool,)), Values()
)


@overload
def nonzero(
    input: Tensor, *, out: Tensor | None = None, as_tuple: Literal[False] = False
) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@operation
def nonzero(
    input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False
) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero, in row-major order, as `torch.nonzero`.

    The result has a row for each element, or with `as_tuple`, a vector for each dimension. The call
    waits for the GPU, to learn the result's size.
    """
    if isinstance(input, Tensor):
        if input.requires_grad:
            input = input.detach()  # Coordinates have no gradient to lose.
        if as_tuple and not input.ndim:
            input = input[None]
    if not as_tuple:
        return _nonzero((input,), out)
    if out is not None:
        raise RuntimeError("nonzero: out cannot be given with as_tuple=True")
    return _nonzero((input,), None).unbind(1)


@operation
def masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements of `input` where `mask` is true, in row-major order, as `torch.masked_select`.

    The two broadcast together. The call waits for the GPU, to learn the result's size.
    """
    return _masked_select((input, mask), out)
