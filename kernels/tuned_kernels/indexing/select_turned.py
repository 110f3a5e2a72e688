"""`index_select` from a transposed source."""

from __future__ import annotations

from dataclasses import replace

from tuned_kernels.elementwise.copy import COPY_SOURCES, copy_launches
from tuned_kernels.elementwise.variants import Tiled
from tuned_kernels.indexing.select_narrow import Joined
from tuned_kernels.indexing.select_problem import SelectProblem
from tuned_kernels.indexing.select_variants import Rows
from tuned_kernels.runtime.layout import Dim
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Config, Variant

_SELECTING = Joined(), Rows()


class Turned(Variant[SelectProblem]):
    """Transposes the source into scratch memory, and copies whole rows from there.

    Picked where they lie, elements would each cost a sector.
    """

    name = "turned"
    source, other_sources = Tiled.source, (Rows.source, Joined.source, *COPY_SOURCES)
    space = {}

    def takes(self, problem: SelectProblem) -> bool:
        """A matrix, if its copy is no more than 8 times the size of the output."""
        if problem.output.is_lazy or len(problem.unpicked) != 1:
            return False
        (row,), picked = problem.unpicked, problem.picked
        is_across = picked.strides[1] == row.strides[0] == 1 < row.strides[1]
        is_broad = min(problem.source_rows, row.size) >= 16
        return is_across and is_broad and problem.source_rows <= 8 * picked.size

    def suits(self, problem: SelectProblem) -> bool:
        is_dense = problem.source_rows * problem.source.dtype.itemsize <= 12 * problem.picked.size
        return is_dense and problem.output.numel >= 1 << 20

    def default(self, problem: SelectProblem) -> Config:
        return {}

    def scratch(self, problem: SelectProblem, config: Config) -> list[int]:
        return [_copy(problem).span_bytes]

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        (row,), picked, copy = problem.unpicked, problem.picked, _copy(problem)
        matrix = replace(problem.source, shape=copy.shape, strides=(1, row.strides[1]))
        rest = replace(
            problem,
            source=copy,
            picked=Dim(picked.size, (picked.strides[0], row.size)),
            unpicked=[Dim(row.size, (1, 1))],
        )
        variant = next(each for each in _SELECTING if each.takes(rest))
        turning = copy_launches(problem.op, matrix, copy)
        return [*turning, *variant.launches(rest, variant.default(rest))]


def _copy(problem: SelectProblem) -> TensorInfo:
    width, output = problem.unpicked[0].size, problem.output
    shape, slot = (problem.source_rows, width), problem.scratch_slot(0)
    return replace(output, slot=slot, shape=shape, strides=(width, 1), phase=0)
