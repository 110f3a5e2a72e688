"""`sort`, `argsort` and `topk`: the ops that list a row's elements in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import layout
from tuned_kernels.runtime.dtypes import REALS, WIDE_UNSIGNED, with_float8
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import detached, flag, integer
from tuned_kernels.runtime.public import operation
from tuned_kernels.sorting.problem import Lines, ListingProblem, OrderProblem, describe_results
from tuned_kernels.sorting.selecting_variants import InBlock, PickAcrossGrid
from tuned_kernels.sorting.sorting_variants import ByNetwork, ByRadix, Turned
from tuned_kernels.sorting.topk_variants import Grouped, Tournament

_SORTABLE = with_float8((*REALS, torch.bool, *WIDE_UNSIGNED))


class Sort(Op[OrderProblem]):
    """`lists` names the results: the values as None, and the indices as their dtype."""

    def __init__(
        self, name: str, lists: Sequence[torch.dtype | None], *, only_vectors: bool = False
    ) -> None:
        variants = [*([] if only_vectors else [Turned()]), ByNetwork(), ByRadix()]
        options = "dim", "descending", "stable"
        super().__init__(name, operands=("input",), options=options, variants=variants)
        self._lists = lists

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> OrderProblem:
        input = require_tensor(self.name, operands[0])
        check_dtype(self.name, input, _SORTABLE)
        dim = wrap_dim(self.name, options[0], input)
        if options[2] is not None:
            flag(self.name, "stable", options[2])
        strides = layout.preserved_strides(input)
        results = describe_results(to, input, input.shape, strides, self._lists)
        return _listing(input, dim, results, flag(self.name, "descending", options[1]), self._lists)


class _TopK(Op[OrderProblem]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> OrderProblem:
        input = require_tensor(self.name, operands[0])
        check_dtype(self.name, input, with_float8(REALS))
        k, dim = options[0], wrap_dim(self.name, options[1], input)
        width = input.shape[dim] if input.shape else 1
        if not 0 <= k <= width:
            raise RuntimeError(
                f"topk: k is {k}, and must be from 0 to {width}, the size of dim {options[1]} of "
                f"input (shape {list(input.shape)})"
            )
        flag(self.name, "sorted", options[3])
        shape = [k if number == dim else size for number, size in enumerate(input.shape)]
        results = describe_results(to, input, shape, layout.dense_strides(shape))
        return _listing(input, dim, results, flag(self.name, "largest", options[2]))


def _listing(
    input: TensorInfo,
    dim: int,
    results: Sequence[TensorInfo],
    descending: bool,
    lists: Sequence[torch.dtype | None] = (None, torch.int64),
) -> ListingProblem:
    lines = {kind: Lines.along(each, dim) for kind, each in zip(lists, results, strict=True)}
    return ListingProblem(
        output=results[0],
        others=tuple(results[1:]),
        input=input,
        dims=(dim,),
        count=results[0].shape[dim] if input.shape else 1,
        descending=descending,
        values=lines.get(None),
        indices=lines.get(torch.int64),
    )


_sort, _argsort = Sort("sort", (None, torch.int64)), Sort("argsort", (torch.int64,))
_topk = _TopK(
    "topk",
    operands=("input",),
    options=("k", "dim", "largest", "sorted"),
    variants=(Tournament(), Grouped(), InBlock(), PickAcrossGrid(), ByNetwork(), ByRadix()),
)


@operation(gradient="reductions.AT_INDICES", aten="sort.stable")
def sort(
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool | None = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> torch.return_types.sort:
    """The values in order along `dim`, and their indices, as `torch.sort`. It is always stable."""
    return torch.return_types.sort(_sort.run((input,), (dim, descending, stable), out))


@operation
def argsort(
    input: Tensor,
    dim: int = -1,
    descending: bool = False,
    *,
    stable: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The indices that sort `input` along `dim`, as `torch.argsort`. It is always stable."""
    return _argsort.run((detached(input),), (dim, descending, stable), out)


@operation(gradient="reductions.AT_INDICES", aten="topk")
def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> torch.return_types.topk:
    """The `k` largest values along `dim` and their indices, as `torch.topk`.

    They are always sorted, and are the first `k` of a stable sort.
    """
    if type(k) is not int:
        k = integer("topk", "k", k)  # A plan that was kept by a tensor would outlive its value.
    return torch.return_types.topk(_topk.run((input,), (k, dim, largest, sorted), out))
