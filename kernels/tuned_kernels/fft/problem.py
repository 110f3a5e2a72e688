"""A Fourier transform along some dimensions, as a chain of transforms along one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from tuned_kernels.fft.factors import is_large, largest_prime
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.operands import TensorInfo
from tuned_kernels.runtime.variant import Features, Problem

# Which side holds only the first half of a Hermitian spectrum. The other side is then real.
Half = Literal["neither", "source", "sink"]

# The largest primes that have a butterfly: in any kernel, in one for its length, and in cuFFT.
SMALL_PRIME, LARGE_PRIME, VENDOR_PRIME = 13, 31, 127


@dataclass(frozen=True)
class Transform:
    """Of `length` points along `dim`. The source is padded with zeros, and the sink is cropped.

    Outside `dim` the two have one shape. They may be the very same memory.
    """

    source: TensorInfo
    sink: TensorInfo
    dim: int
    length: int
    is_inverse: bool
    is_hermitian: bool = False  # The source is the first half of a spectrum.


def resized(tensor: TensorInfo, dim: int, size: int) -> TensorInfo:
    return replace(tensor, shape=(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))


def buffer_like(tensor: TensorInfo, slot: int) -> TensorInfo:
    """Dense complex scratch memory, with the tensor's shape and its order of dimensions."""
    order = sorted(range(len(tensor.shape)), key=tensor.strides.__getitem__)
    strides, dtype = dense_strides(tensor.shape, order), tensor.dtype.to_complex()
    return TensorInfo("scratch", slot, dtype, tensor.device, tensor.shape, strides)


@dataclass(frozen=True, kw_only=True)
class FourierProblem(Problem):
    """`lengths` are by dimension, and the last is the halved one. `by_torch` is the same call."""

    input: TensorInfo
    lengths: dict[int, int]
    half: Half
    is_inverse: bool
    scale: float
    by_torch: Callable[[Tensor], Tensor]

    @property
    def points(self) -> int:
        """The number of values in all of the full spectra."""
        return math.prod(self.lengths.get(dim, n) for dim, n in enumerate(self.output.shape))

    @property
    def rows(self) -> int:
        """The number of transforms along the longest dimension."""
        return self.points // max(self.lengths.values())

    @property
    def is_large(self) -> bool:
        return is_large(max(self.lengths.values()), self.points)

    @cached_property
    def largest_prime(self) -> int:
        return max(map(largest_prime, self.lengths.values()))

    @property
    def is_binary(self) -> bool:
        return self.largest_prime <= 2

    @property
    def is_single(self) -> bool:
        return self.output.dtype.to_real().itemsize == 4

    def transforms(self) -> list[Transform]:
        """In order. All but the first work in place, unless a real output has no room for that."""
        dims, source, work = list(self.lengths), self.input, self.output
        halved = dims[-1] if self.half == "source" else None
        for dim, length in self.lengths.items():
            used = length // 2 + 1 if dim == halved else length
            source = resized(source, dim, min(source.shape[dim], used))
        if halved is None:
            dims.reverse()
        else:
            work = buffer_like(resized(work, halved, source.shape[halved]), self.scratch_slot(0))

        chain = []
        for dim in dims:
            is_last, length = dim == dims[-1], self.lengths[dim]
            shape = resized(source, dim, self.output.shape[dim]).shape
            sink = self.output if is_last else replace(work, shape=shape)
            chain.append(Transform(source, sink, dim, length, self.is_inverse, dim == halved))
            source = sink
        return chain

    def features(self) -> Features:
        lengths, limits = self.lengths.values(), (2, SMALL_PRIME, LARGE_PRIME, VENDOR_PRIME)
        traits = {
            "half": self.half,
            "dims": len(lengths),
            "dense": any(self.input.strides[dim] == 1 for dim in self.lengths),
            "primes": sum(self.largest_prime > each for each in limits),
        }
        sizes = {"length": max(lengths), "rows": self.rows}
        return Features("fft/2", [self.input.dtype], traits, sizes)
