"""The words of four generators. Each is a function of its arguments, and keeps no state.

With a float `dtype` or a `distribution`, each word gives one float: uniform in [0, 1) or standard
normal.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy
import torch
from torch import Tensor

from tuned_kernels.random import tables, xoshiro
from tuned_kernels.random.listing import Lister, Listing, ListingProblem, bounded
from tuned_kernels.random.problem import THREADS
from tuned_kernels.runtime.arguments import Argument, pointer
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.operands import check_result_dtype
from tuned_kernels.runtime.parsing import Device, device_for, dtype_for, integers
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.runtime.sources import instantiate

Distribution: TypeAlias = Literal["uniform", "normal"] | None

operation = Namespace("random").operation
_HERE = Path(__file__).parent
_WORDS = (torch.uint64, torch.uint32)
_FLOATS = (torch.float32, torch.float64)
_JUMP_PLACES = 12  # No tensor has 16^12 elements.


class _Generator(Lister):
    def for_floats(self) -> Self:
        """The same kernel, built with what turns its words into floats."""
        made = copy(self)
        made.source = _HERE / "floats.cu"  # type: ignore[misc]
        return made

    def element(self, problem: ListingProblem) -> str:
        """The C++ type that the kernel assigns its words to."""
        if not problem.output.dtype.is_floating_point:
            return problem.ctype
        return instantiate("Variate", problem.ctype, problem.form == "normal")


class _Blocks(_Generator):
    name = "blocks"
    source = _HERE / "counters.cu"
    space = {"threads": THREADS, "rounds": (1, 2, 4, 8)}

    def __init__(self, generator: str, key_words: int) -> None:
        self._generator, self._key_words = generator, key_words

    def expression(self, problem: ListingProblem) -> str:
        word = f"u{8 * problem.output.dtype.itemsize}"
        generator = f"{self._generator}<{word}>"
        if problem.output.dtype.is_floating_point:
            generator = f"Variates<{generator}, {self.element(problem)}>"
        return f"count_blocks<{generator}, {word}>"

    def arguments(self, problem: ListingProblem) -> list[Argument]:
        word = problem.output.dtype.itemsize
        return [problem.number(0, self._key_words * word, word), problem.number(1, 4 * word, word)]

    def threads_needed(self, problem: ListingProblem, rounds: int) -> int:
        return ceil_div(self.count(problem), 4 * rounds)


class _Leaps(_Generator):
    name = "leaps"
    source = _HERE / "pcg64.cu"
    space = {"threads": THREADS, "rounds": (4, 16, 64, 256)}
    busy_threads = 1024

    def expression(self, problem: ListingProblem) -> str:
        return f"leap_pcg64<{self.element(problem)}>"

    def arguments(self, problem: ListingProblem) -> list[Argument]:
        return [problem.number(0, 16), problem.number(1, 16)]


class _Runs(_Generator):
    name = "runs"
    source = _HERE / "xoshiro256.cu"
    space = {"threads": THREADS, "rounds": (256, 512, 1024, 4096)}
    busy_threads = 256

    def expression(self, problem: ListingProblem) -> str:
        return f"run_xoshiro256<{self.element(problem)}>"

    def arguments(self, problem: ListingProblem) -> list[Argument]:
        return [problem.number(0, 32), pointer("u32", 1)]


class _Stream:
    """A generator's two ops: one lists its words, and the other makes a float of each."""

    def __init__(
        self, name: str, operands: Sequence[str], lister: _Generator, words: tuple[torch.dtype, ...]
    ) -> None:
        self._words = Listing(name, operands, lister, words)
        self._floats = Listing(f"{name}/floats", operands, lister.for_floats(), _FLOATS)
        self.name, self._dtypes = self._words.name, (*words, *_FLOATS)

    def dtype(self, asked: torch.dtype | None, distribution: Distribution) -> torch.dtype:
        if distribution not in (None, "uniform", "normal"):
            raise ValueError(
                f'{self.name}: distribution must be "uniform", "normal" or None, not '
                f"{distribution!r}"
            )
        natural = torch.get_default_dtype() if distribution else torch.uint64
        dtype = dtype_for(self.name, asked, None, natural)
        return check_result_dtype(self.name, dtype, _FLOATS if distribution else self._dtypes)

    def run(
        self,
        state: tuple[Any, ...],
        size: Sequence[int] | int,
        dtype: torch.dtype,
        distribution: Distribution,
        device: Device | None,
    ) -> Tensor:
        options = integers(self.name, "size", size), dtype, device_for(self.name, device, None)
        if dtype in _FLOATS:
            return self._floats.run(state, (*options, distribution or "uniform"))
        return self._words.run(state, options)


class _Counter(_Stream):
    def __init__(self, generator: str, key_words: int) -> None:
        lister = _Blocks(generator, key_words)
        super().__init__(generator.lower(), ("key", "counter"), lister, _WORDS)
        self._key_words = key_words

    def __call__(
        self,
        size: Sequence[int] | int,
        key: int,
        counter: int,
        dtype: torch.dtype | None,
        distribution: Distribution,
        device: Device | None,
    ) -> Tensor:
        op, dtype = self.name, self.dtype(dtype, distribution)
        bits = 8 * dtype.itemsize
        key = bounded(op, "key", key, self._key_words * bits)
        state = key, bounded(op, "counter", counter, 4 * bits)
        return self.run(state, size, dtype, distribution, device)


_philox, _threefry = _Counter("Philox", 2), _Counter("Threefry", 4)
_pcg64 = _Stream("pcg64", ("state", "increment"), _Leaps(), _WORDS[:1])
_xoshiro256 = _Stream("xoshiro256", ("state", "jumps"), _Runs(), _WORDS[:1])


@operation
def philox(
    size: Sequence[int] | int,
    key: int,
    counter: int = 0,
    *,
    dtype: torch.dtype | None = None,
    distribution: Distribution = None,
    device: Device | None = None,
) -> Tensor:
    """Philox4x64-10, or for uint32 Philox4x32-10: four words for each counter from `counter` on.

    `key` has two words and `counter` four, with the first word lowest. NumPy's `Philox` steps its
    counter before it uses it, so its stream is ours from `counter + 1`.

    With a float `dtype`, each word of its size gives a float of the `distribution`, which is
    "uniform" unless it is "normal".
    """
    return _philox(size, key, counter, dtype, distribution, device)


@operation
def threefry(
    size: Sequence[int] | int,
    key: int,
    counter: int = 0,
    *,
    dtype: torch.dtype | None = None,
    distribution: Distribution = None,
    device: Device | None = None,
) -> Tensor:
    """Threefry4x64-20, or for uint32 Threefry4x32-20. It is like `philox`, with a four-word key."""
    return _threefry(size, key, counter, dtype, distribution, device)


@lru_cache(maxsize=256)
def _pcg64_start(seed: int, skip: int) -> tuple[int, int]:
    start = numpy.random.PCG64(seed).advance(skip).state["state"]
    return start["state"], start["inc"]


@operation
def pcg64(
    size: Sequence[int] | int,
    seed: int,
    skip: int = 0,
    *,
    dtype: torch.dtype | None = None,
    distribution: Distribution = None,
    device: Device | None = None,
) -> Tensor:
    """The uint64 words of `numpy.random.PCG64(seed)`, after the first `skip`.

    With a float `dtype`, each word gives a float of the `distribution`, as for `philox`.
    """
    op = _pcg64.name
    start = _pcg64_start(bounded(op, "seed", seed, 256), bounded(op, "skip", skip, 128))
    return _pcg64.run(start, size, _pcg64.dtype(dtype, distribution), distribution, device)


@operation
def xoshiro256(
    size: Sequence[int] | int,
    seed: int | Sequence[int],
    skip: int = 0,
    *,
    dtype: torch.dtype | None = None,
    distribution: Distribution = None,
    device: Device | None = None,
) -> Tensor:
    """The uint64 words of xoshiro256**, after the first `skip`. Its `jump` is a skip of `2**128`.

    `seed` is the four words of the state, or one word from which SplitMix64 makes them.
    With a float `dtype`, each word gives a float of the `distribution`, as for `philox`.
    """
    op = _xoshiro256.name
    if isinstance(seed, tuple | list):
        state = xoshiro.joined(tuple(bounded(op, "each word of seed", each, 64) for each in seed))
        if len(seed) != 4 or not state:
            raise ValueError(f"{op}: seed must be one word, or four that are not all 0, not {seed}")
    else:
        state = xoshiro.seeded(bounded(op, "seed", seed, 64))
    state, place = (
        xoshiro.advanced(state, bounded(op, "skip", skip, 256)),
        device_for(op, device, None),
    )
    jumps = tables.on_device(xoshiro.jumps, _JUMP_PLACES, place)
    dtype = _xoshiro256.dtype(dtype, distribution)
    return _xoshiro256.run((state, jumps), size, dtype, distribution, place)
