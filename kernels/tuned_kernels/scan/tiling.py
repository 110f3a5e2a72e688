"""How a scan is cut into tiles, and the launches that follow from that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, compound, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div, power_of_two, round_up
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.scan.scaled import can_leave_range, float_types, scaled_product

ROWS_SOURCE = Path(__file__).with_name("scan_rows.cu")
COLUMNS_SOURCE = Path(__file__).with_name("scan_columns.cu")
ROW_TILES_SOURCES = (ROWS_SOURCE, CLEAR)
_NARROW_ROWS_THREADS = 128
_STATIC_BYTES = 2 << 10  # The most that either kernel declares `__shared__`.


@dataclass(frozen=True)
class Terms:
    """What is scanned. `operation` is "Sum" or "Product".

    With `longest`, the most elements in a row, floats get every result that fits their dtype.
    """

    operation: str
    source: torch.dtype
    result: torch.dtype
    exclusive: bool
    longest: int = 0

    @cached_property
    def is_inexact(self) -> bool:
        return self.result.is_floating_point or self.result.is_complex

    @cached_property
    def is_scaled(self) -> bool:
        return bool(self.longest) and self.operation == "Product" and self.is_inexact

    @cached_property
    def is_guarded(self) -> bool:
        """See `guarded.cuh`."""
        is_sum = bool(self.longest) and self.operation == "Sum"
        return is_sum and self.is_inexact and can_leave_range(self.result)

    @cached_property
    def accumulator_bytes(self) -> int:
        if self.is_scaled:
            return scaled_product(self.result, self.longest)[1]
        return dtypes.accumulator(self.result).itemsize

    @cached_property
    def chained_bytes(self) -> int:
        """What a tile hands on for each row. A guarded sum has a second chain."""
        return self.accumulator_bytes * (2 if self.is_guarded else 1)

    @cached_property
    def types(self) -> tuple[str, str]:
        """The kernels' `Op` and `T`. Integers accumulate unsigned, which wraps round."""
        if not self.is_inexact:
            return self.operation, f"u{8 * self.accumulator_bytes}"
        if self.is_scaled:
            return "ScaledProduct", scaled_product(self.result, self.longest)[0]
        number, part = float_types(self.result)
        return instantiate("GuardedSum", part) if self.is_guarded else self.operation, number

    @cached_property
    def widest_pack(self) -> int:
        return WIDEST_ACCESS // max(self.source.itemsize, self.result.itemsize)


@dataclass(frozen=True)
class Tiling:
    """`Tiling` in `scanning.cuh`. Each tile hands `carry_bytes` on to the next."""

    strands: int
    tiles: int
    radix: int
    carry_bytes: int
    chained: bool

    @cached_property
    def workspace_bytes(self) -> int:
        return 8 + 2 * self.strands * self._links * self.carry_bytes if self._has_chains else 0

    def launches(
        self,
        kernel: Kernel,
        threads: int,
        arguments: Sequence[Argument],
        workspace_slot: int,
        shared_bytes: int = 0,
    ) -> list[Launch]:
        """The tiling is the kernel's last argument, after `arguments`."""

        def scan(blocks: int, workspace: Argument, links: int) -> Launch:
            sizes = map(u32, (self.strands, self.tiles, links, self.radix))
            tiling = compound("Tiling", workspace, *sizes)
            return Launch(
                kernel,
                blocks,
                threads,
                [*arguments, tiling],
                shared_bytes,
                is_dependent=self._has_chains,
                static_bytes=_STATIC_BYTES,
            )

        if not self._has_chains:
            return [scan(self.strands, u64(0), 0)]
        workspace = pointer("u64", workspace_slot)
        cleared = clear(workspace, self.workspace_bytes)
        return [cleared, scan(self.strands * self.tiles, workspace, self._links)]

    @cached_property
    def _has_chains(self) -> bool:
        return self.chained and self.tiles > 1

    @cached_property
    def _links(self) -> int:
        """Those of every level of a `Chain`."""
        links, count = 0, self.tiles
        while count > 1:
            links, count = links + count, ceil_div(count, self.radix)
        return links


@dataclass(frozen=True)
class RowTiles:
    """The geometry of `scan_rows`, for `rows` that each lie within `packs` aligned packs.

    A row has as few threads as hold it, up to `threads`, and each takes up to `rounds` packs.
    Blocks ask L2 for the tile that lies `ahead_bytes` of the input after their own.
    """

    terms: Terms
    rows: int
    packs: int
    threads: int
    rounds: int
    chained: bool
    ahead_bytes: int = 0

    @cached_property
    def tiling(self) -> Tiling:
        strands = ceil_div(self.rows, self.block // self.lanes)
        return Tiling(strands, self._tiles, WARP, self.terms.chained_bytes, self.chained)

    def launches(
        self, tensors: Sequence[Argument], lengths: Sequence[Argument], workspace_slot: int
    ) -> list[Launch]:
        """`tensors` are the shape across the rows, the input and the output."""
        terms, pack, lanes = self.terms, self.terms.widest_pack, self.lanes
        rounds = self.rounds_taken
        ahead = ceil_div(self.ahead_bytes, self.rows * lanes * rounds * WIDEST_ACCESS)
        kernel = Kernel(ROWS_SOURCE, instantiate("scan_rows", *terms.types, pack, *tensors))
        arguments = [*tensors, *lengths, *map(u32, (terms.exclusive, lanes, rounds, ahead))]
        shared_bytes = self.block * rounds * WIDEST_ACCESS
        return self.tiling.launches(kernel, self.block, arguments, workspace_slot, shared_bytes)

    @cached_property
    def rounds_taken(self) -> int:
        rounds = ceil_div(self.packs, self._tiles * self.lanes)
        return rounds | (rounds > 2)

    @cached_property
    def _tiles(self) -> int:
        return ceil_div(self.packs, self.threads * self.rounds)

    @cached_property
    def lanes(self) -> int:
        needed = ceil_div(self.packs, self._tiles * self.rounds)
        if needed > WARP:
            return round_up(needed, WARP)
        # Eight lanes move a whole line at once, and each has two packs in flight.
        return power_of_two(max(needed, min(ceil_div(self.packs, 2), 8)))

    @cached_property
    def block(self) -> int:
        return self.lanes if self.lanes > WARP else _NARROW_ROWS_THREADS
