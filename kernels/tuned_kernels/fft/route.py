"""How a transform of any length is made of steps.

A long transform takes a step for each of its factors, in Stockham's order, so that nothing needs
transposing. One with a large prime factor becomes a convolution with a chirp, after Bluestein.
A real signal of an even length may be taken as a complex one of half that length.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tuned_kernels.fft import factors
from tuned_kernels.fft.problem import FourierProblem, Transform, buffer_like, resized
from tuned_kernels.fft.step import End, Step, Trait
from tuned_kernels.runtime.operands import TensorInfo

# Memory moves in sectors of this many bytes, so a block takes at least so much across its rows.
SECTOR = 32
# One block takes longer over a longer row than a few launches do, in which many blocks share it.
_LONGEST_OF_FEW = 8192


def _as_pairs(real: TensorInfo, dim: int) -> TensorInfo | None:
    """The same memory as complex numbers, if neighbours along `dim` lie as their parts do."""
    others = [step for each, step in enumerate(real.strides) if each != dim]
    is_even = math.gcd(real.shape[dim], real.phase // real.dtype.itemsize, *others) % 2 == 0
    if real.strides[dim] != 1 or not is_even:
        return None
    strides = tuple(max(step // 2, each == dim) for each, step in enumerate(real.strides))
    pairs = resized(real, dim, real.shape[dim] // 2)
    return replace(pairs, dtype=real.dtype.to_complex(), strides=strides)


class Route:
    """A problem's `steps` in order, and the bytes of each `scratch` buffer that they use.

    Where a transform must be split, a block's rows take up to `tile_bytes`. A length with a prime
    factor above `prime` becomes a convolution.
    """

    def __init__(self, problem: FourierProblem, tile_bytes: int, prime: int) -> None:
        self.steps: list[Step] = []
        self._problem, self._prime = problem, prime
        self._room = problem.card.shared_bytes * 15 // 16  # The rest is for padding.
        self._longest_factor = min(tile_bytes, self._room) // SECTOR
        self._buffers: dict[str, int] = {}
        self._last_filter: Step | None = None  # What made the one in the buffer.
        transforms = problem.transforms()
        if problem.half == "source" and len(transforms) > 1:
            self._buffer("spectrum", transforms[-1].source)
        for transform in transforms:
            if transform.sink.numel:
                self._add(transform)
        self._scale_early(problem.scale)

    @property
    def scratch(self) -> list[int]:
        return list(self._buffers.values())

    def _scale_early(self, scale: float) -> None:
        """Unscaled sums may overflow where the results do not. So each step first divides by about
        its length, until `scale` is used up. It is a power of two, which changes no digit.
        """
        for number, step in enumerate(self.steps):
            if scale < 1 and not step.makes_filter:
                terms = step.length * (2 if Trait.FOLDED in step.source.traits else 1)
                share = 2.0 ** math.floor(math.log2(max(scale, 1 / terms)))
                self.steps[number] = replace(step, source=step.source.times(share))
                scale /= share
        if self.steps:
            self.steps[-1] = replace(self.steps[-1], sink=self.steps[-1].sink.times(scale))

    def _add(self, transform: Transform) -> None:
        """An inverse transform is a forward one between two conjugations."""
        dim, length, is_inverse = transform.dim, transform.length, transform.is_inverse
        mirrored = Trait.MIRRORED | Trait.HERMITIAN if transform.is_hermitian else Trait.NONE
        source = End(transform.source, mirrored, conjugates=is_inverse)
        sink = End(transform.sink, conjugates=is_inverse)
        if transform.is_hermitian and (pairs := _as_pairs(transform.sink, dim)):
            source, sink, length = replace(source, traits=Trait.FOLDED), End(pairs), length // 2
        step = Step(source, sink, dim, length, length, period=length)
        is_halved = self._problem.half == "sink" and not source.tensor.dtype.is_complex
        is_smooth = factors.largest_prime(length) <= self._prime
        if not is_halved:
            self._add_complex(step)
        elif is_smooth and self._fits(step):
            self.steps.append(replace(step, sink=replace(sink, traits=Trait.HALVED)))
        elif self._problem.is_large and (paired := self._in_pairs(step)):
            self._add_complex(paired)
        elif is_smooth:
            self._add_split(step)
        else:
            shares_filter = list(self._problem.lengths.values()).count(length) > 1
            self._add_convolution(step, is_halved=self._problem.is_large or not shares_filter)

    def _add_complex(self, step: Step) -> None:
        if factors.largest_prime(step.whole) <= self._prime:
            self._add_split(step)
        else:
            self._add_convolution(step, is_halved=False)

    def _in_pairs(self, step: Step) -> Step | None:
        """A real signal's transform as one of half its length, if a single step can take that."""
        half, pairs = step.whole // 2, _as_pairs(step.source.tensor, step.dim)
        if step.whole % 2 or not pairs:
            return None
        sink = replace(step.sink, traits=Trait.UNFOLDED)
        paired = Step(End(pairs, scale=0.5), sink, step.dim, half, half, period=half)
        whole = half
        if factors.largest_prime(half) > self._prime:
            whole = factors.convolution_length(half, self._problem.points)
        return paired if self._fits(replace(paired, whole=whole, length=whole)) else None

    def _add_convolution(self, step: Step, *, is_halved: bool) -> None:
        chirp = step.whole
        whole = factors.convolution_length(chirp, self._problem.points, is_halved=is_halved)
        vector = replace(step.sink.tensor, shape=(whole,), strides=(1,))
        filter = self._buffer("filter", vector)
        ones = End(resized(filter, 0, chirp), Trait.READS_ONES | Trait.MIRRORED | Trait.CHIRPED)
        # A chirped signal's spectrum may be √n times any result, until it has been filtered.
        headroom = 2 ** (chirp.bit_length() // 2 + 1)
        making = Step(ones, End(filter, scale=headroom / whole), 0, whole, whole, 1, whole, chirp)
        if making != self._last_filter:
            self._add_split(making)
        self._last_filter = making

        halved = Trait.HALVED if is_halved else Trait.NONE
        chirped = step.source.traits | Trait.CHIRPED | halved
        source = replace(step.source.times(1 / headroom), traits=chirped)
        sink = replace(step.sink, traits=step.sink.traits | Trait.DECHIRPED | halved)
        step = Step(source, sink, step.dim, whole, whole, 1, step.period, chirp, filter.slot)
        self._add_split(step, returns=True)

    def _add_split(self, step: Step, *, returns: bool = False) -> None:
        """If it `returns`, a second transform follows, which takes the factors backwards."""
        lengths = [step.whole]
        if not self._fits(step):
            lengths = factors.split(step.whole, self._longest_factor)
        turn = len(lengths) - 1 if returns else None
        if returns:
            lengths += lengths[-2::-1]
        source, span = step.source, 1
        like = resized(step.sink.tensor, step.dim, step.whole)
        for number, length in enumerate(lengths):
            sink = step.sink
            if number < len(lengths) - 1:
                sink = End(self._buffer("second" if number % 2 else "first", like))
            if number == turn:
                sink = replace(sink, traits=sink.traits | Trait.RETURNS)
            self.steps.append(replace(step, source=source, sink=sink, length=length, span=span))
            source, span = End(sink.tensor), length if number == turn else span * length

    def _fits(self, step: Step) -> bool:
        is_few = 2 * step.count < self._problem.multiprocessors
        if is_few and step.whole > _LONGEST_OF_FEW:
            return False
        return step.whole * (SECTOR if step.is_across else step.dtype.itemsize) <= self._room

    def _buffer(self, name: str, like: TensorInfo) -> TensorInfo:
        self._buffers.setdefault(name, 0)
        buffer = buffer_like(like, self._problem.scratch_slot(list(self._buffers).index(name)))
        self._buffers[name] = max(self._buffers[name], buffer.span_bytes)
        return buffer
