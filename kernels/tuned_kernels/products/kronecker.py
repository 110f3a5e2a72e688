"""Products with no sum. Each is an elementwise one, over views that interleave its operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise.problem import MapProblem
from tuned_kernels.elementwise.rules import Role
from tuned_kernels.elementwise.template import Elementwise
from tuned_kernels.products.template import check_ranks, refusal
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    common_device,
    require_tensor,
)
from tuned_kernels.runtime.public import operation


class _Kronecker(Elementwise):
    """If `by_column`, the last dimension is shared and not interleaved."""

    is_elementwise = False

    def __init__(self, name: str, first: str, second: str, *, by_column: bool = False) -> None:
        operands = dict.fromkeys((first, second), Role.TENSOR)
        super().__init__(name, f"{first} * {second}", operands=operands, dtypes=dtypes.NUMBERS)
        self._by_column = by_column

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> MapProblem:
        a, b = (require_tensor(self.name, each) for each in operands)
        for each in (a, b):
            check_dtype(self.name, each, dtypes.NUMBERS, NotImplementedError)
        rank = max(len(a.shape), len(b.shape))
        outer, inner = _dims(a, rank), _dims(b, rank)
        left, right = [[dim, (1, 0)] for dim in outer], [[(1, 0), dim] for dim in inner]
        if self._by_column:
            check_ranks(self.name, (2, 2), a, b)
            if a.shape[1] != b.shape[1]:
                raise refusal(self.name, "the numbers of columns differ", a, b)
            left[1].reverse()
            outer[1] = 1, 0

        pairs = [(high, low) for (high, _), (low, _) in zip(outer, inner, strict=True)]
        shape = [high * low for high, low in pairs]
        dtype = to.out.dtype if to.out else torch.promote_types(a.dtype, b.dtype)
        output = to.describe(shape, dense_strides(shape), dtype, common_device(self.name, (a, b)))
        steps = zip(pairs, output.strides, strict=True)
        split = _view(output, [[(high, low * step), (low, step)] for (high, low), step in steps])
        problem = super().prepare([_view(a, left), _view(b, right)], (), replace(to, out=split))
        return replace(problem, output=output, in_place=frozenset())


def _dims(tensor: TensorInfo, rank: int) -> list[tuple[int, int]]:
    return [(1, 0)] * (rank - len(tensor.shape)) + list(
        zip(tensor.shape, tensor.strides, strict=True)
    )


def _view(tensor: TensorInfo, pairs: Sequence[Sequence[tuple[int, int]]]) -> TensorInfo:
    shape, strides = zip((1, 0), *chain(*pairs), strict=True)
    return replace(tensor, shape=shape, strides=strides)


_kron = _Kronecker("kron", "input", "other")
_khatri_rao = _Kronecker("khatri_rao", "a", "b", by_column=True)


@operation(gradient="products.KRON")
def kron(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Kronecker product, as `torch.kron`."""
    return _kron.run((input, other), (), out)


@operation(gradient="products.KHATRI_RAO")
def khatri_rao(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Kronecker product of each pair of columns, as `scipy.linalg.khatri_rao`."""
    return _khatri_rao.run((a, b), (), out)
