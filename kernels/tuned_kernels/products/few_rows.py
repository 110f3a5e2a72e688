"""The variant for a few rows of halves, as in decoding. See `few_rows.cu`."""

from __future__ import annotations

from pathlib import Path

from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiling import Tiled, Tiling
from tuned_kernels.runtime.layout import power_of_two
from tuned_kernels.runtime.sources import WARP, Launch, instantiate
from tuned_kernels.runtime.variant import Config

_STEP, _MOST_ROWS, _MOST_REGISTERS = 32, 32, 104


class FewRows(Tiled):
    """A block has `columns` columns, and each of its `warps` reads `unroll` steps at a time."""

    name = "few_rows"
    source = Path(__file__).with_name("few_rows.cu")
    space = {
        "columns": (16, 32, 64),
        "warps": (2, 4, 8, 16),
        "unroll": (1, 2, 4),
        "splits": (1, 2, 4, 8),
    }
    needs_ptx = True
    least_split_depth = 512

    def takes(self, problem: Product) -> bool:
        return (
            super().takes(problem)
            and problem.suits_tensor_cores
            and problem.operands[0].dtype.itemsize == 2
            and problem.indexer.bits == 32
            and problem.sizes[1] <= 2 * _MOST_ROWS
            and not problem.border
            and not any(side.tensor.is_lazy for side in problem.sides)
            and all([dim.strides[0] for dim in side.columns] == [1] for side in problem.sides)
        )

    def suits(self, problem: Product) -> bool:
        return False

    def tiling(self, problem: Product, config: Config) -> Tiling:
        depth = _STEP * config["unroll"]
        return Tiling(problem, _rows(problem), config["columns"], depth, config["splits"])

    def fits(self, problem: Product, config: Config) -> bool:
        rows, columns = _rows(problem), config["columns"]
        registers = rows * columns // WARP + config["unroll"] * (rows + columns) // 2
        has_room = problem.card.has_room(_shared_bytes(problem, config))
        return bool(registers <= _MOST_REGISTERS and has_room)

    def default(self, problem: Product) -> Config:
        return {"columns": 16, "warps": 8, "unroll": 2, "splits": 1}

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        tiling = self.tiling(problem, config)
        typed = problem.arguments(tiling.splits)
        settings = tiling.rows, tiling.columns, config["unroll"], _run(problem)
        kernel = problem.kernel(self.source, instantiate("product_of_few_rows", *settings, *typed))
        threads, shared_bytes = WARP * config["warps"], _shared_bytes(problem, config)
        first = Launch(kernel, tiling.count, threads, [*typed, tiling.argument], shared_bytes)
        return [first, *problem.merging(tiling.splits)]


def _rows(problem: Product) -> int:
    return min(max(power_of_two(problem.sizes[1]), 8), _MOST_ROWS)


def _run(problem: Product) -> int:
    return min(side.alignment(by_column=True) for side in problem.sides)


def _shared_bytes(problem: Product, config: Config) -> int:
    return int(config["warps"] * _rows(problem) * (config["columns"] + 4) * 4)
