"""`nonzero` and `masked_select`. Each marks a mask, reads the count back, and then compacts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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
from tuned_kernels.runtime.fake import Fake, unknown_size
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    check_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.parsing import detached
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.registry import OPERATIONS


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
        columns = (len(shape),) if self._lists_coordinates else ()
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


def _fake_nonzero(input: Tensor, out: None) -> Tensor:
    return input.new_empty(input.ndim, unknown_size(), dtype=torch.int64).T


def _traced_nonzero(
    add_node: Callable[..., Tensor], input: Tensor, *, out: Any = None, as_tuple: bool = False
) -> Any:
    table = add_node(detached(input[None] if as_tuple and not input.ndim else input), out=out)
    return table.unbind(1) if as_tuple else table


@overload
def nonzero(
    input: Tensor, *, out: Tensor | None = None, as_tuple: Literal[False] = False
) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@operation(aten="nonzero", fake=Fake(_fake_nonzero, wrapper=_traced_nonzero))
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


def _traced_as_index(add_node: object, input: Tensor, mask: Tensor, *, out: Any = None) -> Tensor:
    """A node of its own would have no gradient."""
    if out is not None:
        raise NotImplementedError("masked_select: out cannot be given in a compiled graph")
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: mask is {mask.dtype}, and must be bool")
    traced = OPERATIONS["index"]  # Its module imports this one, for keys that hold a mask.
    return traced(*(each[None] for each in torch.broadcast_tensors(input, mask)))


@operation(
    gradient={"masked_select": NoRules.DISCRETE, "masked_select/gather": "indexing.MASKED_SELECT"},
    aten="masked_select",
    fake=Fake(wrapper=_traced_as_index),
)
def masked_select(input: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements of `input` where `mask` is true, in row-major order, as `torch.masked_select`.

    The two broadcast together. The call waits for the GPU, to learn the result's size.
    """
    return _masked_select((input, mask), out)
