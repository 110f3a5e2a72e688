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

    def __init__(self, *, unrolls: bool = True) -> None:
        """Without `unrolls` the default is one pack a thread, which suits a long formula."""
        self._unrolls = unrolls

    def takes(self, problem: MapProblem) -> bool:
        return problem.by_rows is not None

    def suits(self, problem: MapProblem) -> bool:
        """Not for short ragged rows, where most warps would hold a pack that goes by elements."""
        return _has_whole_packs(problem) or problem.dims[0].size >= 48 * problem.widest_pack

    def default(self, problem: MapProblem) -> Config:
        """Small blocks spread a small call. In a large one, a thread keeps two loads in flight."""
        if problem.output.numel <= problem.card.wave_threads * problem.widest_pack:
            return {"threads": 128, "unroll": 1}
        if self._unrolls and len(problem.tensors) <= 2 and _has_whole_packs(problem):
            return {"threads": 128, "unroll": 2}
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
        """The largest tile of which each multiprocessor gets several."""
        sweep = _tiles(problem)
        tiles = [dict(zip(self.space, each, strict=True)) for each in _DEFAULT_TILES]
        is_small = problem.output.numel < _LEAST_LARGE_TILES * 64 * 64 * problem.multiprocessors
        is_narrow = sweep.pack * max(each.dtype.itemsize for each in problem.tensors) < 4
        skipped = 3 if is_narrow else 2 if is_small else 0
        return next(config for config in tiles[skipped:] if self.allows(problem, config))

    def launches(self, problem: MapProblem, config: Config) -> list[Launch]:
        sweep = _tiles(problem)
        width, height, *batch = (dim.size for dim in sweep.dims)
        sizes = [ceil_div(width, config["tile_x"]), ceil_div(height, config["tile_y"]), *batch]
        return self._launch(
            problem, sweep, config, sizes=sizes, per_block=1, extents=[width, height]
        )


_DEFAULT_TILES = (
    *((256, 64, 64), (256, 64, 32)),
    *((256, 32, 32), (128, 32, 32), (128, 64, 32), (256, 16, 16)),
)
_LEAST_LARGE_TILES = 4


def _has_whole_packs(problem: MapProblem) -> bool:
    """Or else one long row, which has only two ends."""
    is_whole = problem.rows_start_aligned and problem.dims[0].size % problem.widest_pack == 0
    return is_whole or len(problem.dims) == 1


def _tiles(problem: MapProblem) -> Sweep:
    assert problem.by_tiles is not None
    return problem.by_tiles


VARIANTS = (Tiled(), Packed(), Strided())
# For an op whose result always lies as its operands do.
UNTILED = VARIANTS[1:]
