"""One launch of a transform, on rows that fit in a block. See `step.cuh`."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace
from enum import IntFlag, auto
from functools import cached_property

import torch

from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, padded_rank, pointer, u64
from tuned_kernels.runtime.layout import Dim, ceil_div, merge_neighbours
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.sources import instantiate


class Trait(IntFlag):
    """What a step does besides transforming, in the order it happens. See `step.cuh`."""

    NONE = 0
    READS_ACROSS = auto()  # Neighbouring threads read neighbouring rows.
    READS_REAL = auto()
    READS_ONES = auto()  # In place of memory.
    PADDED = auto()  # Past the source's end come zeros.
    MIRRORED = auto()  # The second half of the period is the first, backwards,
    HERMITIAN = auto()  # and conjugated.
    FOLDED = auto()  # Value j is joined with value period - j, to give real results in pairs.
    CHIRPED = auto()  # Value j is multiplied by exp(-iπj²/n).
    TWIDDLED = auto()  # Values are turned, to join the transforms of earlier steps.
    RETURNS = auto()  # The spectrum is conjugated, multiplied by the filter and transformed again.
    HALVED = auto()  # The signal is real, and only the first half of its spectrum is wanted.
    DECHIRPED = auto()  # Results are conjugated and chirped.
    UNFOLDED = auto()  # The spectrum of real values in pairs gives twice that of the values.
    CROPPED = auto()  # Results past the sink's end are dropped.
    WRITES_REAL = auto()
    WRITES_ACROSS = auto()


@dataclass(frozen=True)
class End:
    """A tensor that steps read or write, with what happens to its values on the way."""

    tensor: TensorInfo
    traits: Trait = Trait.NONE
    scale: float = 1.0
    conjugates: bool = False

    def times(self, factor: float) -> End:
        return replace(self, scale=self.scale * factor)

    @property
    def factors(self) -> tuple[float, float]:
        """For the real part and the imaginary one."""
        scale = -self.scale if self.tensor.neg else self.scale
        return scale, -scale if self.conjugates != self.tensor.conj else scale


@dataclass(frozen=True)
class Step:
    """Takes factor `length` of a transform of `whole` points, after factors that make `span`.

    A mirrored source repeats after `period`. A chirp is that of a transform of `chirp` points.
    A step that returns takes its factor as the last of one transform and the first of the next.
    """

    source: End
    sink: End
    dim: int
    whole: int
    length: int
    span: int = 1
    period: int = 1
    chirp: int = 1
    filter_slot: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.sink.tensor.dtype.to_complex()

    @property
    def count(self) -> int:
        return math.prod(dim.size for dim in self._rows)

    @property
    def makes_filter(self) -> bool:
        return self.chirp > 1 and self.filter_slot is None

    @property
    def returns(self) -> bool:
        return Trait.RETURNS in self.sink.traits

    @cached_property
    def traits(self) -> Trait:
        source, sink = self.source.tensor, self.sink.tensor
        reads, writes = self._distances(self._rows[0])
        read_gap, write_gap = self._gaps
        found = {
            Trait.READS_ACROSS: 0 < reads < read_gap * source.strides[self.dim],
            Trait.READS_REAL: not source.dtype.is_complex,
            Trait.PADDED: source.shape[self.dim] < self.whole,
            Trait.TWIDDLED: self.span > 1,
            Trait.CROPPED: sink.shape[self.dim] < self.whole,
            Trait.WRITES_REAL: not sink.dtype.is_complex,
            Trait.WRITES_ACROSS: 0 < writes < write_gap * sink.strides[self.dim],
        }
        own = Trait(sum(trait for trait, holds in found.items() if holds))
        return own | self.source.traits | self.sink.traits

    @property
    def is_across(self) -> bool:
        return bool(self.traits & (Trait.READS_ACROSS | Trait.WRITES_ACROSS))

    def argument(self, least_rank: int = 1) -> Argument:
        """`Step` in `step.cuh`."""
        indexer = Indexer.for_tensors(self.source.tensor, self.sink.tensor)
        real = dtypes.stored_ctype(self.dtype.to_real())
        rank = padded_rank(max(len(self._rows), least_rank))
        rows = [*self._rows, *[Dim(1, (0,) * 5)] * (rank - len(self._rows))]
        *columns, harmonics = zip(*(dim.strides for dim in rows), strict=True)

        def end(end: End, gap: int, starts: tuple[int, ...], origins: tuple[int, ...]) -> Argument:
            tensor, code = end.tensor, real[0]
            offsets = (*starts, *origins, tensor.strides[self.dim], gap, tensor.shape[self.dim])
            packed = struct.pack(2 * code, *end.factors)
            factors = Argument("", ((f"{len(packed)}s", packed),), len(packed) // 2)
            return compound(
                "", pointer("void", tensor.slot), *map(indexer.offset, offsets), factors
            )

        return compound(
            instantiate("Step", real, f"u{indexer.bits}", rank),
            indexer.shape([dim.size for dim in rows]),
            end(self.source, self._gaps[0], *columns[:2]),
            end(self.sink, self._gaps[1], *columns[2:]),
            *map(indexer.offset, (*harmonics, self.period)),
            *map(_fraction, (self.length, self.span * self.length, 2 * self.chirp)),
            _fraction(2 * self.period),
            u64(0) if self.filter_slot is None else pointer("void", self.filter_slot),
        )

    @property
    def _gaps(self) -> tuple[int, int]:
        """Between a row's neighbours, in the source's signal and in the sink's."""
        return self.whole // self.length, 1 if self.returns else self.span

    @cached_property
    def _rows(self) -> list[Dim]:
        """Strides lead to the source's signal, the origin in it, the sink's two, and a harmonic."""
        source, sink, span = self.source.tensor, self.sink.tensor, self.span
        dims = [
            Dim(size, (source.strides[dim], 0, sink.strides[dim], 0, 0))
            for dim, size in enumerate(sink.shape)
            if dim != self.dim
        ]
        dims.append(Dim(span, (0, 1, 0, self.length if self.returns else 1, 1)))
        dims.append(Dim(self._gaps[0] // span, (0, span, 0, span * self.length, 0)))
        dims.sort(key=lambda dim: [distance or math.inf for distance in self._distances(dim)])
        return merge_neighbours(dims) or [Dim(1, (0,) * 5)]

    def _distances(self, dim: Dim) -> tuple[int, int]:
        """How far a move along `dim` goes in the source's memory, and in the sink's."""
        source_start, source_origin, sink_start, sink_origin, _ = dim.strides
        return (
            source_start + source_origin * self.source.tensor.strides[self.dim],
            sink_start + sink_origin * self.sink.tensor.strides[self.dim],
        )


def _fraction(denominator: int) -> Argument:
    """`Fraction` in `roots.cuh`."""
    high, low = divmod(ceil_div(2**128, denominator) % 2**128, 2**64)
    return compound("Fraction", u64(high), u64(low))
