"""What all reductions share: their dimensions, their outputs and their errors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from tuned_kernels.reduce.problem import Reducer, Reduction
from tuned_kernels.reduce.variants import ONE_ROW_VARIANTS, VARIANTS
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    common_device,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import flag, integers
from tuned_kernels.runtime.rows import Rows

Dims: TypeAlias = int | Sequence[int] | None


def frozen(op: str, dim: Dims) -> Any:
    """`dim` as an option of a plan, which is hashed, and in which 1.0 would pass for 1."""
    return dim if dim is None or type(dim) in (int, bool) else integers(op, "dim", dim)


def folded(op: str, dtype: torch.dtype) -> Reducer:
    """Combines values of `dtype` by an `Op` of `folds.cuh` or `collectives.cuh`."""
    wide = dtypes.accumulator(dtype)
    return Reducer(f"Folded<{op}, {dtypes.stored_ctype(wide)}>", wide.itemsize, dtype)


class Reduce(Op[Reduction]):
    """An op whose first two options are `dim` and `keepdim`. A subclass says what it computes."""

    empty_means_all = True  # What `dim=()` does.

    def __init__(
        self,
        name: str,
        *options: str,
        operands: Sequence[str] = ("input",),
        indexed: bool = False,
        whole: bool = False,
    ) -> None:
        """An `indexed` op finds columns, counted as by `flatten`. A `whole` one has one row."""
        variants = ONE_ROW_VARIANTS if whole else VARIANTS
        options = ("dim", "keepdim", *options)
        super().__init__(name, operands=operands, options=options, variants=variants)
        self.is_indexed = indexed

    @abstractmethod
    def reducer(self, rows: Rows, to: Destination, *options: Any) -> Reducer:
        """Validates the dtype of the rows' tensors, and the remaining options."""

    def result_dtypes(self, rows: Rows, reducer: Reducer, to: Destination) -> Sequence[torch.dtype]:
        """The values' and then the indices', or whichever of them the op returns."""
        return [reducer.via]

    def sources(self, tensors: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        """Validates the operands' shapes, and gives the views of them that are reduced."""
        return tensors

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Reduction:
        name, (dim, keepdim, *others) = self.operation, options
        sources = self.sources([require_tensor(name, each) for each in operands])
        device, dims = common_device(name, sources), self.dims(dim, sources[0])
        rows = Rows.of(sources, dims)
        reducer = self.reducer(rows, to, *others)

        keeps = flag(name, "keepdim", keepdim)
        sizes = list(enumerate(sources[0].shape))
        shape = [1 if n in dims else size for n, size in sizes if keeps or n not in dims]
        outputs = []
        for number, dtype in enumerate(self.result_dtypes(rows, reducer, to)):
            to.other(number).require_dtype(dtype)
            outputs.append(to.other(number).describe(shape, dense_strides(shape), dtype, device))
        kept = [each if keeps else with_ones(each, dims) for each in outputs]
        return Reduction(
            output=outputs[0],
            others=tuple(outputs[1:]),
            reducer=reducer,
            rows=Rows.of([*sources, *kept], dims, in_order=self.is_indexed),
            sources=tuple(sources),
            values=kept[0] if len(kept) > self.is_indexed else None,
            indices=kept[-1] if self.is_indexed else None,
        )

    def dims(self, dim: Any, input: TensorInfo) -> list[int]:
        listed = dim if isinstance(dim, tuple) else () if dim is None else (dim,)
        if dim is None or (not listed and self.empty_means_all):
            return list(range(len(input.shape)))
        dims = sorted(wrap_dim(self.operation, each, input) for each in listed)
        if len(set(dims)) < len(dims):
            raise RuntimeError(f"{self.operation}: dim {list(listed)} names a dimension twice")
        return dims if input.shape else []


def with_ones(tensor: TensorInfo, dims: Sequence[int]) -> TensorInfo:
    """A reduced tensor as `keepdim` would leave it. `dims` are in ascending order."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    for dim in dims:
        shape.insert(dim, 1)
        strides.insert(dim, 0)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))
