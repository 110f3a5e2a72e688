"""The scatter kernels: their search spaces, defaults and launch geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tuned_kernels.elementwise.copy import COPY_SOURCES, copy_launches
from tuned_kernels.indexing.places import with_a_dim
from tuned_kernels.indexing.scatter_grouping import Grouping
from tuned_kernels.indexing.scatter_problem import (
    Rule,
    ScatterProblem,
    combiner,
    element_types,
    from_number,
)
from tuned_kernels.indexing.walk import INDEXED, Walk
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.arguments import Argument, compound, f64, i64, pointer, u32
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Variant
from tuned_kernels.sorting import RADIX_SOURCES

_HERE = Path(__file__).parent
_HELPER_THREADS = 256
_MOST_MATCHED = 4096  # The entries that `Matched` takes.
# Costs in picoseconds, as measured on an H200. Only their ratios matter.
_WIDENING_PS, _ATOMIC_PS = 3, 2  # For an element of the target, and for one of the values.
_SORTED_PS, _SORTED_SINGLY_PS = 1.8, 5.6  # For a value, in a wide word or on its own.
_SORT_PS, _ENTRY_PS, _DUPLICATE_PS = 4e6, 50, 4e5
_EARLY_ENTRY_PS, _EARLY_ENTRIES = 1800, 10_000  # A short sort leaves most of the card idle.
_PAIR_PS, _LAUNCH_PS = 1.5, 2e5  # For comparing two keys, and for one more overlapped launch.


class _ScatterVariant(Variant[ScatterProblem]):
    def _copy(self, problem: ScatterProblem) -> Sequence[Launch]:
        initial = problem.initial
        return copy_launches(problem.op, initial, problem.output) if initial else ()

    def _launch(
        self, expression: str, items: int, threads: int, arguments: Sequence[Argument]
    ) -> Launch:
        blocks = max(ceil_div(items, threads), 1)
        kernel = Kernel(self.source, expression)
        return Launch(kernel, blocks, threads, arguments, is_dependent=True)


class Strided(_ScatterVariant):
    name = "strided"
    source, other_sources = _HERE / "scatter_atomic.cu", COPY_SOURCES
    space = {"threads": (128, 256, 512), "unroll": (1, 2, 4, 8), "stream": (False, True)}

    def takes(self, problem: ScatterProblem) -> bool:
        return not (problem.needs_order or problem.is_widened)

    def default(self, problem: ScatterProblem) -> Config:
        return {"threads": 256, "unroll": 2, "stream": True}

    def launches(self, problem: ScatterProblem, config: Config) -> list[Launch]:
        walk = self._walk(problem)
        return [*self._copy(problem), *self._update(problem, walk, problem.values(walk), config)]

    def _update(
        self, problem: ScatterProblem, walk: Walk, values: Argument, config: Config
    ) -> list[Launch]:
        rule, launches = problem.rule, []
        if rule != "assign" and not problem.include_self:
            start = _identity(rule, problem.output.dtype)
            launches.append(self._scatter(walk, "assign", from_number(walk, start), config))
        return [*launches, self._scatter(walk, rule, values, config)]

    def _walk(self, problem: ScatterProblem) -> Walk:
        return problem.walk

    def _scatter(self, walk: Walk, rule: Rule, values: Argument, config: Config) -> Launch:
        arguments = [walk.shape(), walk.indexed_view(), values, *walk.lookups()]
        settings = (config[name] for name in self.space)
        expression = instantiate("scatter_atomic", *settings, combiner(rule, walk), *arguments)
        shares = ceil_div(walk.count, config["unroll"])
        return self._launch(expression, shares, config["threads"], arguments)


class Rows(Strided):
    name = "rows"

    def takes(self, problem: ScatterProblem) -> bool:
        return super().takes(problem) and problem.walk.packed.pack > 1

    def suits(self, problem: ScatterProblem) -> bool:
        """Atomics that take one element each are better issued side by side across a warp."""
        dtype = problem.output.dtype
        adds_packs = dtype in (torch.float32, torch.complex64)
        return problem.rule == "assign" or (problem.rule == "sum" and adds_packs)

    def _walk(self, problem: ScatterProblem) -> Walk:
        return problem.walk.packed


class Widened(Strided):
    """Adds into a copy of the whole target in the `total_dtype`, and rounds that once."""

    name = "widened"
    _SMALL = 1 << 16  # So many elements are copied in the time of a launch.

    def takes(self, problem: ScatterProblem) -> bool:
        """Time and scratch memory must follow the values, however large the target is."""
        is_dense = problem.output.numel <= max(8 * problem.places.count, self._SMALL)
        return problem.is_widened and is_dense and not problem.needs_order

    def suits(self, problem: ScatterProblem) -> bool:
        """Whether two passes over the target cost less than sorting the entries."""
        target, values = problem.output.numel, problem.places.count
        if target <= self._SMALL:
            return True
        grouping = Grouping(problem)
        each = _SORTED_PS if grouping.walk.pack > 1 else _SORTED_SINGLY_PS
        in_turn = min(values / target, 2 * Sorted.SEGMENT)  # What one thread adds.
        entries = grouping.numbering.count
        sorting = _SORT_PS + _ENTRY_PS * entries + _EARLY_ENTRY_PS * min(entries, _EARLY_ENTRIES)
        sorting += _DUPLICATE_PS * in_turn
        return _WIDENING_PS * target + _ATOMIC_PS * values <= sorting + each * values

    def scratch(self, problem: ScatterProblem, config: Config) -> Sequence[int]:
        return [self._totals(problem).span_bytes]

    def launches(self, problem: ScatterProblem, config: Config) -> list[Launch]:
        op, output, totals = problem.op, problem.output, self._totals(problem)
        walk = Walk.of(op, problem.places, with_a_dim(totals), problem.source_tensor, problem.order)
        walk = replace(walk, least_bits=problem.walk.indexer.bits)
        walk = walk.packed if totals.dtype is torch.float32 else walk
        values = problem.values(replace(walk, indexed=problem.target))
        return [
            *copy_launches(op, problem.initial or output, totals),
            *self._update(problem, walk, values, config),
            *copy_launches(op, totals, output),
        ]

    def _totals(self, problem: ScatterProblem) -> TensorInfo:
        output = problem.output
        order = sorted(range(len(output.shape)), key=output.strides.__getitem__)
        strides, slot = layout.dense_strides(output.shape, order), problem.scratch_slot(0)
        return replace(output, slot=slot, dtype=problem.total_dtype, strides=strides, phase=0)


class Staged(_ScatterVariant):
    name = "staged"
    source, other_sources = _HERE / "scatter_staged.cu", COPY_SOURCES
    space = {"threads": (128, 256, 512, 1024), "unroll": (2, 4, 8)}

    def takes(self, problem: ScatterProblem) -> bool:
        """No two blocks may share a row, and a value must go in by one swap of up to 8 bytes."""
        walk, rule = problem.walk, problem.rule
        is_one_step = rule == "assign" or (problem.include_self and not problem.is_widened)
        if problem.needs_order or not (is_one_step and walk.count and walk.can_stage_rows):
            return False
        return walk.item_bytes <= 8 and all(dim.strides[INDEXED] for dim in walk.dims[1:])

    def suits(self, problem: ScatterProblem) -> bool:
        """There must be rows enough to fill the GPU, and values enough to repay moving them."""
        walk = problem.walk
        (size, step), picks = walk.picked_row, walk.dims[0].size
        return step == 1 and picks >= max(size // 4, 512) and walk.count // picks >= 128

    def default(self, problem: ScatterProblem) -> Config:
        return {"threads": 256, "unroll": 4}

    def launches(self, problem: ScatterProblem, config: Config) -> list[Launch]:
        walk, threads = problem.walk, config["threads"]
        picks, *outer = (dim.size for dim in walk.dims)
        rows = walk.indexer.shape([1, *outer])
        tensors = (walk.indexed_view(), problem.values(walk), *walk.lookups())
        types = (combiner(problem.rule, walk), rows, *tensors)
        kernel = Kernel(
            self.source, instantiate("scatter_staged", threads, config["unroll"], *types)
        )
        # Bytes are swapped in pairs.
        shared_bytes = round_up(walk.picked_row[0] * walk.item_bytes, 2)
        arguments = [rows, walk.indexer.offset(picks), *tensors]
        launch = Launch(kernel, math.prod(outer), threads, arguments, shared_bytes)
        return [*self._copy(problem), launch]


def _identity(rule: Rule, dtype: torch.dtype) -> Argument:
    if rule not in ("amax", "amin"):
        return i64(rule == "prod")
    if dtype.is_floating_point:
        return f64(-math.inf if rule == "amax" else math.inf)
    if dtype is torch.bool:
        return i64(rule == "amin")
    return i64(torch.iinfo(dtype).min if rule == "amax" else torch.iinfo(dtype).max)


def _totals(problem: ScatterProblem, walk: Walk) -> str:
    elements = element_types(problem.rule, walk, problem.total_dtype)
    return instantiate("Totals", _running_total(problem, walk)[0], *elements, walk.item)


def _running_total(problem: ScatterProblem, walk: Walk) -> tuple[str, int]:
    """The type of `scatter_totals.cuh` that combines an element, and its size in bytes."""
    rule, dtype = problem.rule, problem.total_dtype
    is_inexact = kind(dtype) >= 2
    value = element_types(rule, walk, dtype)[1]
    if rule == "mean" and is_inexact:
        return instantiate("FloatMean", value), 2 * dtype.itemsize
    if rule == "mean":
        return instantiate("IntegerMean", value), 16
    if rule == "prod" and is_inexact:
        return instantiate("FloatProduct", value), 2 * max(dtype.itemsize, 8)
    size = max(dtype.itemsize, 4 * (rule != "assign" and dtype.is_floating_point))
    return instantiate("PlainTotal", combiner(rule, walk, dtype)), size


class Matched(_ScatterVariant):
    """Adds a few whole slices in their order, with no sort and no wider copy of the target."""

    name = "matched"
    source, other_sources = _HERE / "scatter_matched.cu", COPY_SOURCES
    space = {"threads": (128, 256), "unroll": (1, 2, 4)}

    def takes(self, problem: ScatterProblem) -> bool:
        is_sum = problem.rule == "sum" and problem.include_self
        if not (is_sum and problem.places.count and (problem.is_widened or problem.needs_order)):
            return False
        grouping = Grouping(problem)
        return grouping.numbering.count <= _MOST_MATCHED and grouping.lanes_in_elements >= WARP

    def suits(self, problem: ScatterProblem) -> bool:
        """In a much smaller target many entries meet, and one thread would add them all.

        Every block reads all the keys, which must cost less than sorting or widening would.
        """
        grouping = Grouping(problem)
        entries, target = grouping.numbering.count, problem.output.numel
        beats_sort = entries <= (2304 if grouping.walk.pack > 1 else 1152)
        beats_widening = _PAIR_PS * entries**2 <= _WIDENING_PS * target + _LAUNCH_PS
        is_spread = 2 * target >= problem.places.count
        return is_spread and beats_sort and (beats_widening or problem.needs_order)

    def default(self, problem: ScatterProblem) -> Config:
        """The fewest blocks for a slice, of which most threads have work."""
        lanes = Grouping(problem).lanes
        threads = 128 if lanes <= 128 or 256 < lanes <= 512 else 256
        return {"threads": threads, "unroll": 1 if lanes <= 256 else 4}

    def launches(self, problem: ScatterProblem, config: Config) -> list[Launch]:
        grouping = Grouping(problem)
        walk, entries = grouping.walk, grouping.numbering
        typed = [walk.shape(), problem.values(walk), walk.indexed_view()]
        typed += [entries.shape(), entries.indexed_view(), *entries.lookups()]
        sizes = map(walk.indexer.offset, (grouping.lanes, grouping.unit // walk.pack))
        threads, unroll, totals = config["threads"], config["unroll"], _totals(problem, walk)
        expression = instantiate("scatter_matched", _MOST_MATCHED, threads, unroll, totals, *typed)
        blocks = entries.count * ceil_div(grouping.lanes, threads * unroll)
        launch = self._launch(expression, blocks * threads, threads, [*sizes, *typed])
        return [*self._copy(problem), launch]


class Sorted(_ScatterVariant):
    name = "sorted"
    source, other_sources = _HERE / "scatter_sorted.cu", (*COPY_SOURCES, *RADIX_SOURCES)
    space = {"threads": (64, 128, 256, 512)}
    SEGMENT = 128

    def default(self, problem: ScatterProblem) -> Config:
        return {"threads": 256}

    def scratch(self, problem: ScatterProblem, config: Config) -> Sequence[int]:
        """The keys, the sorted keys, their entries, the segments' totals and the sort's own."""
        grouping = Grouping(problem)
        sort, (_, size) = grouping.sort, _running_total(problem, grouping.walk)
        total_bytes = sort.count // self.SEGMENT * grouping.lanes_in_elements * size
        return [*[sort.count * sort.dtype.itemsize] * 3, total_bytes, sort.workspace_bytes]

    def launches(self, problem: ScatterProblem, config: Config) -> list[Launch]:
        grouping, threads = Grouping(problem), config["threads"]
        walk, sort, indexer = grouping.walk, grouping.sort, grouping.walk.indexer
        keys, sorted_keys, entries, partials = (
            pointer("void", problem.scratch_slot(number)) for number in range(4)
        )
        launches = [*self._copy(problem)]
        if sort.count:
            launches.append(self._make_keys(grouping, keys))
            launches += sort.launches(keys, sorted_keys, entries, problem.scratch_slot(4))

        numbers = map(indexer.offset, (sort.count, grouping.unit // walk.pack, grouping.lost))
        members = (sorted_keys, entries, *numbers, indexer.divisor(grouping.lanes))
        shape, listing = walk.shape(), compound(f"Sorted<u{indexer.bits}>", *members)
        values, target = problem.values(walk), walk.indexed_view()
        types = (self.SEGMENT, _totals(problem, walk), shape, listing, values)
        arguments = [shape, listing, partials, values]
        if segments := sort.count // self.SEGMENT:
            expression = instantiate("combine_segments", *types)
            launches.append(self._launch(expression, segments * grouping.lanes, threads, arguments))
        expression = instantiate("scatter_sorted", *types, target)
        arguments = [*arguments, target, u32(problem.include_self)]
        return [*launches, self._launch(expression, walk.count, threads, arguments)]

    def _make_keys(self, grouping: Grouping, keys: Argument) -> Launch:
        walk = grouping.numbering
        shape, tensors = walk.shape(), [walk.indexed_view(), *walk.lookups()]
        expression = instantiate("make_keys", _HELPER_THREADS, shape, *tensors)
        arguments = [shape, keys, walk.indexer.offset(grouping.lost), *tensors]
        return self._launch(expression, walk.count, _HELPER_THREADS, arguments)
