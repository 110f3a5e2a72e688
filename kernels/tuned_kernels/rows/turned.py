"""The variant for long rows that do not lie along memory, which transposes them first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tuned_kernels.elementwise.copy import COPY_SOURCES, copy_launches
from tuned_kernels.rows.problem import RowProblem
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, Variant

_LEAST_SIDE = 16  # Of a tile of the copy.
# What the copies' launches cost, as elements that are read in place in rows of `_LONG_WIDTH`.
_LEAST_ELEMENTS, _LONG_WIDTH = 1 << 17, 512
_SHORT_WIDTH = 32  # Rows up to this are read as fast in place.
_MOST_SPREAD_WIDTH = 2048  # Below it, a block has the registers for many neighbouring rows.


def _copies(problem: RowProblem) -> dict[TensorInfo, TensorInfo]:
    """For each tensor whose rows have gaps, one in scratch memory whose rows are dense."""
    shape, (dim,) = problem.output.shape, problem.dims
    strides = dense_strides(shape, [dim, *(d for d in reversed(range(len(shape))) if d != dim)])
    apart = (each for each in problem.rows.tensors if each.strides[dim] > 1)
    return {
        each: TensorInfo(
            each.name, problem.scratch_slot(n), each.dtype, each.device, shape, strides
        )
        for n, each in enumerate(apart)
    }


class Turned(Variant[RowProblem]):
    """Runs the default among the `others` between copies. All tensors have the output's shape."""

    name = "turned"
    space = {}

    def __init__(self, others: Sequence[Variant[RowProblem]]) -> None:
        self._others = others
        sources = (*(each.source for each in others), *COPY_SOURCES)
        vars(self).update(source=sources[0], other_sources=tuple(dict.fromkeys(sources))[1:])

    def takes(self, problem: RowProblem) -> bool:
        rows = problem.rows
        return min(rows.count, rows.width) >= _LEAST_SIDE and bool(_copies(problem))

    def suits(self, problem: RowProblem) -> bool:
        """The longer the rows, the fewer of them a block holds, and the less of a line it uses."""
        rows, copies = problem.rows, _copies(problem)
        elements = rows.count * rows.width
        if problem.input in copies and problem.output in copies:
            return rows.width >= _MOST_SPREAD_WIDTH and elements >= 2 * _LEAST_ELEMENTS
        weighed = elements * min(rows.width, _LONG_WIDTH) // _LONG_WIDTH
        return rows.width > _SHORT_WIDTH and weighed >= _LEAST_ELEMENTS

    def default(self, problem: RowProblem) -> Config:
        return {}

    def scratch(self, problem: RowProblem, config: Config) -> Sequence[int]:
        return [each.span_bytes for each in _copies(problem).values()]

    def launches(self, problem: RowProblem, config: Config) -> list[Launch]:
        copies = _copies(problem)
        read, plain = (
            tuple(each and copies.get(each, each) for each in tensors)
            for tensors in (problem.read, problem.plain)
        )
        anchor = copies.get(problem.anchor, problem.anchor)
        dense = replace(problem, read=read, plain=plain, anchor=anchor)
        variant = next(
            each
            for each in self._others
            if each.supports(dense.card) and each.takes(dense) and each.suits(dense)
        )
        launches = list(variant.launches(dense, variant.default(dense)))
        for given, copy in copies.items():
            if given == problem.output:
                launches += copy_launches(self.name, copy, given)
            else:
                launches[:0] = copy_launches(self.name, given, copy)
        return launches
