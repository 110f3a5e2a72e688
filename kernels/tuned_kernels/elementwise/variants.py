"""The three elementwise kernels: their search spaces, defaults and launch geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from tuned_kernels.elementwise.problem import MapProblem, Sweep
from tuned_kernels.runtime.cards import MAX_STATIC_SHARED_BYTES
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant

_HERE = Path(__file__).parent


class _MapVariant(Variant[MapProblem]):
    def _launch(
        self,
        problem: MapProblem,
        sweep: Sweep,
        config: Config,
        *,
        sizes: Sequence[int],
        per_block: int,
        extents: Sequence[int] = (),
    ) -> list[Launch]:
        """Every kernel takes the `sizes` that it unravels, some `extents`, and the operands."""
        shape, operands = problem.indexer.shape(sizes), problem.arguments(sweep)
        settings = (config[name] for name in self.space)
        expression = instantiate(
            f"map_{self.name}", problem.formula, sweep.pack, *settings, shape, *operands
        )
        kernel = Kernel(self.source, expression, problem.preamble)
        arguments = [shape, *map(problem.indexer.offset, extents), *operands]
        return [Launch(kernel, ceil_div(math.prod(sizes), per_block), config["threads"], arguments)]


class Strided(_MapVariant):
    name = "strided"
    source = _HERE / "strided.cu"
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4, 8)}

    def __init__(self, threads: int = 256, unroll: int = 4) -> None:
        self._default = {"threads": threads, "unroll": unroll}

    def default(self, problem: MapProblem) -> Config:
        return dict(self._default)

    def launches(self, problem: MapProblem, config: Config) -> list[Launch]:
        sizes, per_block = [dim.size for dim in problem.dims], config["threads"] * config["unroll"]
        return self._launch(problem, problem.by_elements, config, sizes=sizes, per_block=per_block)


class Packed(_MapVariant):
    name = "packed"
    source = _HERE / "packed.cu"
    space = {"threads": (64, 128, 256, 512, 1024), "unroll": (1, 2, 4)}

    def takes(self, problem: MapProblem) -> bool:
        return problem.by_rows is not None

    def suits(self, problem: MapProblem) -> bool:
        """Not for short ragged rows, in which most packs would go element by element."""
        width, pack = problem.dims[0].size, problem.widest_pack
        whole_packs = problem.rows_start_aligned and width % pack == 0
        return whole_packs or len(problem.dims) == 1 or width >= 16 * pack

    def default(self, problem: MapProblem) -> Config:
        return {"threads": 256, "unroll": 1}

    def launches(self, problem: MapProblem, config: Config) -> list[Launch]:
        sweep = problem.by_rows
        assert sweep is not None
        width, *outer = (dim.size for dim in sweep.dims)
        lead_in = 0 if problem.rows_start_aligned else sweep.pack - 1
        sizes = [ceil_div(lead_in + width, sweep.pack), *outer]
        per_block = config["threads"] * config["unroll"]
        return self._launch(
            problem, sweep, config, sizes=sizes, per_block=per_block, extents=[width]
        )


class Tiled(_MapVariant):
    name = "tiled"
    source = _HERE / "tiled.cu"
    space = {
        "threads": (128, 256, 512),
        "tile_x": (16, 32, 64, 128, 256),
        "tile_y": (16, 32, 64, 128),
    }

    def takes(self, problem: MapProblem) -> bool:
        """A block stays within one matrix, so many tiny ones would leave it all but idle."""
        if problem.by_tiles is None:
            return False
        x, y, *batch = problem.by_tiles.dims
        return not batch or x.size * y.size >= 128

    def suits(self, problem: MapProblem) -> bool:
        return min(dim.size for dim in _tiles(problem).dims[:2]) >= 16

    def allows(self, problem: MapProblem, config: Config) -> bool:
        sweep, area = _tiles(problem), config["tile_x"] * config["tile_y"]
        packs_per_thread = area // (sweep.pack * config["threads"])
        tensors = zip(problem.tensors[1:], sweep.accesses, strict=True)
        staged = {tensor.dtype for tensor, access in tensors if access == "transposed"}
        shared_bytes = area * sum(dtype.itemsize for dtype in staged)
        return bool(1 <= packs_per_thread <= 8 and shared_bytes <= MAX_STATIC_SHARED_BYTES)

    def default(self, problem: MapProblem) -> Config:
        tiles = ({"threads": 256, "tile_x": x, "tile_y": y} for x, y in _DEFAULT_TILES)
        return next(config for config in tiles if self.allows(problem, config))

    def launches(self, problem: MapProblem, config: Config) -> list[Launch]:
        sweep = _tiles(problem)
        width, height, *batch = (dim.size for dim in sweep.dims)
        sizes = [ceil_div(width, config["tile_x"]), ceil_div(height, config["tile_y"]), *batch]
        return self._launch(
            problem, sweep, config, sizes=sizes, per_block=1, extents=[width, height]
        )


_DEFAULT_TILES = ((64, 64), (64, 32), (32, 32), (16, 16))


def _tiles(problem: MapProblem) -> Sweep:
    assert problem.by_tiles is not None
    return problem.by_tiles


VARIANTS = (Tiled(), Packed(), Strided())
# For an op whose result always lies as its operands do.
UNTILED = VARIANTS[1:]
