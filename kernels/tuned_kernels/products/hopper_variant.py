"""The variant for Hopper's own instructions. See `wgmma.cu`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from tuned_kernels.products.axes import Matrices
from tuned_kernels.products.hopper_costs import COLUMNS, SLAB, Work, ranked
from tuned_kernels.products.instructions import wgmma
from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiling import SPLITS, Tiled, Tiling, is_filled, is_worth_a_tile
from tuned_kernels.runtime.arguments import ABSENT, Argument, compound, u32
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import power_of_two, round_up
from tuned_kernels.runtime.sources import Launch, instantiate
from tuned_kernels.runtime.tensor_maps import LINE_BYTES, NO_TENSOR_MAP, tensor_map
from tuned_kernels.runtime.variant import Config

_WARP_ROWS, _THREADS, _MOST_STAGES = 16, 384, 12
# The staging buffers, the barriers, and room to align the stages.
_OTHER_SHARED_BYTES = 16 * _WARP_ROWS * LINE_BYTES + 16 * _MOST_STAGES + 1024


class ByWgmma(Tiled):
    name = "wgmma"
    source = Path(__file__).with_name("wgmma.cu")
    space = {
        "slabs": (1, 2),
        "columns": COLUMNS,
        "cluster": (1, 2, 4),
        "alternate": (False, True),
        "band": (4, 16),
        "splits": (*SPLITS, 128),
    }
    blocks_per_core = 1
    needs_ptx = True

    def supports(self, card: Card) -> bool:
        return card.has_wgmma and card.has_tma

    def takes(self, problem: Product) -> bool:
        return (
            super().takes(problem)
            and problem.suits_wgmma
            and problem.indexer.bits == 32
            and min(problem.sizes[1:]) > 1
            and self.can_load(problem)
        )

    def can_load(self, problem: Product) -> bool:
        return all(map(is_readable, problem.sides))

    def suits(self, problem: Product) -> bool:
        """Batches of small matrices would leave its tiles mostly empty."""
        return is_worth_a_tile(problem) and max(problem.sizes[1:3]) > SLAB // 2

    def tiling(self, problem: Product, config: Config) -> Tiling:
        depth, cluster = LINE_BYTES // problem.operands[0].dtype.itemsize, config["cluster"]
        sides = cluster * _rows(config), config["columns"], depth
        whole = Tiling(problem, *sides, 1, config["band"] // cluster)
        room = problem.multiprocessors // (cluster * whole.count)
        most = max(min(room, problem.sizes[3] // self.least_split_depth), 1)
        return replace(whole, wanted_splits=min(config["splits"], most))

    def allows(self, problem: Product, config: Config) -> bool:
        """`splits` is a limit. There are no more than give each multiprocessor one deep tile."""
        is_reached = 2 * self.tiling(problem, config).wanted_splits > config["splits"]
        return is_reached and super().allows(problem, config)

    def fits(self, problem: Product, config: Config) -> bool:
        """Float8 keeps one more slab of totals. Clusters of 4 cannot use every multiprocessor."""
        columns, cluster, slabs = config["columns"], config["cluster"], config["slabs"]
        return bool(
            slabs * columns <= 256
            and (problem.operands[0].dtype.itemsize > 1 or (slabs + 1) * columns <= 384)
            and _stages(problem, config) >= 3
            and (cluster < 4 or 4.6 * self.tiling(problem, config).count <= problem.multiprocessors)
            and is_filled(problem, cluster * _rows(config), columns, SLAB)
            and (cluster == 1 or is_readable(problem.sides[1]))
        )

    def default(self, problem: Product) -> Config:
        return self.fastest(problem)[1]

    def fastest(self, problem: Product) -> tuple[float, Config]:
        """The configuration that the model expects to be so, after its time in µs."""
        every = (
            (time, {**cut._asdict(), "band": 16, "splits": power_of_two(cut.splits)})
            for time, cut in ranked(self.work(problem))
        )
        return next(each for each in every if self.is_legal(problem, each[1]))

    def work(self, problem: Product) -> Work:
        (a, b), is_curved = problem.sides, problem.activation not in ("none", "relu")
        finishing = 1 + 0.7 * is_curved + ("residual" in problem.extras)
        return Work(
            problem.sizes,
            a.tensor.dtype.itemsize,
            sum(min(x.span, x.numel) * x.dtype.itemsize for x in problem.operands),
            (_lines_touched(a), _lines_touched(b)),
            (not is_readable(a), not is_readable(b)),
            finishing + (not _can_be_mapped(problem.out, by_column=True)),
            problem.multiprocessors,
            self.least_split_depth,
        )

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        tiling, cluster, out = self.tiling(problem, config), config["cluster"], problem.out
        is_staged = tiling.splits == 1 and out.tensor.dtype.itemsize == 2
        is_staged &= [dim.strides[0] for dim in out.columns] == [1]
        is_mapped = is_staged and problem.out_pack > 1 and _can_be_mapped(out, by_column=True)
        readings = (f"Reading::{_reading(problem, role)}" for role in ("bias", "residual"))
        run = min(problem.out_pack, 2)
        finish = instantiate("Staged", run, *readings) if is_staged else "Unstaged"
        a, b = problem.sides
        typed = [
            _source(problem, a, _rows(config)),
            _source(problem, b, tiling.columns // cluster),
            _mapped(out, True, _WARP_ROWS) if is_mapped else ABSENT,
            problem.sizes_argument,
            problem.sink(tiling.splits),
        ]
        stages = _stages(problem, config)
        settings = config["slabs"], stages, cluster, config["alternate"]
        kernel = problem.kernel(
            self.source,
            instantiate("product_by_wgmma", "Mma", *settings, finish, *typed),
            wgmma(
                (a.tensor.dtype, b.tensor.dtype), tiling.columns, (a.is_by_column, b.is_by_column)
            ),
        )
        has_batch = (u32(any(dim.strides[0] for dim in side.batch)) for side in problem.sides)
        arguments = [*typed, tiling.argument, compound("Array<u32, 2>", *has_batch)]
        blocks = cluster * min(tiling.count, max(problem.multiprocessors // cluster, 1))
        shared_bytes = stages * _stage_bytes(problem, config) + _OTHER_SHARED_BYTES
        first = Launch(kernel, blocks, _THREADS, arguments, shared_bytes, cluster)
        return [first, *problem.merging(tiling.splits)]


class Gathered(ByWgmma):
    """`wgmma` on halves that lie in whole words, but not as TMA can describe."""

    name = "gathered"

    def can_load(self, problem: Product) -> bool:
        others = [side for side in problem.sides if not is_readable(side)]
        return bool(others) and all(side.pack == 8 and not side.tensor.is_lazy for side in others)

    def suits(self, problem: Product) -> bool:
        return problem.is_worth_gathering and super().suits(problem)


def _rows(config: Config) -> int:
    return int(SLAB * config["slabs"] * (1 if config["alternate"] else 2))


def _stage_bytes(problem: Product, config: Config) -> int:
    columns = round_up(config["columns"], 1 if problem.sides[1].is_by_column else SLAB)
    return (_rows(config) + columns) * LINE_BYTES


def _stages(problem: Product, config: Config) -> int:
    room = problem.card.shared_bytes - _OTHER_SHARED_BYTES
    return min(room // _stage_bytes(problem, config), _MOST_STAGES)


def _source(problem: Product, side: Matrices, box_rows: int) -> Argument:
    """What a `Feed` in `feeds.cuh` reads."""
    if not is_readable(side):
        return side.operand(problem.indexer)
    whole = _mapped(side, side.is_by_column, box_rows if side.is_by_column else SLAB)
    rest = side.rows[0].size % box_rows if side.is_by_column else 0
    return compound("Mapped", whole, _mapped(side, True, rest) if rest else NO_TENSOR_MAP)


def _lines_touched(side: Matrices) -> float:
    """By one line of a box, on average. It straddles two unless it starts where one does."""
    stride = (side.rows if side.is_by_column else side.columns)[0].strides[0]
    return 2 - math.gcd(stride * side.tensor.dtype.itemsize, LINE_BYTES) / LINE_BYTES


def _reading(problem: Product, role: str) -> str:
    """`Reading` in `staging.cuh`. The registers have room for one matrix."""
    if role not in problem.extras or problem.out_pack == 1:
        return "late"
    addend = problem.along(role)
    if addend.tensor.is_lazy or addend.tensor.dtype.itemsize != 2:
        return "late"
    alignment = addend.alignment(by_column=True)
    if not any(dim.strides[0] for dim in addend.rows):
        return "row" if alignment > 1 else "late"
    has_room = role == "residual" or "residual" not in problem.extras
    return "matrix" if alignment == 8 and has_room else "late"


def is_readable(side: Matrices) -> bool:
    """Only halves can be turned on their way to the tensor cores."""
    is_turnable = side.is_by_column or side.tensor.dtype.itemsize == 2
    return is_turnable and _can_be_mapped(side, side.is_by_column)


def _can_be_mapped(matrices: Matrices, by_column: bool) -> bool:
    tensor, axes = matrices.tensor, (matrices.batch, matrices.rows, matrices.columns)
    if matrices.border or tensor.is_lazy or tensor.phase or any(len(dims) > 1 for dims in axes):
        return False
    batch, outer, inner = (dims[0].strides[0] for dims in axes)
    outer, inner = (outer, inner) if by_column else (inner, outer)
    return (
        inner == 1
        and outer > 0
        and all(n * tensor.dtype.itemsize % 16 == 0 for n in (batch, outer))
    )


def _mapped(matrices: Matrices, by_column: bool, box_lines: int) -> Argument:
    (batch,), (outer,), (inner,) = matrices.batch, matrices.rows, matrices.columns
    outer, inner = (outer, inner) if by_column else (inner, outer)
    sizes = inner.size, outer.size, batch.size if batch.strides[0] else 1
    strides = outer.strides[0], batch.strides[0] or outer.strides[0]
    return tensor_map(matrices.tensor, sizes, strides, box_lines)
