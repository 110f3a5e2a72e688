"""The variant for a few rows of halves, as in decoding. See `few_rows.cu`."""

from __future__ import annotations

from pathlib import Path

from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiling import Tiling
from tuned_kernels.runtime.layout import power_of_two
from tuned_kernels.runtime.sources import WARP, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_STEP, _MOST_ROWS, _MOST_REGISTERS = 32, 32, 104
# A block walks the whole depth, which beyond this pays only if the blocks fill the GPU.
_LONG_DEPTH = 6144
_GEMV_ROUND = 4096  # A block of `gemv` reads so many halves at once. It is quicker on whole rounds.


class FewRows(Variant[Product]):
    """A block has `columns` columns, and each of its `warps` reads `unroll` steps at a time."""

    name = "few_rows"
    source = Path(__file__).with_name("few_rows.cu")
    space = {"columns": (16, 32, 64), "warps": (4, 8, 16), "unroll": (1, 2, 4)}
    needs_ptx = True

    def takes(self, problem: Product) -> bool:
        batch, m, n, _ = problem.sizes
        return (
            problem.suits_tensor_cores
            and problem.operands[0].dtype.itemsize == 2
            and problem.indexer.bits == 32
            and m <= 2 * _MOST_ROWS
            and (m * n >= 64 or batch <= 256)
            and not problem.border
            and not any(side.tensor.is_lazy for side in problem.sides)
            and all([dim.strides[0] for dim in side.columns] == [1] for side in problem.sides)
        )

    def suits(self, problem: Product) -> bool:
        """Each block reads all of `a`, so with more rows the variants with tiles move less."""
        (batch, m, n, k), run = problem.sizes, _run(problem)
        is_full = batch * n >= 16 * problem.multiprocessors
        if k < 256 or n < 16 or (k > _LONG_DEPTH and not is_full):
            return False
        if run < 8:
            return m <= (48 if run > 1 else 32)
        if m == 1:
            return (is_full and k % _GEMV_ROUND != 0) or k < 2048
        return m <= 8 or (m <= 16 and (k < 1024 or batch * n * k <= 1 << 22))

    def allows(self, problem: Product, config: Config) -> bool:
        rows, columns = _rows(problem), config["columns"]
        registers = rows * columns // WARP + config["unroll"] * (rows + columns) // 2
        has_room = problem.card.has_room(_shared_bytes(problem, config))
        return bool(registers <= _MOST_REGISTERS and has_room)

    def default(self, problem: Product) -> Config:
        """The fewer blocks there are, the more warps each has, as far as the depth gives work."""
        batch, m, n, k = problem.sizes
        is_wide = m <= 16 and n > 2048 if _run(problem) == 1 else m > _MOST_ROWS
        columns = 32 if is_wide else 16
        blocks = batch * n / columns / problem.multiprocessors
        is_light = _run(problem) == 8 and m <= 16
        warps = 16 if blocks <= (1 if is_light else 2) and k >= 1024 else 8 if blocks <= 3 else 4
        unroll = 4 if is_light and warps > 4 and k >= 6 * _STEP * warps else 2
        return {"columns": columns, "warps": warps, "unroll": unroll}

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        tiling, typed = (
            Tiling(problem, _rows(problem), config["columns"], _STEP),
            problem.arguments(),
        )
        settings = tiling.rows, tiling.columns, config["unroll"], _run(problem)
        kernel = problem.kernel(self.source, instantiate("product_of_few_rows", *settings, *typed))
        threads, shared_bytes = WARP * config["warps"], _shared_bytes(problem, config)
        return [Launch(kernel, tiling.count, threads, [*typed, tiling.argument], shared_bytes)]


def _rows(problem: Product) -> int:
    return min(max(power_of_two(problem.sizes[1]), 8), _MOST_ROWS)


def _run(problem: Product) -> int:
    """The neighbours in one load."""
    return min(side.alignment(by_column=True) for side in problem.sides)


def _shared_bytes(problem: Product, config: Config) -> int:
    return int(config["warps"] * _rows(problem) * (config["columns"] + 4) * 4)
