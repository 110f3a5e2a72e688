"""The kernel arguments through which rows are read and results are written."""

from __future__ import annotations

from typing import NamedTuple

import torch

from tuned_kernels.runtime.arguments import (
    Argument,
    Indexer,
    compound,
    u32,
)
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.sources import instantiate

STATIC_BYTES = 8 << 10  # The most that any kernel of this family declares `__shared__`.
# Even where a card has more, so that two blocks fit in one of Hopper's multiprocessors.
_MOST_DYNAMIC_BYTES = 90 << 10


def listing(values: Argument, indices: Argument, count: Argument) -> Argument:
    """`Listing` in `results.cuh`."""
    return compound(instantiate("Listing", values, indices, count), values, indices, count)


class Source(NamedTuple):
    """`Keys` or `Picked` in `keys.cuh`, with what a launcher must know of it."""

    argument: Argument
    rows: int
    width: int
    dtype: torch.dtype
    indexer: Indexer
    card: Card

    @staticmethod
    def keys(input: Argument, across: Argument, along: Argument, descending: bool) -> Argument:
        members = input, across, along
        return compound(instantiate("Keys", *members), *members, u32(descending))

    def picked(self, picks: Argument, count: int) -> Source:
        """Only the `count` elements of each row whose places are in `picks`."""
        ctype = instantiate("Picked", self.argument)
        argument = compound(ctype, self.argument, picks, self.indexer.offset(count))
        return self._replace(argument=argument, width=count)

    @property
    def place_bytes(self) -> int:
        return self.indexer.bits // 8

    def has_room(self, shared_bytes: int) -> bool:
        """Whether a block may have so much dynamic shared memory."""
        is_modest = shared_bytes <= _MOST_DYNAMIC_BYTES
        return is_modest and self.card.has_room(shared_bytes, STATIC_BYTES)

    def entry_bytes(self, place_bytes: int) -> int:
        """The size of an `Entry` of `entry.cuh`."""
        parts = self.dtype.itemsize, place_bytes
        return 4 if sum(parts) <= 4 else sum(max(part, 4) for part in parts)
