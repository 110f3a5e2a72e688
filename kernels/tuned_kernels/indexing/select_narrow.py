"""The `index_select` kernels for slices that are single elements, or rows of a few odd words."""

from __future__ import annotations

import math
from pathlib import Path

from tuned_kernels.indexing.select_problem import SECTOR_BYTES, SelectProblem
from tuned_kernels.runtime.arguments import pointer, u32
from tuned_kernels.runtime.layout import (
    Dim,
    ceil_div,
    dense_strides,
    power_of_two,
    round_up,
    same_layout,
)
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_HERE = Path(__file__).parent


class Staged(Variant[SelectProblem]):
    """A block stages as many source rows as fit in `stage_kib`, and at least one.

    It takes two if they nearly fit, which halves the reads of the index.
    """

    name = "staged"
    source = _HERE / "select_staged.cu"
    space = {"threads": (256, 512, 1024), "stage_kib": (8, 16, 32, 64), "store_bytes": (4, 8, 16)}

    def takes(self, problem: SelectProblem) -> bool:
        """A block stays within one matrix, so many tiny ones would leave it all but idle."""
        is_lazy = problem.source.is_lazy or problem.output.is_lazy
        if is_lazy or problem.picked.strides != (1, 1):
            return False
        rows, *outer = _rows(problem)
        fits = _row_bytes(problem) <= problem.card.shared_bytes
        return fits and (not outer or rows.size * problem.picked.size >= 128)

    def suits(self, problem: SelectProblem) -> bool:
        """Many rows that are too long for L1, and picks that touch most of each one's sectors.

        Words under 4 bytes are staged a few at a time, which only the longest rows repay.
        """
        row_bytes, is_large = _row_bytes(problem), problem.output.numel >= 1 << 20
        is_dense = 2 * row_bytes <= problem.picked.size * SECTOR_BYTES
        is_long = row_bytes >= (8 << 10 if _word_bytes(problem) >= 4 else 48 << 10)
        return (
            is_large and is_dense and is_long and 2 * _row_count(problem) >= problem.multiprocessors
        )

    def default(self, problem: SelectProblem) -> Config:
        row_bytes = _row_bytes(problem)
        is_alone = problem.card.resident_blocks(row_bytes) < 2
        threads = 256 if row_bytes < 16 << 10 else 1024 if is_alone else 512
        store_bytes = min(max(2 * problem.source.dtype.itemsize, 4), WIDEST_ACCESS)
        stage_kib = 16 if threads == 256 else 64
        return {"threads": threads, "stage_kib": stage_kib, "store_bytes": store_bytes}

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        indexer, itemsize = problem.indexer, problem.source.dtype.itemsize
        (rows, *outer), picks, row_bytes = _rows(problem), problem.picked.size, _row_bytes(problem)
        out_strides, in_strides = ([d.strides[n] for d in (rows, *outer)] for n in range(2))

        word = _word_bytes(problem)
        store = min(_widest(problem.output, picks, *out_strides), config["store_bytes"])
        pack = max(store // itemsize, 1)

        threads = config["threads"]
        lanes = min(power_of_two(picks // pack), threads)
        # Rows that are very short, or an index that is very long, must not make too few blocks.
        counted_bytes = max(row_bytes, min(picks, threads) * itemsize)
        fitting = (config["stage_kib"] << 10) / counted_bytes
        height = min(max(int(fitting), 2 if fitting >= 1.5 else 1), rows.size)
        share = min(picks, round_up(max(4 * problem.source_rows, 8 * threads), pack))
        sizes = [ceil_div(picks, share), ceil_div(rows.size, height), *(d.size for d in outer)]

        tiles, staged = indexer.shape(sizes), indexer.shape([row_bytes // word, height])
        views = (
            indexer.tensor(problem.output, [1, *out_strides], problem.elements.ctype),
            indexer.tensor(
                problem.source, [1, *(n * itemsize // word for n in in_strides)], f"Word<{word}>"
            ),
            indexer.tensor(problem.index, [problem.index_stride]),
        )
        extents = [indexer.offset(extent) for extent in (share, picks, rows.size)]
        expression = instantiate("select_staged", threads, pack, extents[0], tiles, *views)
        kernel = Kernel(self.source, expression)
        arguments = [tiles, staged, *extents, u32(lanes), *views, problem.bounds]
        return [Launch(kernel, math.prod(sizes), threads, arguments, height * row_bytes)]


def _rows(problem: SelectProblem) -> list[Dim]:
    return list(problem.unpicked) or [Dim(1, (0, 0))]


def _widest(tensor: TensorInfo, *steps: int) -> int:
    itemsize = tensor.dtype.itemsize
    return math.gcd(WIDEST_ACCESS, tensor.phase, *(step * itemsize for step in steps))


def _word_bytes(problem: SelectProblem) -> int:
    """The widest access by which every source row can be staged."""
    return _widest(problem.source, problem.source_rows, *(dim.strides[1] for dim in _rows(problem)))


def _row_count(problem: SelectProblem) -> int:
    return problem.output.numel // problem.picked.size


def _row_bytes(problem: SelectProblem) -> int:
    """The length of the source along the selected dimension."""
    return problem.source_rows * problem.source.dtype.itemsize


class Joined(Variant[SelectProblem]):
    name = "joined"
    source = _HERE / "select_joined.cu"
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4), "stream": (False, True)}

    def takes(self, problem: SelectProblem) -> bool:
        """Rows of 16 bytes or more, so that a store spans two at most."""
        words = problem.words
        if words is None or words.size == WIDEST_ACCESS or problem.row_bytes < WIDEST_ACCESS:
            return False
        sizes, strides = zip(*((d.size, d.strides[0]) for d in _joined_dims(problem)), strict=True)
        is_dense = same_layout(sizes, strides, dense_strides(sizes, range(len(sizes))))
        return is_dense and problem.output.phase == 0

    def suits(self, problem: SelectProblem) -> bool:
        """Until the card is full, a thread for each word finishes sooner."""
        return problem.waves > 1

    def default(self, problem: SelectProblem) -> Config:
        return {"threads": 256, "unroll": 2, "stream": True}

    def launches(self, problem: SelectProblem, config: Config) -> list[Launch]:
        assert problem.words is not None
        indexer, dims, ctype = problem.indexer, _joined_dims(problem), problem.words.ctype
        shape = indexer.shape([dim.size for dim in dims])
        source = indexer.tensor(problem.source, [dim.strides[1] for dim in dims], ctype)
        index = indexer.tensor(problem.index, [problem.index_stride])
        settings = (config[name] for name in self.space)
        kernel = Kernel(self.source, instantiate("select_joined", *settings, shape, source, index))
        block_bytes = WIDEST_ACCESS * config["threads"] * config["unroll"]
        arguments = [shape, pointer(ctype, problem.output.slot), source, index, problem.bounds]
        blocks = ceil_div(problem.output.span_bytes, block_bytes)
        return [Launch(kernel, blocks, config["threads"], arguments)]


def _joined_dims(problem: SelectProblem) -> list[Dim]:
    assert problem.words is not None
    row, *outer = problem.words.others
    return [row, problem.words.picked, *outer]
