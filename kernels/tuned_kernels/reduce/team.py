"""The launch geometry of kernels whose threads share rows. See `team.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tuned_kernels.runtime.arguments import Argument, Indexer, compound, u32
from tuned_kernels.runtime.layout import ceil_div, power_of_two, round_up
from tuned_kernels.runtime.sources import WARP, Kernel, Launch


@dataclass(frozen=True)
class Team:
    """At least `lanes` threads in each of `blocks` blocks share a row.

    `spread` neighbouring threads take different rows. Teams that fit in a warp are gathered into
    blocks of `threads`, and a larger one is a block of its own.
    """

    lanes: int
    spread: int = 1
    blocks: int = 1
    threads: int = 128

    @property
    def span(self) -> int:
        least = self.lanes * self.spread
        return power_of_two(least) if least <= WARP else round_up(least, WARP)

    @property
    def block_threads(self) -> int:
        return self.threads if self.span <= WARP else self.span

    def grid(self, rows: int) -> int:
        return ceil_div(rows, self.block_threads // self.span * self.spread) * self.blocks

    def shared_bytes(self, value_bytes: int) -> int:
        return 0 if self.span <= WARP else self.span // WARP * self.spread * value_bytes

    def launch(
        self, kernel: Kernel, rows: int, value_bytes: int, arguments: Sequence[Argument]
    ) -> Launch:
        """The kernel takes the team and then `arguments`, and totals values of `value_bytes`."""
        divisors = map(Indexer(32).divisor, (self.span, self.blocks))
        counts = map(u32, (self.spread.bit_length() - 1, self.block_threads // self.span))
        every = [compound("Team", *divisors, *counts), *arguments]
        shared_bytes = self.shared_bytes(value_bytes)
        return Launch(kernel, self.grid(rows), self.block_threads, every, shared_bytes)
