"""The variant for Hopper's own instructions. See `wgmma.cu`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from tuned_kernels.products.axes import Matrices
from tuned_kernels.products.instructions import wgmma
from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiling import SPLITS, Tiled, Tiling, is_filled, is_worth_a_tile
from tuned_kernels.runtime.arguments import ABSENT, Argument, compound, u32
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.sources import Launch, instantiate
from tuned_kernels.runtime.tensor_maps import LINE_BYTES, tensor_map
from tuned_kernels.runtime.variant import Config

_SLAB, _WARP_ROWS, _THREADS = 64, 16, 384
# The staging buffers, the barriers, and room to align the stages.
_OTHER_SHARED_BYTES = 16 * _WARP_ROWS * LINE_BYTES + 128 + 1024
_STAGES = (3, 4, 6, 8)
# Slabs, columns and whether warpgroups alternate. The others seldom win.
_DEFAULT_TILES = (
    *((1, columns, False) for columns in (256, 192, 128, 64)),
    *((1, columns, True) for columns in (192, 128, 64)),
    (2, 128, True),
)


class ByWgmma(Tiled):
    name = "wgmma"
    source = Path(__file__).with_name("wgmma.cu")
    space = {
        "slabs": (1, 2),
        "columns": (64, 128, 192, 256),
        "stages": _STAGES,
        "cluster": (1, 2),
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
        return is_worth_a_tile(problem) and max(problem.sizes[1:3]) >= _SLAB

    def tiling(self, problem: Product, config: Config) -> Tiling:
        depth, cluster = LINE_BYTES // problem.operands[0].dtype.itemsize, config["cluster"]
        sides = cluster * _rows(config), config["columns"], depth
        whole = Tiling(problem, *sides, 1, config["band"] // cluster)
        room = max(problem.multiprocessors // (cluster * whole.count), 1)
        return replace(whole, wanted_splits=min(config["splits"], room))

    def allows(self, problem: Product, config: Config) -> bool:
        """`splits` is a limit. There are only as many as give each multiprocessor one tile."""
        is_reached = 2 * self.tiling(problem, config).wanted_splits > config["splits"]
        return is_reached and super().allows(problem, config)

    def fits(self, problem: Product, config: Config) -> bool:
        """Float8 keeps one more slab of totals."""
        columns, cluster, slabs = config["columns"], config["cluster"], config["slabs"]
        return bool(
            slabs * columns <= 256
            and (problem.operands[0].dtype.itemsize > 1 or (slabs + 1) * columns <= 384)
            and config["stages"] in self._stages(problem, config)[-2:]
            and is_filled(problem, cluster * _rows(config), columns, _SLAB)
            and (cluster == 1 or (columns > _SLAB and is_readable(problem.sides[1])))
        )

    def default(self, problem: Product) -> Config:
        candidates: list[Config] = []
        for slabs, columns, alternate in _DEFAULT_TILES:
            config = {"slabs": slabs, "columns": columns, "alternate": alternate, "band": 16}
            config["stages"] = self._stages(problem, config)[-1]
            alone = {**config, "cluster": 1, "splits": 1}
            candidates += self.with_splits(problem, alone)
            if self.tiling(problem, alone).count > problem.multiprocessors:
                candidates += self.with_splits(problem, {**alone, "cluster": 2})
        if problem.operands[0].dtype.itemsize == 1:
            candidates = [each for each in candidates if each["slabs"] * each["columns"] <= 128]
        return min(candidates, key=lambda config: self.microseconds(problem, config))

    def microseconds(self, problem: Product, config: Config) -> float:
        """A fit to an H100's times. A slice waits for the tensor cores or for L2."""
        tiling, rows, cluster = self.tiling(problem, config), _rows(config), config["cluster"]
        (batch, m, n, k), columns = problem.sizes, tiling.columns
        tiles, area = cluster * tiling.count, rows * columns / (128 * 256)
        a, b = map(_lines_touched, problem.sides)
        loading = (
            1.78e-3 * (a * rows + b * columns / cluster) * min(tiles / problem.multiprocessors, 1)
        )
        multiplying = max(0.47 * area + 2.6e-4 * (rows + columns), loading)
        multiplying *= tiling.split_depth / tiling.depth
        is_curved = problem.activation not in ("none", "relu")
        finishing = area * (2.2 + 1.6 * is_curved + 2.1 * ("residual" in problem.extras))
        turns = ceil_div(tiles, problem.multiprocessors)
        if config["alternate"]:
            busy = turns * max(1.08 * multiplying, 1.44 * finishing) + finishing
        else:
            busy = turns * (multiplying + finishing)
        streaming = batch * (m * k + n * k + m * n) * problem.operands[0].dtype.itemsize / 2.8e6
        merging = 4.3 + tiling.splits * batch * m * n / 8e5 if tiling.splits > 1 else 0
        return float(max(busy, streaming) + busy / 20 + merging + 0.4 * cluster)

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
            *(
                _mapped(side, side.is_by_column, _SLAB)
                if is_readable(side)
                else side.operand(problem.indexer)
                for side in problem.sides
            ),
            _mapped(out, True, _WARP_ROWS) if is_mapped else ABSENT,
            problem.sizes_argument,
            problem.sink(tiling.splits),
        ]
        settings = map(config.get, ("slabs", "stages", "cluster", "alternate"))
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
        shared_bytes = config["stages"] * _stage_bytes(config) + _OTHER_SHARED_BYTES
        first = Launch(kernel, blocks, _THREADS, arguments, shared_bytes, cluster)
        return [first, *problem.merging(tiling.splits)]

    @staticmethod
    def _stages(problem: Product, config: Config) -> list[int]:
        room = problem.card.shared_bytes - _OTHER_SHARED_BYTES
        return [stages for stages in _STAGES if stages * _stage_bytes(config) <= room]


class Gathered(ByWgmma):
    """`wgmma` on halves that lie in whole words, but not as TMA can describe."""

    name = "gathered"

    def can_load(self, problem: Product) -> bool:
        others = [side for side in problem.sides if not is_readable(side)]
        return bool(others) and all(side.pack == 8 and not side.tensor.is_lazy for side in others)

    def suits(self, problem: Product) -> bool:
        return False


def _rows(config: Config) -> int:
    return int(_SLAB * config["slabs"] * (1 if config["alternate"] else 2))


def _stage_bytes(config: Config) -> int:
    return int((_rows(config) + config["columns"]) * LINE_BYTES)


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
