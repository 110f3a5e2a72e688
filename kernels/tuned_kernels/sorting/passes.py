"""The launches of a radix sort of rows of any length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, compound, pointer, u32
from tuned_kernels.runtime.costs import Steps, Work
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.sorting.network import SORT
from tuned_kernels.sorting.problem import OrderProblem
from tuned_kernels.sorting.views import STATIC_BYTES, Source

RADIX_SOURCES = (SORT, CLEAR)
DIGIT_BITS, _DIGITS = 8, 256
_COUNTING_THREADS, _MOST_COUNTING_BLOCKS = 256, 1024
# In order of size. The first is only for rows that it holds whole.
_USUAL_TILES = ((256, 4), (256, 8), (384, 8), (384, 12), (384, 16))

# Makes the launches that turn sorted `Pairs` into results.
Finish = Callable[[Argument], Sequence[Launch]]


@dataclass(frozen=True)
class RadixPasses:
    """Sorts by the keys' low `bits` bits, in tiles of `threads` × `items`.

    The passes take turns between two sets of keys and places. `lent` may offer either part of the
    set that the last pass does not read: a dense result serves until that pass writes it.
    """

    source: Source
    bits: int
    threads: int
    items: int
    lent: tuple[Argument | None, Argument | None] = (None, None)
    ends_in_listing: bool = True
    has_places: bool = True

    @classmethod
    def usual_tile(cls, source: Source) -> tuple[int, int]:
        """The smallest that holds a row, or else the largest: fewer tiles wait less."""
        tiles = (cls(source, 1, *tile) for tile in _USUAL_TILES)
        fitting = [
            (t.threads, t.items) for t in tiles if t.is_legal and t._shared_bytes <= 64 << 10
        ]
        return next((tile for tile in fitting if math.prod(tile) >= source.width), fitting[-1])

    @property
    def is_legal(self) -> bool:
        return self.source.has_room(self._shared_bytes) and (self.items >= 8 or self._tiles <= 1)

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch buffer to ask for. It need not be zeroed."""
        return sum(self._regions) if self._tiles > 1 else 0

    def launches(
        self, results: Argument, workspace_slot: int, finish: Finish | None = None
    ) -> list[Launch]:
        """`finish` is needed unless the results are a `Listing`."""
        keys = self.source.argument
        if self._tiles <= 1:
            return [self._launch("sort_one_tile", [keys, results], [keys, results, self._radix])]

        tickets, counts, cells, *buffers = (
            pointer("void", workspace_slot, sum(self._regions[:number]))
            for number in range(len(self._regions))
        )
        last = (lent or own for lent, own in zip(self.lent, buffers[2:], strict=True))
        sets = [self._pairs(*last), self._pairs(*buffers[:2])]
        listing = results if self.ends_in_listing else ABSENT
        launches = [clear(tickets, sum(self._regions[:3])), self._counting(counts)]
        for number in range(self._passes):
            to, before = sets if (self._passes - number) % 2 else sets[::-1]
            shared = compound("Pass", tickets, counts, cells, u32(number), u32(self._passes))
            tiles = Indexer(32).divisor(self._tiles)
            arguments = [keys, listing, self._radix, before, to, shared, tiles]
            launches.append(self._launch("sort_pass", [keys, listing, to], arguments))
        return [*launches, *(finish(sets[0]) if finish else ())]

    def work(self, problem: OrderProblem) -> Work:
        source, items, passes, tiles = self.source, self.items, self._passes, self._tiles
        size = source.dtype.itemsize
        steps = Steps(
            starts=passes,
            trips=passes * math.log2(tiles),
            elements=passes * items,
            exchanges=passes * source.width / (tiles * self.threads),
            strays=items * problem.strays(WARP) + problem.stray_writes(self.threads) / tiles,
        )
        between = 2 * (passes - 1) * source.rows * source.width * (size + source.place_bytes)
        moved, later = (between, passes + 1) if tiles > 1 else (0, 0)
        blocks, registers = source.rows * tiles, 28 + items * (4 if size > 4 else 3)
        moved += problem.moved_bytes
        return Work(blocks, self.threads, steps, moved, registers, self._shared_bytes, later)

    @property
    def _tiles(self) -> int:
        return ceil_div(self.source.width, self.threads * self.items)

    @property
    def _passes(self) -> int:
        return ceil_div(self.bits, DIGIT_BITS)

    @property
    def _radix(self) -> Argument:
        # Digits of even width make longer runs than full ones with a short last digit would.
        return compound("Radix", u32(self.bits), u32(ceil_div(self.bits, self._passes)))

    @property
    def _shared_bytes(self) -> int:
        pair_bytes = self.source.dtype.itemsize + (
            self.source.place_bytes if self._tiles > 1 else 2
        )
        return self.threads * self.items * pair_bytes + self.threads // 32 * _DIGITS * 4

    @cached_property
    def _regions(self) -> list[int]:
        """The workspace's parts, in bytes: tickets, counts, cells, and the two sets."""
        source, passes = self.source, self._passes
        sizes = [4 * passes, *(8 * _DIGITS * source.rows * n for n in (passes, self._tiles))]
        parts = source.dtype.itemsize, source.place_bytes * self.has_places
        pair = [source.rows * source.width * part for part in parts]
        needs_last = passes > 2 or not self.ends_in_listing
        sizes += [size * (passes > 1) for size in pair]
        sizes += [
            size * (needs_last and not lent) for size, lent in zip(pair, self.lent, strict=True)
        ]
        return [round_up(size, WIDEST_ACCESS) for size in sizes]

    def _pairs(self, keys: Argument, places: Argument) -> Argument:
        types = f"u{8 * self.source.dtype.itemsize}", f"u{self.source.indexer.bits}"
        return compound(instantiate("Pairs", *types, self.has_places), keys, places)

    def _counting(self, counts: Argument) -> Launch:
        source, least = self.source, 16 * _COUNTING_THREADS
        shares = min(ceil_div(source.width, least), ceil_div(_MOST_COUNTING_BLOCKS, source.rows))
        share = least * ceil_div(source.width, least * shares)
        shares = ceil_div(source.width, share)
        kernel = Kernel(SORT, instantiate("count_digits", _COUNTING_THREADS, source.argument))
        sizes = map(u32, (self._passes, shares, share))
        arguments = [source.argument, self._radix, *sizes, counts]
        return Launch(kernel, source.rows * shares, _COUNTING_THREADS, arguments, is_dependent=True)

    def _launch(self, name: str, types: list[Argument], arguments: list[Argument]) -> Launch:
        kernel = Kernel(SORT, instantiate(name, self.threads, self.items, *types))
        blocks = self.source.rows * self._tiles
        return Launch(
            kernel,
            blocks,
            self.threads,
            arguments,
            self._shared_bytes,
            is_dependent=True,
            static_bytes=STATIC_BYTES,
        )
