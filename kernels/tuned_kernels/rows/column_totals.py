"""Gradients of rows that also total their columns, for a weight or a bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuned_kernels.reduce.team import Team
from tuned_kernels.rows.problem import DIFFERENTIATE, Geometry, RowProblem
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Indexer, pointer, u32, u64
from tuned_kernels.runtime.cards import RESERVED_SHARED_BYTES
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Features

_SETS_IN_FLIGHT = 16  # For a thread of `total_columns`.


class _Residency(NamedTuple):
    """`blocks` leave `sets` of column totals. With no `shared_bytes`, they add up in memory."""

    blocks: int
    sets: int
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class WithParameters(RowProblem):
    """The `totals` down the columns are the gradients of a weight, a bias or both."""

    totals: tuple[TensorInfo, ...]
    can_cluster = False

    def features(self) -> Features:
        features = super().features()
        return replace(features, traits={**features.traits, "totals": len(self.totals)})

    def scratch(self, geometry: Geometry) -> Sequence[int]:
        return [self._residency(geometry).sets * self.set_size * self.computed.itemsize]

    def launches(self, geometry: Geometry) -> list[Launch]:
        blocks, sets, shared_bytes = self._residency(geometry)
        count, size = len(self.totals), self.computed.itemsize
        partials, reserved = pointer("void", self.scratch_slot(0)), geometry.team.shared_bytes(1)
        rows = self.launch(
            "differentiate_and_total",
            geometry,
            (count, bool(shared_bytes)),
            (partials, u32(reserved)),
        )._replace(blocks=blocks, shared_bytes=reserved * size + shared_bytes)
        return [rows, self.totalling(sets)] if blocks else [self.totalling(sets)]

    def totalling(self, sets: int) -> Launch:
        """Adds up the `sets` in the first scratch buffer."""
        types = (dtypes.stored_ctype(each) for each in (self.computed, self.totals[0].dtype))
        name = instantiate("total_columns", next(types), self.pack, len(self.totals), next(types))
        width, partials = self.rows.width, pointer("void", self.scratch_slot(0))
        packs = Indexer(64).divisor(ceil_div(width, self.pack))
        results = (pointer("void", each.slot) for each in (self.totals[0], self.totals[-1]))
        arguments = [partials, u32(sets), u64(width), packs, *results]
        team = Team(min(ceil_div(sets, _SETS_IN_FLIGHT), 64) or 1, spread=16)
        kernel, size = Kernel(DIFFERENTIATE, name), self.computed.itemsize
        return team.launch(kernel, self.set_size, size, arguments)._replace(is_dependent=True)

    @property
    def set_size(self) -> int:
        return len(self.totals) * round_up(self.rows.width, self.pack)

    def _residency(self, geometry: Geometry) -> _Residency:
        team, size = geometry.team, self.computed.itemsize
        teams = team.block_threads // team.span * team.spread
        shared_bytes = teams * self.set_size * size
        needed = shared_bytes + team.shared_bytes(size) + RESERVED_SHARED_BYTES
        fitting = self.card.shared_bytes // needed
        per_core = min(geometry.most_threads // team.block_threads, fitting or 1)
        blocks = min(team.grid(self.rows.count), per_core * self.multiprocessors)
        return (
            _Residency(blocks, blocks, shared_bytes)
            if fitting
            else _Residency(blocks, blocks * teams, 0)
        )
