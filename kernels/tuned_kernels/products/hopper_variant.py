"""The variant for Hopper's own instructions. See `wgmma.cu`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tuned_kernels.products.axes import Matrices
from tuned_kernels.products.instructions import wgmma
from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiling import SPLITS, Tiled, Tiling, is_filled, is_worth_a_tile
from tuned_kernels.runtime.arguments import Argument, compound, u32
from tuned_kernels.runtime.backend import Backend, backend_for
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.tensor_maps import LINE_BYTES, NO_TENSOR_MAP, tensor_map
from tuned_kernels.runtime.variant import Config

_SLAB, _WARP_ROWS, _THREADS = 64, 16, 384
# The staging buffers, the barriers, and room to align the stages.
_OTHER_SHARED_BYTES = 16 * _WARP_ROWS * LINE_BYTES + 128 + 1024
_STAGES = (3, 4, 6, 8)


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
        "splits": SPLITS,
    }
    blocks_per_core, split_slices = 1, 24

    def runs_on(self, backend: Backend) -> bool:
        return backend.is_hopper

    def takes(self, problem: Product) -> bool:
        """Only halves can be turned on their way to the tensor cores."""
        return (
            super().takes(problem)
            and problem.suits_tensor_cores
            and problem.indexer.bits == 32
            and min(problem.sizes[1:]) > 1
            and all(
                _can_be_mapped(side, side.is_by_column)
                and (side.is_by_column or side.tensor.dtype.itemsize == 2)
                for side in problem.sides
            )
        )

    def suits(self, problem: Product) -> bool:
        """Batches of small matrices would leave its tiles mostly empty."""
        return is_worth_a_tile(problem) and max(problem.sizes[1:3]) >= _SLAB

    def tiling(self, problem: Product, config: Config) -> Tiling:
        depth, cluster = LINE_BYTES // problem.operands[0].dtype.itemsize, config["cluster"]
        sides = cluster * _rows(config), config["columns"], depth
        return Tiling(problem, *sides, config["splits"], config["band"] // cluster)

    def fits(self, problem: Product, config: Config) -> bool:
        """Float8 keeps two sets of totals."""
        columns, cluster = config["columns"], config["cluster"]
        return bool(
            config["slabs"] * columns <= (128 if problem.operands[0].dtype.itemsize == 1 else 256)
            and config["stages"] in self._stages(problem, config)[-2:]
            and is_filled(problem, cluster * _rows(config), columns, _SLAB)
            and (cluster == 1 or (columns > _SLAB and config["splits"] == 1))
        )

    def preferred(self, problem: Product) -> Sequence[tuple[float, Config]]:
        """Warpgroups take turns where the epilogue is a large part of the work."""
        turns = 1.05 if problem.activation != "none" and problem.sizes[3] <= 2048 else 0.88
        found: list[tuple[float, Config]] = []
        shapes = (
            (1, 1, 256, False),
            (0.95, 1, 192, False),
            (0.85, 1, 128, False),
            (0.6, 1, 64, False),
            (turns, 2, 128, True),
            (0.55, 1, 128, True),
            (0.4, 1, 64, True),
        )
        for speed, slabs, columns, alternate in shapes:
            config = {"slabs": slabs, "columns": columns, "alternate": alternate, "band": 16}
            config["stages"] = self._stages(problem, config)[-1]
            alone = self.tiling(problem, {**config, "cluster": 1, "splits": 1})
            is_paired = (
                alone.down % 2 == 0 and alone.count > problem.multiprocessors and columns > _SLAB
            )
            found.append((speed, {**config, "cluster": 1 + (is_paired and not alternate)}))
        return found

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        tiling, cluster, out = self.tiling(problem, config), config["cluster"], problem.out
        is_staged = tiling.splits == 1 and out.tensor.dtype.itemsize == 2 and problem.out_pack > 1
        is_staged &= _can_be_mapped(out, by_column=True)
        holds = (
            is_staged and "residual" in problem.extras and _is_in_words(problem.along("residual"))
        )
        (a, b), typed = problem.sides, (problem.sizes_argument, problem.sink(tiling.splits))
        settings = map(config.get, ("slabs", "stages", "cluster", "alternate"))
        kernel = Kernel(
            self.source,
            instantiate("product_by_wgmma", "Mma", *settings, is_staged, holds, *typed),
            wgmma(
                (a.tensor.dtype, b.tensor.dtype), tiling.columns, (a.is_by_column, b.is_by_column)
            ),
        )
        maps = [_mapped(side, side.is_by_column, _SLAB) for side in problem.sides]
        maps.append(_mapped(out, True, _WARP_ROWS) if is_staged else NO_TENSOR_MAP)
        has_batch = (u32(side.batch[0].strides[0] > 0) for side in problem.sides)
        arguments = [*maps, *typed, tiling.argument, compound("Array<u32, 2>", *has_batch)]
        blocks = cluster * min(tiling.count, max(problem.multiprocessors // cluster, 1))
        shared_bytes = config["stages"] * _stage_bytes(config) + _OTHER_SHARED_BYTES
        first = Launch(kernel, blocks, _THREADS, arguments, shared_bytes, cluster)
        return [first, *problem.merging(tiling.splits)]

    @staticmethod
    def _stages(problem: Product, config: Config) -> list[int]:
        room = backend_for(problem.output.device).max_shared_bytes - _OTHER_SHARED_BYTES
        return [stages for stages in _STAGES if stages * _stage_bytes(config) <= room]


def _rows(config: Config) -> int:
    return int(_SLAB * config["slabs"] * (1 if config["alternate"] else 2))


def _stage_bytes(config: Config) -> int:
    return int((_rows(config) + config["columns"]) * LINE_BYTES)


def _is_in_words(matrices: Matrices) -> bool:
    return matrices.alignment(by_column=True) == 8 and not matrices.tensor.is_lazy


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
