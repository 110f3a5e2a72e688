"""The variants that stage tiles of any layout through registers. See `tiles.cuh`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

import torch

from tuned_kernels.products.problem import Product
from tuned_kernels.products.tiling import (
    SPLITS,
    Tiled,
    Tiling,
    is_filled,
    is_worth_a_tile,
    resident_threads,
)
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.sources import WARP, Launch, instantiate
from tuned_kernels.runtime.variant import Config

_LAUNCH_US = 6.0
_SIDES = ("rows", "columns", "depth", "height", "width")
# Other cards run the same instructions, no faster than their plain arithmetic. On the first
# two, they are as fast as that of floats.
_WITH_FAST_DOUBLES = (8, 0), (9, 0), (10, 0)


class _Staged(Tiled):
    """A tile is `rows` × `columns`, and a thread or a warp has `height` × `width` of it."""

    kernel: str
    other_registers: int  # Besides the totals and the slice that is on its way.
    slice_us = 0.45  # The wait for one.
    lone_warp_slowdown = 1.0  # Where a scheduler has no second warp to turn to.

    @abstractmethod
    def threads(self, config: Config) -> int: ...

    @abstractmethod
    def shelf_bytes(self, problem: Product, rows: int, depth: int, by_depth: bool) -> int: ...

    @abstractmethod
    def preferred(self, problem: Product) -> Sequence[tuple[float, Config]]:
        """Candidates for the default, each with its relative speed on a full GPU."""

    def types(self, problem: Product) -> Sequence[str]:
        return ()

    @abstractmethod
    def terms_per_us(self, problem: Product) -> float:
        """Those of one multiprocessor, at a relative speed of 1."""

    def default(self, problem: Product) -> Config:
        return self.fastest(problem)[1]

    def fastest(self, problem: Product) -> tuple[float, Config]:
        """The best candidate after its time in µs, by a fit to an H200's from a cold cache."""
        every = (
            (self._microseconds(problem, each, speed), each)
            for speed, config in self.preferred(problem)
            for each in self.with_splits(problem, config)
        )
        return min(every, key=itemgetter(0))

    def _microseconds(self, problem: Product, config: Config, speed: float) -> float:
        """A block waits for each slice, unless the others on its multiprocessor fill that time."""
        tiling = self.tiling(problem, config)
        turns, depth = (
            ceil_div(tiling.count, problem.multiprocessors),
            tiling.split_depth + tiling.depth,
        )
        by_shared = problem.card.resident_blocks(self._shared_bytes(problem, config))
        resident = max(min(self.resident_blocks(problem, config), by_shared), 1)
        waiting = ceil_div(turns, resident) * depth / tiling.depth * self.slice_us
        adding = turns * tiling.rows * tiling.columns * depth / (speed * self.terms_per_us(problem))
        if min(turns, resident) * self.threads(config) <= 4 * WARP:
            adding *= self.lone_warp_slowdown
        merging = 1.7 * (1 + tiling.splits * math.prod(problem.sizes[:3]) / 1e6)
        return _LAUNCH_US + math.hypot(waiting, adding) + merging * (tiling.splits > 1)

    def suits(self, problem: Product) -> bool:
        return is_worth_a_tile(problem)

    def tiling(self, problem: Product, config: Config) -> Tiling:
        return Tiling(problem, config["rows"], config["columns"], config["depth"], config["splits"])

    def fits(self, problem: Product, config: Config) -> bool:
        rows, columns, threads = config["rows"], config["columns"], self.threads(config)
        if not (64 <= threads <= 256 and is_filled(problem, rows, columns, 64)):
            return False
        held = (rows + columns) * config["depth"] * problem.operands[0].dtype.itemsize // 4
        has_registers = held <= 32 * threads and self._total_registers(problem, config) <= 128
        return has_registers and problem.card.has_room(self._shared_bytes(problem, config))

    def resident_blocks(self, problem: Product, config: Config) -> int:
        """Those that the compiler is to leave registers for."""
        tiling, threads = self.tiling(problem, config), self.threads(config)
        held = sum(
            rows * tiling.depth // (threads * side.pack) * (4 if side.pack > 1 else 1)
            for rows, side in zip((tiling.rows, tiling.columns), problem.sides, strict=True)
        )
        if problem.border and problem.sides[1].pack == 1:
            # A long run of gathered loads keeps its addresses in registers too.
            held += max(tiling.columns * tiling.depth // threads - 16, 0)
        registers = self._total_registers(problem, config) + max(self.other_registers + held, 64)
        return resident_threads(registers) // threads

    def launches(self, problem: Product, config: Config) -> list[Launch]:
        tiling, threads = self.tiling(problem, config), self.threads(config)
        typed, blocks = problem.arguments(tiling.splits), self.resident_blocks(problem, config)
        settings = (config[name] for name in self.space if name != "splits")
        expression = instantiate(
            self.kernel, *self.types(problem), *settings, max(blocks, 1), *typed
        )
        kernel, arguments = problem.kernel(self.source, expression), [*typed, tiling.argument]
        first = Launch(
            kernel, tiling.count, threads, arguments, self._shared_bytes(problem, config)
        )
        return [first, *problem.merging(tiling.splits)]

    def _shared_bytes(self, problem: Product, config: Config) -> int:
        shelves = zip((config["rows"], config["columns"]), problem.sides, strict=True)
        return int(config.get("stages", 2)) * sum(
            self.shelf_bytes(problem, rows, config["depth"], side.is_by_column)
            for rows, side in shelves
        )

    def _total_registers(self, problem: Product, config: Config) -> int:
        totals: int = config["rows"] * config["columns"] // self.threads(config)
        return totals * problem.ring.state_bytes // 4


def _config(*sides: int) -> Config:
    return dict(zip(_SIDES, sides, strict=True))


class InRegisters(_Staged):
    name = "registers"
    kernel, other_registers = "product_in_registers", 48
    lone_warp_slowdown = 1.4
    source = Path(__file__).with_name("registers.cu")
    space = {
        "rows": (32, 64, 128),
        "columns": (32, 64, 128, 256),
        "depth": (8, 16),
        "height": (4, 8),
        "width": (4, 8, 16),
        "splits": SPLITS,
    }

    def threads(self, config: Config) -> int:
        return int(config["rows"] // config["height"] * (config["columns"] // config["width"]))

    def fits(self, problem: Product, config: Config) -> bool:
        height, width = config["height"], config["width"]
        is_whole = config["columns"] % (8 * width) == 0 and width in (height, 2 * height)
        # The loop is unrolled, and a power is hundreds of instructions.
        is_short = not problem.ring.takes_powers or width * config["depth"] <= 32
        return is_whole and is_short and super().fits(problem, config)

    def preferred(self, problem: Product) -> Sequence[tuple[float, Config]]:
        return [
            (1.01 if problem.ring.state_bytes == 4 else 0.5, _config(128, 128, 16, 8, 8)),
            (1.0, _config(128, 128, 8, 8, 8)),
            (0.91, _config(64, 128, 16, 8, 8)),
            (0.8, _config(64, 128, 16, 4, 8)),
            (0.78, _config(64, 64, 16, 4, 8)),
            (0.72, _config(64, 64, 16, 4, 4)),
            (0.7, _config(32, 128, 16, 4, 8)),
            (0.66, _config(32, 64, 16, 4, 4)),
            (0.7, _config(64, 64, 8, 4, 4)),
            (0.6, _config(32, 32, 8, 4, 4)),
        ]

    def terms_per_us(self, problem: Product) -> float:
        steps = 1 if problem.is_arithmetic else 20 if problem.ring.takes_powers else 2
        return 7.6e5 / problem.ring.state_bytes / steps

    def shelf_bytes(self, problem: Product, rows: int, depth: int, by_depth: bool) -> int:
        return depth * (rows * problem.ring.value.itemsize + 16)


class _ByWarps(_Staged):
    """`height` and `width` are a warp's."""

    def threads(self, config: Config) -> int:
        return int(config["rows"] // config["height"] * config["columns"] // config["width"] * WARP)

    def fits(self, problem: Product, config: Config) -> bool:
        return config["height"] <= config["rows"] and super().fits(problem, config)


class ByMma(_ByWarps):
    name = "mma"
    kernel, other_registers = "product_by_mma", 40
    source = Path(__file__).with_name("mma.cu")
    space = {
        "rows": (32, 64, 128),
        "columns": (64, 128, 256),
        "depth": (16, 32, 64),
        "height": (32, 64),
        "width": (32, 64),
        "splits": SPLITS,
    }

    def takes(self, problem: Product) -> bool:
        return problem.suits_tensor_cores and super().takes(problem)

    def types(self, problem: Product) -> Sequence[str]:
        return [dtypes.stored_ctype(self._shelved(problem))]

    def fits(self, problem: Product, config: Config) -> bool:
        is_deep = config["depth"] * self._shelved(problem).itemsize in (64, 128)
        return is_deep and super().fits(problem, config)

    def preferred(self, problem: Product) -> Sequence[tuple[float, Config]]:
        depth = 64 // self._shelved(problem).itemsize
        is_half = problem.operands[0].dtype.itemsize == 2
        return [
            (1.1 if problem.border else 0.9, _config(128, 128, depth, 64, 64)),
            (1.0, _config(128, 128, depth, 64, 32)),
            (0.83, _config(64, 128, depth, 32, 32)),
            (0.88, _config(128, 64, depth, 32, 32)),
            (0.95 if is_half and not problem.border else 0.6, _config(64, 64, 2 * depth, 32, 32)),
        ]

    def terms_per_us(self, problem: Product) -> float:
        return 1.2e6 / self._shelved(problem).itemsize

    def shelf_bytes(self, problem: Product, rows: int, depth: int, by_depth: bool) -> int:
        itemsize = self._shelved(problem).itemsize
        return rows * (depth * itemsize + 16) if by_depth else depth * (rows + 8) * itemsize

    @staticmethod
    def _shelved(problem: Product) -> torch.dtype:
        dtype = problem.operands[0].dtype
        return torch.float16 if dtype in dtypes.FLOAT8 else dtype


class ByDmma(_ByWarps):
    name = "dmma"
    kernel, slice_us = "product_by_dmma", 0.22
    source = Path(__file__).with_name("dmma.cu")
    space = {
        "rows": (32, 64),
        "columns": (32, 64, 128),
        "depth": (8, 16),
        "height": (16, 32),
        "width": (16, 32),
        "stages": (3, 4),
        "splits": SPLITS,
    }

    def takes(self, problem: Product) -> bool:
        is_wide = problem.operands[0].dtype in (torch.float64, *dtypes.COMPLEX)
        is_plain = problem.is_arithmetic and not any(each.is_lazy for each in problem.operands)
        return is_wide and is_plain and problem.ring.state_bytes >= 8 and super().takes(problem)

    def suits(self, problem: Product) -> bool:
        cards = _WITH_FAST_DOUBLES[: 2 if problem.ring.value is torch.complex64 else None]
        return problem.card.capability in cards and super().suits(problem)

    def fits(self, problem: Product, config: Config) -> bool:
        return (
            128 <= self.threads(config) <= 256
            and is_filled(problem, config["rows"], config["columns"], 32)
            and self._registers(problem, config) <= 256
            and problem.card.has_room(self._shared_bytes(problem, config))
        )

    def resident_blocks(self, problem: Product, config: Config) -> int:
        by_shared = problem.card.resident_blocks(self._shared_bytes(problem, config))
        by_registers = resident_threads(self._registers(problem, config)) // self.threads(config)
        return min(by_registers, by_shared)

    def preferred(self, problem: Product) -> Sequence[tuple[float, Config]]:
        """Complex terms are four times the work for their bytes, so small tiles lose nothing."""
        tiles = (
            [(1.0, 32, 32, 16, 16)]
            if problem.ring.value.is_complex
            else [(1.0, 64, 64, 32, 32), (0.87, 32, 64, 16, 32), (0.7, 32, 32, 16, 16)]
        )
        return [
            (speed, {**_config(rows, columns, 16, height, width), "stages": 4})
            for speed, rows, columns, height, width in tiles
        ]

    def terms_per_us(self, problem: Product) -> float:
        return 6e4 if problem.ring.value.is_complex else 2.2e5

    def shelf_bytes(self, problem: Product, rows: int, depth: int, by_depth: bool) -> int:
        itemsize = problem.ring.state_bytes
        return rows * (depth + 4) * itemsize if by_depth else depth * (rows * itemsize + 32)

    @staticmethod
    def _registers(problem: Product, config: Config) -> int:
        """The totals, two steps' factors, and some for addresses and widened parts."""
        height, width, itemsize = config["height"], config["width"], problem.ring.state_bytes
        parts = 1 + problem.ring.value.is_complex
        held = parts * height * width // 16 + (height + width) * itemsize // 8
        return int(held + 2 * parts * (8 + itemsize))
