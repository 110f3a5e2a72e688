"""The variants of a Fourier transform: steps compiled for their length, or told it at launch."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.fft import factors
from tuned_kernels.fft.problem import LARGE_PRIME, SMALL_PRIME, VENDOR_PRIME, FourierProblem
from tuned_kernels.fft.route import SECTOR, Route
from tuned_kernels.fft.step import Step, Trait
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, u32
from tuned_kernels.runtime.cards import Card
from tuned_kernels.runtime.layout import ceil_div, power_of_two, power_of_two_within, same_layout
from tuned_kernels.runtime.sources import WARP, Kernel, Launch, instantiate
from tuned_kernels.runtime.variant import Config, Delegate, Variant
from tuned_kernels.runtime.vendor import Vendor

_MOST_DIGITS, _MOST_THREADS = 12, 512  # As in `staged.cu`.
_LINE = 128  # The bytes of a cache line, and of one word from each bank of shared memory.
_USUAL_TILE_KIB = 64
_SHORTEST_UNROLLED = 64


def _filling_warps(rows: int, lanes: int) -> int:
    """The nearest count of rows whose lanes leave few of their warps' threads idle."""
    for each in (rows, rows - 1, rows + 1):
        threads = each * lanes
        if 0 < threads <= _MOST_THREADS and 16 * (-threads % WARP) <= threads + WARP:
            return each
    return rows


@dataclass(frozen=True)
class _Tile:
    """A block's `rows`, with `lanes` threads on each. They lie `pitch` values apart."""

    step: Step
    rows: int
    lanes: int
    pitch: int

    @classmethod
    def of(cls, step: Step, radices: Sequence[int], lanes: int, config: Config, room: int) -> _Tile:
        """A row gets fewer than `lanes` threads if the block would be too large."""
        size, part = step.dtype.itemsize, step.length // radices[0]
        padded, banks = radices[0] * (part | 1), _LINE // size
        rows = ceil_div(config["threads"], lanes)
        if not step.is_across:
            rows = _filling_warps(rows, lanes)
        else:
            fitting = max((config["tile_kib"] << 10) // step.length, SECTOR) // size
            rows = power_of_two_within(max(rows, min(fitting, banks)))
        rows = min(rows, power_of_two(step.count), max(room // ((padded + 2 * banks) * size), 1))
        lanes = ceil_div(lanes, ceil_div(lanes, _MOST_THREADS // rows))
        # The rows that one access spans must start in banks that leave room for their lanes.
        skew = power_of_two_within(ceil_div(banks, rows) if step.is_across else min(lanes, banks))
        return cls(step, rows, lanes, padded + (skew - padded) % (2 * skew))

    @property
    def threads(self) -> int:
        return self.rows * self.lanes

    @property
    def shared_bytes(self) -> int:
        return self.rows * self.pitch * self.step.dtype.itemsize

    def launch(self, kernel: Kernel, *arguments: Argument) -> Launch:
        blocks = ceil_div(self.step.count, self.rows)
        return Launch(kernel, blocks, self.threads, arguments, self.shared_bytes)


def _is_slight(problem: FourierProblem) -> bool:
    """Such a call takes microseconds under any kernel, and is not worth one for its own length."""
    return not problem.is_large and problem.points < (1 << 13 if problem.rows < 32 else 1 << 11)


class _InSteps(Variant[FourierProblem]):
    def scratch(self, problem: FourierProblem, config: Config) -> list[int]:
        return self._route(problem, config).scratch

    def launches(self, problem: FourierProblem, config: Config) -> list[Launch]:
        steps = self._route(problem, config).steps
        return self._chained(steps, [self._launch(step, config, problem.card) for step in steps])

    def _route(self, problem: FourierProblem, config: Config) -> Route:
        return Route(problem, config["tile_kib"] << 10, self._prime(problem, config))

    def _prime(self, problem: FourierProblem, config: Config) -> int:
        """The largest that has a butterfly."""
        return SMALL_PRIME

    def _chained(self, steps: Sequence[Step], launches: list[Launch]) -> list[Launch]:
        return launches

    @abstractmethod
    def _launch(self, step: Step, config: Config, card: Card) -> Launch: ...


class Unrolled(_InSteps):
    """A butterfly takes up to `radix` values, or a prime number of them.

    A block has `threads`, unless its rows need more. If it `convolves`, so does a smooth length.
    """

    name = "unrolled"
    source = Path(__file__).with_name("unrolled.cu")
    space = {
        "radix": (8, 16, 32),
        "threads": (64, 128, 256),
        "tile_kib": (32, 64, 128),
        "convolves": (False, True),
    }

    def suits(self, problem: FourierProblem) -> bool:
        return max(problem.lengths.values()) >= _SHORTEST_UNROLLED or not _is_slight(problem)

    def allows(self, problem: FourierProblem, config: Config) -> bool:
        """A butterfly must fit in the registers. Only steps across rows have tiles to size."""
        if config["radix"] > 16 and not problem.is_single:
            return False
        if config["convolves"] and not self._has_choice(problem):
            return False
        if config["tile_kib"] == _USUAL_TILE_KIB:
            return True
        usual = self._route(problem, {**config, "tile_kib": _USUAL_TILE_KIB})
        return any(step.is_across for step in usual.steps)

    def default(self, problem: FourierProblem) -> Config:
        """The code of the largest butterflies takes longer to fetch than a small call to run."""
        is_bulky = problem.largest_prime > 23 and problem.half != "sink"
        convolves = _is_slight(problem) or (is_bulky and problem.points < 1 << 20)
        config = {
            "radix": 16,
            "threads": 128,
            "tile_kib": _USUAL_TILE_KIB,
            "convolves": convolves and self._has_choice(problem),
        }
        return {**config, "radix": 32} if self._gains_by_width(problem, config) else config

    def _gains_by_width(self, problem: FourierProblem, config: Config) -> bool:
        """Wide butterflies pay where they save a pass, but a short row cannot afford the widest."""
        if not problem.is_single or not problem.is_large or len(problem.lengths) > 1:
            return False
        *_, step = self._route(problem, config).steps
        if step.is_across:
            return problem.is_binary and step.whole >= 8192 and problem.points >= factors.VAST
        if step.returns and step.length <= 8192 and problem.points < factors.VAST:
            return False  # Its filter's one block would fetch the larger code alone.
        narrow, wide = (factors.split(step.length, most) for most in (16, 32))
        return len(wide) < len(narrow) and (wide[0] <= 25 or step.length > 4096)

    def _has_choice(self, problem: FourierProblem) -> bool:
        """Whether some length may be either transformed as it is or convolved."""
        most = self._prime(problem, {"convolves": False})
        return any(2 < factors.largest_prime(each) <= most for each in problem.lengths.values())

    def _prime(self, problem: FourierProblem, config: Config) -> int:
        if config["convolves"]:
            return 2
        return LARGE_PRIME if problem.is_single else SMALL_PRIME

    def _chained(self, steps: Sequence[Step], launches: list[Launch]) -> list[Launch]:
        """A convolution reads its source before it waits, so it may overlap only its filter."""
        for number, (last, step) in enumerate(pairwise(steps), 1):
            if last.makes_filter or Trait.CHIRPED not in step.traits:
                launches[number] = launches[number]._replace(is_dependent=True)
        return launches

    def _launch(self, step: Step, config: Config, card: Card) -> Launch:
        size, most, room = step.dtype.itemsize, config["radix"], card.shared_bytes
        if not step.is_across:  # A row needs enough lanes to read whole sectors.
            most = min(most, max(step.length * size // SECTOR, 2))
        radices = factors.split(step.length, most)
        tile = _Tile.of(step, radices, step.length // radices[0], config, room)
        registers = max(radices[0] * size // 2, 64)  # Twice what a butterfly's values take.
        warps = ceil_div(tile.threads, WARP)
        resident = min(card.registers // (registers * warps * WARP), room // tile.shared_bytes)
        argument = step.argument()
        expression = instantiate(
            "fft_unrolled",
            instantiate("Digits", *radices),
            *(int(step.traits), tile.rows, tile.threads, tile.pitch, min(max(resident, 1), 16)),
            argument,
        )
        return tile.launch(Kernel(self.source, expression), argument)


class Staged(_InSteps):
    name = "staged"
    source = Path(__file__).with_name("staged.cu")
    space = {"threads": (128, 256), "tile_kib": (32, 64)}

    def default(self, problem: FourierProblem) -> Config:
        return {"threads": 128, "tile_kib": _USUAL_TILE_KIB}

    def _launch(self, step: Step, config: Config, card: Card) -> Launch:
        length, indexer = step.length, Indexer(32)
        odd = [prime for prime in factors.primes_of(length) if prime > 2]
        binary = factors.split(length // math.prod(odd), 16)
        radices = sorted((radix for radix in (*binary, *odd) if radix > 1), reverse=True) or [1]
        lanes = max(ceil_div(length, max(radices[0], 8)), min(length, 4))
        tile = _Tile.of(step, radices, lanes, config, card.shared_bytes)

        digits, span = [], 1
        for radix in (*radices, *[1] * (_MOST_DIGITS - len(radices))):
            stride = length // (span * radix) | (span == 1)
            digits += [indexer.divisor(radix), *map(u32, (stride, length // radix, span))]
            span *= radix
        counts = (step.traits, tile.rows, tile.lanes, tile.pitch, length, len(radices))
        part = indexer.divisor(length // radices[0])
        schedule = compound("Schedule", *map(u32, map(int, counts)), part, *digits)
        argument = step.argument(least_rank=4)
        kernel = Kernel(self.source, instantiate("fft_staged", argument))
        return tile.launch(kernel, argument, schedule)


class ByCufft(Vendor[FourierProblem]):
    def takes(self, problem: FourierProblem) -> bool:
        """cuFFT pairs real rows of an odd length, so that a NaN in one would spoil the other.

        Its sums may also overflow before torch scales them, or within a convolution.
        """
        *_, length = problem.lengths.values()
        is_paired = length % 2 and not problem.input.dtype.is_complex
        keeps_range = problem.scale == 1 and problem.largest_prime <= VENDOR_PRIME
        is_small = 0 < problem.input.span < 2**31 and problem.points < 2**31
        return keeps_range and is_small and not is_paired

    def suits(self, problem: FourierProblem) -> bool:
        """Ours is known to be as fast on Hopper, in single precision, with a kernel of its own.

        The exceptions are large batches of the lengths that cuFFT has special kernels for.
        """
        longest, is_real = max(problem.lengths.values()), problem.half == "sink"
        if not problem.is_single or problem.card.capability != (9, 0):
            return True
        if _is_slight(problem):
            return not problem.is_binary or longest < _SHORTEST_UNROLLED
        if problem.largest_prime > LARGE_PRIME:
            return problem.points < factors.MANY
        if problem.is_binary and is_real:
            # At 2^15 points cuFFT needs a second launch, and one block of ours still holds a row.
            return 2 * problem.points >= factors.VAST and longest != 1 << 15
        if problem.points < factors.VAST:
            return False
        if problem.is_binary:
            return not 128 <= longest <= 16384
        return not is_real and math.log10(longest).is_integer()

    def delegate(self, problem: FourierProblem) -> Delegate:
        by_torch, output = problem.by_torch, problem.output

        def call(operands: tuple[Any, ...], out: Any) -> Any:
            result = by_torch(*operands)
            if out is None:
                is_alike = same_layout(output.shape, output.strides, result.stride())
                if is_alike and not result.is_conj():
                    return result
                out = torch.empty_strided(
                    output.shape, output.strides, dtype=output.dtype, device=output.device
                )
            return out.copy_(result)

        return call
