"""A stable sort of any number of integer keys, with the position that each came from.

`SortKeys` is an op to call from Python. `RadixSort` gives the launches, for a variant that has a
sort among its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime.arguments import Argument, pointer, u32, u64
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    WIDEST_ACCESS,
    Destination,
    Operand,
    TensorInfo,
    require_tensor,
)
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import clear

_SOURCE = Path(__file__).with_name("radix.cu")
_DIGIT_BITS, _DIGITS = 8, 256
_PASS_STATE_BYTES = 8 * (_DIGITS + 1)
_MOST_COUNTING_BLOCKS = 1024
# Every GPU has 64 KiB of shared memory for a block, of which the counters take up to 14.
_TILE_BYTES = 48 << 10


@dataclass(frozen=True)
class RadixSort:
    """Sorts `count` keys of an integer `dtype`, `stride` apart, by their low `bits` bits.

    Each 8 bits cost a pass, so for keys in `range(n)` give `(n - 1).bit_length()`. Higher bits are
    carried along unread, and so a sign counts only if `bits` is the dtype's whole width. `block`
    gives a block's threads, at least 256, and the keys that each takes, in place of the default.
    """

    count: int
    dtype: torch.dtype
    bits: int
    stride: int = 1
    position_dtype: torch.dtype = torch.int64
    block: tuple[int, int] | None = None

    @property
    def config(self) -> dict[str, int]:
        """By default the largest tile, as fewer tiles wait less for one another."""
        largest = 384, next(n for n in (16, 12, 10, 8) if 384 * n * self.pair_bytes <= _TILE_BYTES)
        threads, items = self.block or ((256, 4) if self.count <= 1024 else largest)
        return {"threads": threads, "items": items}

    @property
    def pair_bytes(self) -> int:
        return self.dtype.itemsize + self.position_dtype.itemsize

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch buffer to ask for. It need not be zeroed."""
        return sum(self._regions) if self._tiles > 1 else 8

    def launches(
        self, keys: Argument, sorted_keys: Argument, positions: Argument, workspace_slot: int
    ) -> list[Launch]:
        """Takes pointers to the keys, which are left as they are, and to the two dense results."""
        if self._tiles <= 1:
            arguments = [*self._input(keys, self.stride), sorted_keys, positions]
            return [self._tile_launch("sort_one_tile", arguments)] * self._tiles

        states, cells, *spare = (
            pointer("void", workspace_slot, sum(self._regions[:number])) for number in range(4)
        )
        launches = [clear(states, sum(self._regions[:2])), self._counting(keys, states)]
        source, stride = [keys, positions], self.stride
        for number in range(self._passes):
            # The two sets of buffers take turns, such that the last pass writes the results.
            target = [sorted_keys, positions] if (self._passes - number) % 2 else spare
            arguments = [*self._input(source[0], stride), source[1], *target]
            launches.append(
                self._tile_launch("sort_pass", [*arguments, states, cells, u32(number)])
            )
            source, stride = target, 1
        return launches

    @property
    def _tiles(self) -> int:
        return ceil_div(self.count, math.prod(self.config.values()))

    @property
    def _bits(self) -> int:
        return min(max(self.bits, 1), 8 * self.dtype.itemsize)

    @property
    def _passes(self) -> int:
        return ceil_div(self._bits, _DIGIT_BITS)

    @property
    def _regions(self) -> list[int]:
        """The workspace's parts, in bytes: pass states, cells, spare keys and spare positions."""
        spare = self.count if self._passes > 1 else 0
        sizes = [self._passes * _PASS_STATE_BYTES, self._tiles * _DIGITS * 8]
        sizes += [spare * dtype.itemsize for dtype in (self.dtype, self.position_dtype)]
        return list(map(_whole_words, sizes))

    def _input(self, keys: Argument, stride: int) -> list[Argument]:
        is_signed = self.dtype.is_signed and self._bits == 8 * self.dtype.itemsize
        # Digits of even width make longer runs than full ones with a short last digit would.
        width = ceil_div(self._bits, self._passes)
        members = u64(is_signed << self._bits - 1), u32(self._bits), u32(width)
        radix = Argument("Radix", tuple(field for each in members for field in each.fields))
        return [keys, u64(stride), u64(self.count), radix]

    def _counting(self, keys: Argument, states: Argument) -> Launch:
        threads = 256
        share = 16 * threads * ceil_div(self.count, 16 * threads * _MOST_COUNTING_BLOCKS)
        kernel = Kernel(_SOURCE, instantiate("count_digits", threads, _unsigned(self.dtype)))
        arguments = [*self._input(keys, self.stride), u64(share), states]
        return Launch(kernel, ceil_div(self.count, share), threads, arguments)

    def _tile_launch(self, name: str, arguments: Sequence[Argument]) -> Launch:
        threads, items = self.config.values()
        types = map(_unsigned, (self.dtype, self.position_dtype))
        kernel = Kernel(_SOURCE, instantiate(name, threads, items, *types))
        shared_bytes = threads * items * self.pair_bytes + threads // 32 * _DIGITS * 4
        return Launch(kernel, self._tiles, threads, arguments, shared_bytes)


def _unsigned(dtype: torch.dtype) -> str:
    return f"u{8 * dtype.itemsize}"


def _whole_words(size_bytes: int) -> int:
    return ceil_div(size_bytes, WIDEST_ACCESS) * WIDEST_ACCESS


def narrowest_positions(count: int) -> torch.dtype:
    """The cheapest `position_dtype` for so many keys."""
    return torch.int32 if count < 2**31 else torch.int64


def _result_bytes(count: int, dtype: torch.dtype) -> tuple[int, int]:
    """An op has one output, so the sorted keys and their positions lie side by side in it."""
    return _whole_words(count * dtype.itemsize), count * narrowest_positions(count).itemsize


@dataclass(frozen=True, kw_only=True)
class _SortProblem(Problem):
    keys: TensorInfo
    bits: int

    def sort(self, config: Config | None = None) -> RadixSort:
        (count,), (stride,) = self.keys.shape, self.keys.strides
        positions = narrowest_positions(count)
        block = (config["threads"], config["items"]) if config else None
        return RadixSort(count, self.keys.dtype, self.bits, stride, positions, block)

    def features(self) -> Features:
        traits = {"passes": ceil_div(self.bits, _DIGIT_BITS)}
        return Features("radix/1", [self.keys.dtype], traits, {"elements": self.keys.numel})


class _Radix(Variant[_SortProblem]):
    name = "radix"
    source = _SOURCE
    space = {"threads": (256, 384), "items": (4, 8, 10, 12, 16)}

    def allows(self, problem: _SortProblem, config: Config) -> bool:
        tile = config["threads"] * config["items"]
        is_too_small = config["items"] < 8 and problem.keys.numel > tile
        return bool(tile * problem.sort().pair_bytes <= _TILE_BYTES and not is_too_small)

    def default(self, problem: _SortProblem) -> Config:
        return problem.sort().config

    def scratch(self, problem: _SortProblem) -> list[int]:
        return [max(problem.sort(config).workspace_bytes for config in self.configs(problem))]

    def launches(self, problem: _SortProblem, config: Config) -> list[Launch]:
        keys, out = problem.keys, problem.output.slot
        key_bytes, _ = _result_bytes(keys.numel, keys.dtype)
        buffers = pointer("void", keys.slot), pointer("void", out), pointer("void", out, key_bytes)
        return problem.sort(config).launches(*buffers, problem.scratch_slot(0))


class SortKeys(Op[_SortProblem]):
    """`RadixSort` as an op. Each user declares its own:

        _sort = SortKeys("index_add/sort")
        keys, positions = _sort(torch.tensor([5, 2, 5, 0]), bits=3)  # [0, 2, 5, 5], [3, 1, 0, 2]

    `keys` is a vector of integers, which the caller has checked. Positions are int32, or int64 for
    2^31 keys or more.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, operands=("keys",), options=("bits",), variants=(_Radix(),))

    def __call__(self, keys: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
        count, both = len(keys), self.run((keys,), (bits,))
        key_bytes, _ = _result_bytes(count, keys.dtype)
        sorted_keys = both[: count * keys.itemsize].view(keys.dtype)
        return sorted_keys, both[key_bytes:].view(narrowest_positions(count))

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> _SortProblem:
        keys = require_tensor(self.name, operands[0])
        size = sum(_result_bytes(keys.numel, keys.dtype))
        output = to.describe([size], [1], torch.uint8, keys.device)
        return _SortProblem(output=output, keys=keys, bits=options[0])
