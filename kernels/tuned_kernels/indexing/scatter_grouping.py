"""A scatter's places grouped by the element that they name, for combining values in order."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tuned_kernels.indexing.places import Places
from tuned_kernels.indexing.scatter_problem import ScatterProblem
from tuned_kernels.indexing.walk import Walk
from tuned_kernels.runtime import layout
from tuned_kernels.sorting import RadixSort


@dataclass(frozen=True)
class Grouping:
    """A problem's places as entries, which are sorted, times lanes, which share an entry's key."""

    problem: ScatterProblem

    @cached_property
    def _entry_dims(self) -> list[int]:
        """Innermost first, in C order: of two entries for one place, the later wins."""
        places = self.problem.places
        return [dim for dim in reversed(range(len(places.shape))) if places.varies_index(dim)]

    @cached_property
    def walk(self) -> Walk:
        """Through all the places, with the lanes innermost."""
        problem, places = self.problem, self.problem.places
        by_memory = sorted(range(len(places.shape)), key=problem.order.__getitem__)
        lane_dims = [dim for dim in by_memory if dim not in self._entry_dims]
        order = layout.dense_strides(places.shape, [*lane_dims, *self._entry_dims])
        return Walk.of(problem.op, places, problem.target, problem.source_tensor, order).packed

    @property
    def lanes_in_elements(self) -> int:
        sizes = enumerate(self.problem.places.shape)
        return math.prod(size for dim, size in sizes if dim not in self._entry_dims)

    @property
    def lanes(self) -> int:
        return self.lanes_in_elements // self.walk.pack

    @cached_property
    def _steps(self) -> list[int]:
        """The target's strides, but for those of the dimensions that all entries agree in."""
        places, target = self.problem.places, self.problem.target
        runs = (places.runs[dim] for dim in self._entry_dims if places.shape[dim] > 1)
        chosen = {each.dim for each in (*places.picks, *runs) if each}
        return [step * (dim in chosen) for dim, step in enumerate(target.strides)]

    @property
    def unit(self) -> int:
        """The number of elements that a key counts. The larger it is, the shorter the sort."""
        return math.gcd(*self._steps) or 1

    @cached_property
    def numbering(self) -> Walk:
        """Through the entries, in a tensor whose offsets are their keys."""
        problem, places = self.problem, self.problem.places
        strides = tuple(step // self.unit for step in self._steps)
        keys = replace(problem.target, strides=strides, dtype=torch.uint8)  # It is never accessed.
        shape = [size if dim in self._entry_dims else 1 for dim, size in enumerate(places.shape)]
        entries = Places(tuple(shape), places.runs, places.picks, places.wraps)
        walk = Walk.of(problem.op, entries, keys, None, layout.dense_strides(shape))
        return replace(walk, least_bits=self.walk.indexer.bits)

    @property
    def lost(self) -> int:
        """The key of the entries that name no place."""
        return self.numbering.indexed.span

    @cached_property
    def sort(self) -> RadixSort:
        count = self.numbering.count if self.problem.places.count else 0
        dtype = torch.int32 if self.walk.indexer.bits == 32 else torch.int64
        bits = self.lost.bit_length()
        return RadixSort(self.problem.card, count, dtype, bits, position_dtype=dtype)
