"""A stable sort of any number of integer keys, with the position that each came from.

`SortKeys` is an op to call from Python. `RadixSort` gives the launches, for a variant that has a
sort among its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import ABSENT, Argument, Indexer, compound, pointer
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import ceil_div, round_up
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    WIDEST_ACCESS,
    Destination,
    Operand,
    TensorInfo,
    require_tensor,
)
from tuned_kernels.runtime.sources import Launch, instantiate
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan.clear import CLEAR
from tuned_kernels.sorting.network import SORT
from tuned_kernels.sorting.passes import DIGIT_BITS, RadixPasses
from tuned_kernels.sorting.views import Source, listing


@dataclass(frozen=True)
class RadixSort:
    """Sorts `count` keys of an integer `dtype`, `stride` apart, by their low `bits` bits.

    Each 8 bits cost a pass, so for keys in `range(n)` give `(n - 1).bit_length()`. Higher bits are
    carried along unread, and so a sign counts only if `bits` is the dtype's whole width. `block`
    gives a block's threads, at least 256, and the keys that each takes, in place of the default.
    """

    card: Card
    count: int
    dtype: torch.dtype
    bits: int
    stride: int = 1
    position_dtype: torch.dtype = torch.int64
    block: tuple[int, int] | None = None

    @property
    def config(self) -> dict[str, int]:
        return {"threads": self._sizing.threads, "items": self._sizing.items}

    @property
    def is_legal(self) -> bool:
        return self._sizing.is_legal

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch buffer to ask for. It need not be zeroed."""
        return self._sizing.workspace_bytes

    def launches(
        self, keys: Argument, sorted_keys: Argument, positions: Argument, workspace_slot: int
    ) -> list[Launch]:
        """Takes pointers to the keys, which are left as they are, and to the two dense results."""
        vectors = (
            self._vector(sorted_keys, self.dtype),
            self._vector(positions, self.position_dtype),
        )
        results = listing(*vectors, self._indexer.offset(self.count))
        passes = self._passes(keys, sorted_keys, positions)
        return passes.launches(results, workspace_slot) if self.count else []

    @cached_property
    def _indexer(self) -> Indexer:
        return Indexer(32 if self.count * max(self.stride, 1) < 2**31 else 64)

    @cached_property
    def _sizing(self) -> RadixPasses:
        """The passes before their addresses are known."""
        return self._passes(ABSENT, ABSENT, ABSENT)

    def _passes(self, keys: Argument, sorted_keys: Argument, positions: Argument) -> RadixPasses:
        indexer, input = self._indexer, self._vector(keys, self.dtype, self.stride)
        argument = Source.keys(input, indexer.shape([1]), indexer.shape([self.count]), False)
        source = Source(argument, 1, self.count, self.dtype, indexer, self.card)
        bits = min(max(self.bits, 1), 8 * self.dtype.itemsize)
        holds_places = self.position_dtype.itemsize >= source.place_bytes
        lent = sorted_keys, positions if holds_places else None
        return RadixPasses(source, bits, *self.block or RadixPasses.usual_tile(source), lent)

    def _vector(self, start: Argument, dtype: torch.dtype, stride: int = 1) -> Argument:
        across, along = map(self._indexer.offset, (0, stride))
        ctype = instantiate("RowTensor", dtypes.stored_ctype(dtype), along, 1, 1)
        return compound(ctype, start, across, along)


def narrowest_positions(count: int) -> torch.dtype:
    """The cheapest `position_dtype` for so many keys."""
    return torch.int32 if count < 2**31 else torch.int64


def _result_bytes(count: int, dtype: torch.dtype) -> tuple[int, int]:
    """Those of the sorted keys and of their positions, which lie side by side in one output."""
    key_bytes = round_up(count * dtype.itemsize, WIDEST_ACCESS)
    return key_bytes, count * narrowest_positions(count).itemsize


@dataclass(frozen=True, kw_only=True)
class _SortProblem(Problem):
    keys: TensorInfo
    bits: int

    def sort(self, config: Config | None = None) -> RadixSort:
        (count,), (stride,) = self.keys.shape, self.keys.strides
        positions = narrowest_positions(count)
        block = (config["threads"], config["items"]) if config else None
        return RadixSort(self.card, count, self.keys.dtype, self.bits, stride, positions, block)

    def features(self) -> Features:
        traits = {"passes": ceil_div(self.bits, DIGIT_BITS)}
        return Features("radix/2", [self.keys.dtype], traits, {"elements": self.keys.numel})


class _Radix(Variant[_SortProblem]):
    name = "radix"
    source, other_sources = SORT, (CLEAR,)
    space = {"threads": (256, 384), "items": (4, 8, 10, 12, 16)}

    def allows(self, problem: _SortProblem, config: Config) -> bool:
        return problem.sort(config).is_legal

    def default(self, problem: _SortProblem) -> Config:
        return problem.sort().config

    def scratch(self, problem: _SortProblem, config: Config) -> list[int]:
        return [problem.sort(config).workspace_bytes]

    def launches(self, problem: _SortProblem, config: Config) -> list[Launch]:
        keys, out = problem.keys, problem.output.slot
        key_bytes, _ = _result_bytes(keys.numel, keys.dtype)
        buffers = pointer("void", keys.slot), pointer("void", out), pointer("void", out, key_bytes)
        return problem.sort(config).launches(*buffers, problem.scratch_slot(0))


class SortKeys(Op[_SortProblem]):
    """`RadixSort` as an op. Each user declares its own:

        _sort = SortKeys("sparse.coalesce/sort")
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
