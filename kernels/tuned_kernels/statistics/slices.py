"""The ops that compare elements, or whole slices along dimension 0, for `unique`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Argument, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant

_SOURCE = Path(__file__).with_name("slices.cu")
_THREADS = 256


def _key(dtype: torch.dtype) -> str:
    """The type in which elements are compared."""
    return dtypes.computed_ctype(dtype) if dtype.itemsize >= 4 else "float"


@dataclass(frozen=True, kw_only=True)
class _SlicesProblem(Problem):
    input: TensorInfo
    order: TensorInfo | None

    @cached_property
    def rows(self) -> Rows:
        return Rows.of([self.input], range(1, len(self.input.shape)))

    def features(self) -> Features:
        sizes = {"slices": self.rows.count, "width": self.rows.width}
        return Features("slices/1", [self.input.dtype], {"ordered": self.order is not None}, sizes)


class _Comparing(Variant[_SlicesProblem]):
    source = _SOURCE
    space = {"lanes": (1, WARP)}

    def allows(self, problem: _SlicesProblem, config: Config) -> bool:
        return config["lanes"] == 1 or problem.rows.width > 1

    def default(self, problem: _SlicesProblem) -> Config:
        return {"lanes": WARP if problem.rows.width >= 2 * WARP else 1}

    def _launch(
        self,
        template: str,
        problem: _SlicesProblem,
        config: Config,
        typed: Sequence[Argument],
        rest: Sequence[Argument],
    ) -> Launch:
        """The kernel takes the input, `typed`, the number of slices and then the `rest`."""
        rows, key, lanes = problem.rows, _key(problem.input.dtype), config["lanes"]
        typed = [rows.shapes()[1], rows.argument(problem.input), *typed]
        kernel = Kernel(self.source, instantiate(template, _THREADS, lanes, key, *typed))
        blocks = ceil_div(problem.output.numel * lanes, _THREADS)
        return Launch(kernel, blocks, _THREADS, [*typed, u64(rows.count), *rest])


class _Merged(_Comparing):
    name = "merged"

    def scratch(self, problem: _SlicesProblem, config: Config) -> list[int]:
        return [problem.output.span_bytes]

    def launches(self, problem: _SlicesProblem, config: Config) -> list[Launch]:
        """The passes go to and fro between scratch and the output, and end in the output."""
        lists = [pointer("i64", slot) for slot in (problem.output.slot, problem.scratch_slot(0))]
        passes, launches = max((problem.rows.count - 1).bit_length(), 1), []
        for number in range(passes):
            source, target = lists[(passes - number) % 2], lists[(passes - number - 1) % 2]
            rest = [u64(1 << number), source, target]
            launches.append(self._launch("merge_runs", problem, config, [], rest))
        return launches


class _Neighbours(_Comparing):
    name = "neighbours"

    def launches(self, problem: _SlicesProblem, config: Config) -> list[Launch]:
        order = pointer("i64", problem.order.slot) if problem.order else ABSENT
        marks = pointer("bool", problem.output.slot)
        return [self._launch("mark_runs", problem, config, [order], [marks])]


class _SlicesOp(Op[_SlicesProblem]):
    """Its result is a vector of `dtype`, with an element for each slice and `extra` more."""

    def __init__(self, name: str, variant: _Comparing, dtype: torch.dtype, extra: int) -> None:
        super().__init__(name, operands=("input", "order"), variants=(variant,))
        self._dtype, self._extra = dtype, extra

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _SlicesProblem:
        input, *order = (require_tensor(self.operation, each) for each in operands)
        output = to.describe([input.shape[0] + self._extra], [1], self._dtype, input.device)
        return _SlicesProblem(output=output, input=input, order=order[0] if order else None)


@dataclass(frozen=True, kw_only=True)
class _DistinctProblem(_SlicesProblem):
    inverse: TensorInfo | None
    counts: TensorInfo | None


class _InOneBlock(Variant[_DistinctProblem]):
    name = "block"
    source = _SOURCE
    space = {"threads": (_THREADS,)}

    def default(self, problem: _DistinctProblem) -> Config:
        return {"threads": _THREADS}

    def launches(self, problem: _DistinctProblem, config: Config) -> list[Launch]:
        input, threads = problem.input, config["threads"]
        types = _key(input.dtype), dtypes.stored_ctype(input.dtype)
        kernel = Kernel(self.source, instantiate("list_distinct", threads, *types))
        tensors = input, problem.order, *problem.outputs[:2], problem.inverse, problem.counts
        pointers = [pointer("void", each.slot) if each else u64(0) for each in tensors]
        return [Launch(kernel, 1, threads, [u32(input.numel), *pointers])]


class _DistinctOp(Op[_DistinctProblem]):
    optional = ("order",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _DistinctProblem:
        input = require_tensor(self.operation, operands[0])
        order, (wants_counts,) = optional_tensor(self.operation, operands[1]), options
        shapes = [(), *[input.shape] * (bool(order) + wants_counts)]
        others = tuple(
            to.other(number).describe(shape, [1] * len(shape), torch.int64, input.device)
            for number, shape in enumerate(shapes, 1)
        )
        return _DistinctProblem(
            output=to.describe(input.shape, [1], input.dtype, input.device),
            others=others,
            input=input,
            order=order,
            inverse=others[1] if order else None,
            counts=others[-1] if wants_counts else None,
        )


# For a short, dense, sorted vector: one that begins with its distinct elements, and their number.
# Then come the inverse, if the sort's `order` is given, and a vector that begins with the `counts`.
list_distinct = _DistinctOp(
    "unique/list", operands=("input", "order"), options=("counts",), variants=(_InOneBlock(),)
)
# The numbers of the slices, in their sorted order.
order_slices = _SlicesOp("unique/order", _Merged(), torch.int64, extra=0)
# For each place in that order, whether a new slice begins there, and then one more True.
mark_runs = _SlicesOp("unique/runs", _Neighbours(), torch.bool, extra=1)
