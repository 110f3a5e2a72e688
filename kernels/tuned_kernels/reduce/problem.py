"""A reduction in canonical form, and the launches that solve it under a given geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from tuned_kernels.reduce.team import Team
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import compound, f64, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div, power_of_two_within
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.rows import Rows
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Features, Problem

ALONG, ACROSS = (Path(__file__).with_name(name) for name in ("along.cu", "across.cu"))
# The states that a thread of `reduce_across` keeps in registers.
_MOST_STATE_BYTES = 64


class Reducer(NamedTuple):
    """A type of `reducers.cuh`, in which `{offset}` stands for that of a column.

    `state_bytes` is no less than its state's size. Elements are rounded to `via` first, and the
    result is divided by `divisor` and moved by `offset` last. One that `is_guarded` reads a row
    again if its total left the range, as `rescue.cuh` explains. `effort` is the arithmetic for an
    element, where a sum's is 1.
    """

    ctype: str
    state_bytes: int
    via: torch.dtype
    divisor: float = 1.0
    offset: float = 0.0
    is_guarded: bool = False
    effort: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Reduction(Problem):
    """`values` and `indices` are the outputs as `rows` has them, with every dimension kept."""

    reducer: Reducer
    rows: Rows
    sources: tuple[TensorInfo, ...]
    values: TensorInfo | None
    indices: TensorInfo | None

    @cached_property
    def pack(self) -> int:
        """The elements in one access along a row. Rows off alignment qualify if they are long."""
        first, last, rows = self.sources[0], self.sources[-1], self.rows
        widest = WIDEST_ACCESS // first.dtype.itemsize
        is_dense = all(rows.strides(each)[1] == [1] for each in self.sources)
        can_peel = is_dense and first.phase == last.phase and rows.width >= 4 * widest
        return widest if can_peel or rows.pack(*self.sources) == widest else 1

    @property
    def packs(self) -> int:
        return ceil_div(self.rows.width, self.pack)

    @property
    def outer_pack(self) -> int:
        """The neighbouring rows that one thread keeps."""
        return self._widest_outer_pack if self.is_shifted else self._aligned_outer_pack

    @property
    def outer_packs(self) -> int:
        run = self.rows.across[0].size
        return ceil_div(run, self.outer_pack) * (self.rows.count // run)

    @cached_property
    def is_shifted(self) -> bool:
        """Whether outer packs are read off alignment, because aligned ones would be too narrow."""
        rows, aligned, widest = self.rows, self._aligned_outer_pack, self._widest_outer_pack
        (stride, *_), column_strides = rows.strides(self.sources[0])
        is_narrow = aligned < widest and aligned * self.sources[0].dtype.itemsize < 8
        is_roomy = min(rows.across[0].size, rows.width, *column_strides) >= 4 * widest
        return is_narrow and is_roomy and stride == 1

    @cached_property
    def _aligned_outer_pack(self) -> int:
        return math.gcd(self.rows.transposed().pack(*self.sources), self._widest_outer_pack)

    @property
    def _widest_outer_pack(self) -> int:
        fitting = power_of_two_within(_MOST_STATE_BYTES // self.state_bytes)
        return min(fitting, WIDEST_ACCESS // self.sources[0].dtype.itemsize, 8)

    @property
    def state_bytes(self) -> int:
        has_wide_column = self.indices is not None and self.rows.indexer.bits == 64
        return 16 if has_wide_column else self.reducer.state_bytes

    @property
    def _total_bytes(self) -> int:
        """With room for the exponent of a state that was rescaled."""
        return self.state_bytes * (2 if self.reducer.is_guarded else 1)

    def features(self) -> Features:
        rows = self.rows
        traits = {
            "outer": rows.is_outer,
            "pack": self._aligned_outer_pack if rows.is_outer else self.pack,
            "state": self.state_bytes,
        }
        kinds = [*(each.dtype for each in self.sources), self.output.dtype]
        return Features("reduce/1", kinds, traits, {"rows": rows.count, "width": rows.width})

    def partial_bytes(self, team: Team) -> Sequence[int]:
        return [self.rows.count * team.blocks * self._total_bytes] if team.blocks > 1 else []

    def launches(self, source: Path, team: Team, unroll: int) -> list[Launch]:
        rows, reducer = self.rows, self.reducer
        ctype = reducer.ctype.format(offset=f"u{rows.indexer.bits}")
        ctype = instantiate("Guarded", ctype) if reducer.is_guarded else ctype
        across, along = rows.shapes()
        inputs = map(rows.argument, (*self.sources, None)[:2])
        results = [rows.argument(self.values), rows.argument(self.indices)]
        last = compound("Affine", f64(reducer.divisor), f64(reducer.offset))
        partials = pointer("void", self.scratch_slot(0)) if team.blocks > 1 else u64(0)

        settings, rows_each, teams = [self.pack, unroll], 1, rows.count
        if source == ACROSS:
            rows_each, teams = self.outer_pack, self.outer_packs
            settings = [rows_each, unroll, self.is_shifted]
        typed = [across, along, *inputs, *results]
        expression = instantiate(
            f"reduce_{source.stem}", ctype, dtypes.stored_ctype(reducer.via), *settings, *typed
        )
        first = team.launch(
            Kernel(source, expression),
            teams,
            max(rows_each * self.state_bytes, self._total_bytes),
            [*typed, last, partials],
        )
        if team.blocks == 1:
            return [first]
        merge = Kernel(ALONG, instantiate("merge_partials", ctype, across, *results))
        arguments = [across, *results, last, partials, u32(team.blocks)]
        mergers = Team(min(ceil_div(team.blocks, 2), 1024))
        merging = mergers.launch(merge, rows.count, self._total_bytes, arguments)
        return [first, merging._replace(is_dependent=True)]
