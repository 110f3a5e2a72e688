"""How a product is cut into tiles and its depth into splits, for the variants that do so."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tuned_kernels.products.problem import DIRECT, Product
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, u32
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import WARP
from tuned_kernels.runtime.variant import Config, Variant

SPLITS = (1, 2, 4, 8, 16, 32, 64)
_FEWEST_CORES = 8  # So that the emulator splits too.


@dataclass(frozen=True)
class Tiling:
    """`TileOrder` in `order.cuh`. A split is whole slices of `depth`, and none is empty."""

    problem: Product
    rows: int
    columns: int
    depth: int
    wanted_splits: int = 1
    band: int = 8

    @cached_property
    def down(self) -> int:
        return ceil_div(self.problem.sizes[1], self.rows)

    @cached_property
    def across(self) -> int:
        return ceil_div(self.problem.sizes[2], self.columns)

    @cached_property
    def split_depth(self) -> int:
        return max(ceil_div(self.problem.sizes[3], self.wanted_splits * self.depth), 1) * self.depth

    @property
    def splits(self) -> int:
        return max(ceil_div(self.problem.sizes[3], self.split_depth), 1)

    @property
    def count(self) -> int:
        return self.problem.sizes[0] * self.down * self.across * self.splits

    @property
    def argument(self) -> Argument:
        sizes = self.down * self.across, self.band * self.across, self.splits
        return compound(
            "TileOrder",
            self.problem.indexer.offset(self.split_depth),
            *map(Indexer(32).divisor, sizes),
            *map(u32, (self.count, self.band, self.down)),
        )


class Tiled(Variant[Product]):
    """A variant with a block, or a cluster, for each tile, and "splits" in its space."""

    other_sources = (DIRECT,)  # It merges the splits.
    blocks_per_core = 2
    least_split_depth = 256

    @abstractmethod
    def tiling(self, problem: Product, config: Config) -> Tiling: ...

    @abstractmethod
    def fits(self, problem: Product, config: Config) -> bool:
        """The constraints on the space, apart from those on splits."""

    def takes(self, problem: Product) -> bool:
        """A block for each of many tiny matrices could never win."""
        batch, m, n, _ = problem.sizes
        return m * n >= 64 or batch <= 256

    def allows(self, problem: Product, config: Config) -> bool:
        """Splits are for filling the GPU, which also bounds their scratch memory."""
        if config["splits"] > 1:
            tiling = self.tiling(problem, config)
            is_deep = problem.sizes[3] >= tiling.wanted_splits * self.least_split_depth
            room = self.blocks_per_core * max(problem.multiprocessors, _FEWEST_CORES)
            if problem.condensed or not is_deep or tiling.count > room:
                return False
        return self.fits(problem, config)

    def with_splits(self, problem: Product, config: Config) -> list[Config]:
        """The configuration with each number of splits that is legal."""
        every = ({**config, "splits": splits} for splits in self.space["splits"])
        return [each for each in every if self.allows(problem, each)]

    def scratch(self, problem: Product, config: Config) -> Sequence[int]:
        return problem.partial_bytes(self.tiling(problem, config).splits)


def resident_threads(registers: int) -> int:
    """Those that a multiprocessor holds. Each of its four schedulers has 512 registers a lane."""
    return 4 * WARP * max(512 // registers, 1)


def is_filled(problem: Product, rows: int, columns: int, least: int) -> bool:
    """Whether a smaller tile, of at least `least` a side, would not hold the matrix as well."""
    _, m, n, _ = problem.sizes
    return rows <= max(power_of_two(m), least) and columns <= max(power_of_two(n), least)


def is_worth_a_tile(problem: Product) -> bool:
    _, m, n, k = problem.sizes
    return m * n >= 256 or k >= 4096
