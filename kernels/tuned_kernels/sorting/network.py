"""The launch that sorts short rows by a network."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tuned_kernels.runtime.arguments import Argument, u32
from tuned_kernels.runtime.costs import Steps, Work
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.sorting.problem import OrderProblem
from tuned_kernels.sorting.views import STATIC_BYTES, Source

SORT = Path(__file__).with_name("sort.cu")
NETWORK_ITEMS = (4, 8, 16, 32)
_MOST_THREADS = 512


def stages(entries: int) -> int:
    """Those of a bitonic network that sorts so many."""
    levels = max(entries - 1, 0).bit_length()
    return levels * (levels + 1) // 2


@dataclass(frozen=True)
class Network:
    """Each thread holds `items` entries. A block has `threads`, or more if one row needs them."""

    source: Source
    items: int
    threads: int = 128

    @classmethod
    def usual(cls, source: Source) -> Network:
        """More items mean fewer shuffles, but a team under 8 lanes wastes part of each access."""
        items = min(max(power_of_two(source.width) // 16, 4), 16)
        return cls(source, items if cls(source, items).fits else 32)

    @property
    def lanes(self) -> int:
        return power_of_two(ceil_div(self.source.width, self.items))

    @property
    def fits(self) -> bool:
        has_registers = self.items * self.source.entry_bytes(2) <= 256
        fits_block = self.lanes <= _MOST_THREADS and self.source.has_room(self._shared_bytes)
        return has_registers and fits_block

    def launch(self, results: Argument) -> Launch:
        arguments = [self.source.argument, results]
        kernel = Kernel(SORT, instantiate("sort_by_network", self.items, *arguments))
        blocks = ceil_div(self.source.rows * self.lanes, self._block)
        arguments.append(u32(self.lanes.bit_length() - 1))
        return Launch(
            kernel, blocks, self._block, arguments, self._shared_bytes, static_bytes=STATIC_BYTES
        )

    def work(self, problem: OrderProblem) -> Work:
        items, lanes, words = self.items, self.lanes, self.source.entry_bytes(2) // 4
        steps = Steps(
            trips=stages(lanes // WARP),  # These go through shared memory, with barriers.
            elements=items * words * stages(items * lanes),
            exchanges=items * words * stages(lanes),
            strays=items * problem.strays(lanes) + problem.stray_writes(lanes),
        )
        blocks, registers = ceil_div(self.source.rows * lanes, self._block), 24 + items * words
        return Work(blocks, self._block, steps, problem.moved_bytes, registers, self._shared_bytes)

    @property
    def _block(self) -> int:
        needed = power_of_two(self.source.rows * self.lanes)
        return max(min(self.threads, needed), self.lanes, 32)

    @property
    def _shared_bytes(self) -> int:
        return self._block * (self.items + 1) * self.source.entry_bytes(2)
