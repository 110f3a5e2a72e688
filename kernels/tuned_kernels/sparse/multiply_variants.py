"""A CSR matrix times a dense vector or matrix: the problem, and the ways to share out its rows."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, compound, i64, pointer, u32
from tuned_kernels.runtime.cards import MAX_STATIC_SHARED_BYTES
from tuned_kernels.runtime.dtypes import accumulator
from tuned_kernels.runtime.layout import ceil_div, power_of_two
from tuned_kernels.runtime.operands import WIDEST_ACCESS, TensorInfo
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.sparse.entries import bits_for
from tuned_kernels.sparse.matrix import Form, vector
from tuned_kernels.sparse.steps import HERE, strided, summed_as

_THREADS = 256
_CACHED_BYTES = 32 << 20  # How much of a dense matrix stays in an H100's L2.
_SCAN_BYTES = 2 << 10  # The shared memory that `multiply_tiles` has besides its tile, at most.
_LANES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True, kw_only=True)
class Multiplication(Problem):
    """With no `dense` operand it is the sum of each row. `longest` is the longest row's length."""

    form: Form
    pointers: TensorInfo
    indices: TensorInfo
    values: TensorInfo
    dense: TensorInfo | None
    longest: int

    @property
    def width(self) -> int:
        return math.prod(self.output.shape[1:])

    @property
    def mean(self) -> float:
        return self.values.numel / max(self.form.rows, 1)

    @property
    def skew(self) -> float:
        """The longest row over the mean one."""
        return self.longest / max(self.mean, 1)

    @cached_property
    def pack(self) -> int:
        """The columns that one aligned access takes."""
        if self.dense is None or self.width == 1 or self.dense.strides[1] != 1:
            return 1
        size = self.dense.dtype.itemsize
        most = min(WIDEST_ACCESS // size, 8)
        return math.gcd(most, self.width, self.dense.phase // size, self.dense.strides[0])

    @property
    def across(self) -> int:
        """The fewest lanes that span the columns, or else a warp."""
        return min(power_of_two(self.width // self.pack), WARP)

    @property
    def rows(self) -> Argument:
        return self.form.argument(self.pointers, self.indices)

    def features(self) -> Features:
        sizes = {"rows": self.form.rows, "columns": self.form.columns, "width": self.width}
        sizes |= {"mean": round(self.mean), "skew": round(self.skew)}
        types = [self.values.dtype, self.indices.dtype]
        return Features("sparse-multiply/1", types, {"pack": self.pack}, sizes)

    def factors(self, stream: bool) -> Argument:
        members = self.rows, vector(self.values), strided(self.dense) if self.dense else ABSENT
        total = summed_as(self.output.dtype)
        return compound(instantiate("Factors", total, self.pack, stream, *members), *members)

    def teams(self, tasks: int, pack: int, across: int, along: int) -> tuple[int, Argument]:
        """The number of blocks, and `Teams` of `terms.cuh`."""
        per_band = ceil_div(tasks * across * along, _THREADS)
        bits = u32(bits_for(across)), u32(bits_for(along))
        teams = compound("Teams", i64(self.width), *bits, Indexer(32).divisor(per_band))
        return per_band * ceil_div(self.width, across * pack), teams

    def is_held_up(self, along: int) -> bool:
        """Whether, with `along` lanes on each row, the longest would leave the GPU waiting."""
        steps, threads = self.longest / along, self.card.multiprocessor_threads
        even_share = self.values.numel * self.across / (self.multiprocessors * threads)
        return steps > max(32, even_share / 2)


class _ByRows(Variant[Multiplication]):
    source = HERE / "multiply_rows.cu"

    def allows(self, problem: Multiplication, config: Config) -> bool:
        across = config["across"]
        return across <= problem.across and across * config.get("along", 1) <= WARP

    def launches(self, problem: Multiplication, config: Config) -> list[Launch]:
        lanes = config["across"], config.get("along", 1)
        blocks, teams = problem.teams(problem.form.rows, problem.pack, *lanes)
        operands = problem.factors(config["stream"]), strided(problem.output)
        name = instantiate("multiply_rows", _THREADS, config["unroll"], *operands)
        return [Launch(Kernel(self.source, name), blocks, _THREADS, [*operands, teams])]


class RowPerThread(_ByRows):
    """Each element of the result, or pack of them, is one thread's."""

    name = "thread"
    space = {"across": _LANES, "unroll": (4, 8), "stream": (False, True)}

    def suits(self, problem: Multiplication) -> bool:
        return (problem.mean < 3 or problem.across >= 8) and not problem.is_held_up(1)

    def default(self, problem: Multiplication) -> Config:
        """Where the dense matrix outgrows L2, it is taken in bands as narrow as a cache line."""
        across, cached = problem.across, problem.card.cached_bytes(_CACHED_BYTES)
        while across > 8 and problem.form.columns * across * WIDEST_ACCESS > cached:
            across //= 2
        return {"across": across, "unroll": 4, "stream": False}


class RowPerWarp(_ByRows):
    """`along` lanes share a row's entries, so a warp has one row or a few."""

    name = "warp"
    space = {"across": _LANES[:-1], "along": _LANES[1:], "unroll": (2, 4), "stream": (False, True)}

    def suits(self, problem: Multiplication) -> bool:
        return not problem.is_held_up(self.default(problem)["along"])

    def default(self, problem: Multiplication) -> Config:
        across = min(problem.across, WARP // 2)
        along = min(max(power_of_two(round(problem.mean / 2)), 2), WARP // across)
        return {"across": across, "along": along, "unroll": 4, "stream": False}


class _Balanced(Variant[Multiplication]):
    name = "balanced"
    source = HERE / "multiply_balanced.cu"

    @abstractmethod
    def length(self, config: Config) -> int:
        """The entries and rows in a tile."""

    @abstractmethod
    def multiplying(self, problem: Multiplication, config: Config, tiling: Argument) -> Launch: ...

    def tiles(self, problem: Multiplication, config: Config) -> int:
        return ceil_div(problem.form.rows + problem.values.numel, self.length(config))

    def scratch(self, problem: Multiplication, config: Config) -> list[int]:
        """One buffer holds the tiles' heads, their tails and their first rows."""
        return [2 * self._part_bytes(problem, config) + 8 * self.tiles(problem, config)]

    def launches(self, problem: Multiplication, config: Config) -> list[Launch]:
        tiles, part = self.tiles(problem, config), self._part_bytes(problem, config)
        buffers = (pointer("void", problem.scratch_slot(0), n * part) for n in (2, 0, 1))
        total, rows, out = summed_as(problem.output.dtype), problem.rows, strided(problem.output)
        length = Indexer(64).divisor(self.length(config))
        tiling = compound(instantiate("Tiling", total), *buffers, i64(tiles), length)
        across = min(power_of_two(problem.width), WARP)
        blocks, teams = problem.teams(tiles, 1, across, WARP // across)
        cut = Kernel(self.source, instantiate("cut_tiles", rows, tiling))
        join = Kernel(self.source, instantiate("join_tiles", total, rows, out))
        return [
            Launch(cut, ceil_div(problem.form.rows, _THREADS), _THREADS, [rows, tiling]),
            self.multiplying(problem, config, tiling)._replace(is_dependent=True),
            Launch(join, blocks, _THREADS, [rows, out, tiling, teams], is_dependent=True),
        ]

    def _part_bytes(self, problem: Multiplication, config: Config) -> int:
        size = accumulator(problem.output.dtype).itemsize
        return self.tiles(problem, config) * problem.width * size


class BalancedVector(_Balanced):
    space = {"threads": (128, 256, 512), "items": (3, 5, 7, 9), "stream": (False, True)}

    def allows(self, problem: Multiplication, config: Config) -> bool:
        size = accumulator(problem.output.dtype).itemsize
        return self.length(config) * (size + 2) <= MAX_STATIC_SHARED_BYTES - _SCAN_BYTES

    def default(self, problem: Multiplication) -> Config:
        return {"threads": 256, "items": 9, "stream": True}

    def length(self, config: Config) -> int:
        return config["threads"] * config["items"]

    def multiplying(self, problem: Multiplication, config: Config, tiling: Argument) -> Launch:
        arguments = [problem.factors(config["stream"]), strided(problem.output), tiling]
        name = instantiate("multiply_tiles", config["threads"], config["items"], *arguments)
        tiles = self.tiles(problem, config)
        return Launch(Kernel(self.source, name), tiles, config["threads"], arguments)


class BalancedMatrix(_Balanced):
    space = {"across": _LANES, "length": (64, 256), "unroll": (4, 8), "stream": (False, True)}

    def allows(self, problem: Multiplication, config: Config) -> bool:
        return config["across"] <= problem.across

    def default(self, problem: Multiplication) -> Config:
        length = 256 if problem.values.numel * problem.across >= 1 << 26 else 64
        return {"across": problem.across, "length": length, "unroll": 4, "stream": False}

    def length(self, config: Config) -> int:
        return config["length"]

    def multiplying(self, problem: Multiplication, config: Config, tiling: Argument) -> Launch:
        blocks, teams = problem.teams(
            self.tiles(problem, config), problem.pack, config["across"], 1
        )
        arguments = [problem.factors(config["stream"]), strided(problem.output), tiling]
        name = instantiate("walk_tiles", _THREADS, config["unroll"], *arguments)
        return Launch(Kernel(self.source, name), blocks, _THREADS, [*arguments, teams])
