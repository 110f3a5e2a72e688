"""`unique`: sort, mark where runs of equals begin, and read each result off those marks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import sub
from tuned_kernels.indexing import index_select, masked_select, nonzero, scatter
from tuned_kernels.layout import contiguous
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.fake import Fake, unknown_size
from tuned_kernels.runtime.operands import (
    TensorInfo,
    check_dtype,
    describe,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import flag
from tuned_kernels.runtime.public import operation
from tuned_kernels.scan import exclusive_cumsum
from tuned_kernels.sorting import sort
from tuned_kernels.sorting.listings import Sort
from tuned_kernels.statistics.slices import list_distinct, mark_runs, order_slices

_DTYPES = dtypes.with_float8((*dtypes.REALS, *dtypes.WIDE_UNSIGNED, torch.bool))
# One block walks so many elements in less time than the host takes to launch a compaction.
_MOST_FOR_ONE_BLOCK = 4096

_sort_values = Sort("unique/sort", (None,), only_vectors=True)


def _selected_dim(input: TensorInfo, dim: object) -> int:
    if not input.shape:
        raise IndexError(f"unique: dim is {dim}, but input has no dimensions")
    chosen = wrap_dim("unique", dim, input)
    if 0 in input.shape[:chosen] + input.shape[chosen + 1 :]:
        raise RuntimeError(
            f"unique: input has shape {list(input.shape)}, so its slices along dim {dim} are empty"
        )
    return chosen


def _sorted(input: Tensor, with_order: bool) -> tuple[Tensor, Tensor | None]:
    vector = input if input.ndim == 1 else contiguous(input).view(-1)
    return sort(vector) if with_order else (_sort_values.run((vector,), (0, False, None)), None)


def _inverse(marks: Tensor, order: Tensor) -> Tensor:
    runs = exclusive_cumsum(marks[1:], 0)
    return scatter(runs, 0, order, runs)


def _counts(marks: Tensor) -> Tensor:
    (starts,) = nonzero(marks, as_tuple=True)
    return sub(starts[1:], starts[:-1])


def _in_one_block(input: Tensor, ordered: Tensor, order: Tensor | None, wants_counts: bool) -> Any:
    distinct, total, *details = list_distinct.run((ordered, order), (wants_counts,))
    distinct.resize_(found := total.item())
    if order is not None:
        details[0] = details[0].view(input.shape)
    if wants_counts:
        details[-1].resize_(found)
    return (distinct, *details) if details else distinct


def _fake(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Tensor]:
    count, slices = unknown_size(), input.flatten() if dim is None else input.movedim(dim, 0)
    results = [input.new_empty(count, *slices.shape[1:]).movedim(0, dim or 0)]
    if return_inverse:
        shape = input.shape if dim is None else slices.shape[:1]
        results.append(input.new_empty(shape, dtype=torch.int64))
    if return_counts:
        results.append(input.new_empty(count, dtype=torch.int64))
    return results


@operation(fake=Fake(_fake))
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in ascending order, as `torch.unique`.

    Those may be followed by each element's place among them, and by how often each occurs. The
    call waits for the GPU, to learn the result's size.
    """
    described = require_tensor("unique", describe("unique", "input", 0, input))
    check_dtype("unique", described, _DTYPES, NotImplementedError)
    flag("unique", "sorted", sorted)
    wants_inverse = flag("unique", "return_inverse", return_inverse)
    wants_counts = flag("unique", "return_counts", return_counts)

    if dim is not None:
        dim = _selected_dim(described, dim)
    if dim is None or input.ndim == 1:
        ordered, order = _sorted(input, wants_inverse)
        if input.numel() <= _MOST_FOR_ONE_BLOCK:
            return _in_one_block(input, ordered, order, wants_counts)
        marks = mark_runs.run((ordered,))
        results, shape = [masked_select(ordered, marks[:-1])], input.shape
        del ordered
    else:
        slices = input.movedim(dim, 0)
        order = order_slices.run((slices,))
        marks = mark_runs.run((slices, order))
        distinct = index_select(input, dim, masked_select(order, marks[:-1]))
        results, shape = [distinct], order.shape
    if wants_inverse and order is not None:
        results.append(_inverse(marks, order).view(shape))
    if wants_counts:
        results.append(_counts(marks))
    return tuple(results) if len(results) > 1 else results[0]
