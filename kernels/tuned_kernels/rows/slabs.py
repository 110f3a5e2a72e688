"""The variant of softmax and the norms for many short rows of an odd width. See `slabs.cuh`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

from tuned_kernels.rows.problem import RowProblem
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, u32
from tuned_kernels.runtime.layout import ceil_div, power_of_two, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

# A thread's count of elements is rounded up to this, so that neighbouring widths share a kernel.
_ITEM_STEP = 4
_BANK_BYTES = 4
# A smaller call costs only its launch, so a kernel for its own width would gain nothing.
_LEAST_ROWS, _USUAL_ELEMENTS = 16, 1 << 15
_WIDEST = 256  # In a wider row, the loose elements at its two ends matter little.


def _moved(problem: RowProblem) -> list[TensorInfo]:
    """Of the two inputs and the two outputs that there may be, those with no gaps."""
    large = filter(None, (*problem.read[:2], *problem.plain[:2]))
    return list(filter(problem.is_dense, large))


def _tensor_arguments(problem: RowProblem) -> list[Argument]:
    """Each is marked with where the teams find it."""
    moved, arguments = _moved(problem), problem.tensor_arguments()
    for number, tensor in enumerate((*problem.read, *problem.plain)):
        if tensor in moved or (tensor and number < 2):
            mark = "Moved" if tensor in moved else "Strided"
            arguments[number] = replace(
                arguments[number], ctype=instantiate(mark, arguments[number])
            )
    return arguments


def _conflicts(width: int, itemsize: int, lanes: int, spacing: int) -> int:
    """The passes that a warp takes over shared memory for a few elements of each of its rows."""
    starts = [lane // lanes * spacing * width + lane % lanes for lane in range(WARP)]
    accesses = ({(start + n) * itemsize // _BANK_BYTES for start in starts} for n in range(4))
    return sum(max(Counter(word % WARP for word in words).values()) for words in accesses)


class Slabs(Variant[RowProblem]):
    """A thread holds at most `items` elements of a row."""

    name = "slabs"
    space = {"items": (16, 32), "threads": (64, 128)}

    def __init__(self, general: Path) -> None:
        vars(self).update(source=general.with_stem(f"{general.stem}_slabs"))

    def takes(self, problem: RowProblem) -> bool:
        rows = problem.rows
        is_odd = problem.pack == 1 or problem.is_ragged
        return (
            is_odd
            and rows.count >= _LEAST_ROWS
            and all(map(problem.is_dense, filter(None, problem.plain[:2])))
            and all(rows.strides(each)[1] == [1] for each in problem.read[2:] if each)
            and self.allows(problem, self.default(problem))
        )

    def suits(self, problem: RowProblem) -> bool:
        rows = problem.rows
        is_large = rows.count * rows.width >= _USUAL_ELEMENTS
        return rows.width <= _WIDEST and (is_large or rows.is_outer)

    def allows(self, problem: RowProblem, config: Config) -> bool:
        fits = problem.card.has_room(self._shared_bytes(problem, config))
        return fits and self._lanes(problem, config) <= WARP

    def default(self, problem: RowProblem) -> Config:
        is_double = problem.computed.itemsize > 4
        return (
            {"items": 16, "threads": 64}
            if is_double
            else {"items": 32 // problem.copies, "threads": 128}
        )

    def launches(self, problem: RowProblem, config: Config) -> list[Launch]:
        rows, lanes, threads = problem.rows, self._lanes(problem, config), config["threads"]
        items = round_up(ceil_div(rows.width, lanes), _ITEM_STEP)
        computed = dtypes.stored_ctype(problem.computed)
        kept = "Kept::computed" if problem.computed.itemsize == 4 else "Kept::stored"
        held = instantiate("Holding", computed, 1, items, kept, False, "NoCluster")
        shapes, tensors = rows.shapes(), _tensor_arguments(problem)
        expression = instantiate(
            self.source.stem, problem.formula, held, lanes, items - _ITEM_STEP, *shapes, *tensors
        )
        kernel = Kernel(self.source, expression, problem.preamble)
        spacing_bits = min(
            range((threads // WARP).bit_length()),
            key=lambda bits: _conflicts(rows.width, problem.input.dtype.itemsize, lanes, 1 << bits),
        )
        arguments = [*shapes, problem.settings, u32(spacing_bits), *tensors]
        blocks = ceil_div(rows.count, threads // lanes)
        return [Launch(kernel, blocks, threads, arguments, self._shared_bytes(problem, config))]

    @staticmethod
    def _lanes(problem: RowProblem, config: Config) -> int:
        return power_of_two(ceil_div(problem.rows.width, config["items"]))

    def _shared_bytes(self, problem: RowProblem, config: Config) -> int:
        """As `Slabs::place` lays it out."""
        teams = config["threads"] // self._lanes(problem, config)
        room = round_up(teams * problem.rows.width, WIDEST_ACCESS)
        return sum(room * each.dtype.itemsize + WIDEST_ACCESS for each in _moved(problem))
