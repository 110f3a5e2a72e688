"""The op behind every transform: it validates a call as `torch.fft` does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import cast
from tuned_kernels.fft.problem import FourierProblem, Half
from tuned_kernels.fft.variants import ByCufft, Staged, Unrolled
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.layout import dense_strides, lie_alike
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    TensorInfo,
    check_dtype,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import integer, integers

_REALS = (torch.float32, torch.float64)
_PROMOTED = frozenset((*dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED, torch.bool))
# The power of the number of points that divides a forward transform. An inverse gets the rest.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


class Fourier(Op[FourierProblem]):
    """`lengths` is what the caller calls the lengths: "n" for one, or "s" for several."""

    def __init__(
        self, name: str, lengths: str, *, half: Half = "neither", is_inverse: bool = False
    ) -> None:
        # At some lengths cuFFT does not ignore the imaginary parts that a real signal cannot have.
        variants = Unrolled(), *([ByCufft()] if half != "source" else []), Staged()
        options = (lengths, "dim", "norm")
        super().__init__(f"fft.{name}", operands=("input",), options=options, variants=variants)
        self._half, self._is_inverse, self._by_torch = half, is_inverse, getattr(torch.fft, name)

    def along_one(self, input: Tensor, n: Any, dim: Any, norm: Any, out: Tensor | None) -> Tensor:
        n = n if n is None else integer(self.name, "n", n)
        return self.run((_promoted(input),), (n, dim, norm), out)

    def along_many(self, input: Tensor, s: Any, dim: Any, norm: Any, out: Tensor | None) -> Tensor:
        s = s if s is None else integers(self.name, "s", s)
        return self.run((_promoted(input),), (s, integers(self.name, "dim", dim), norm), out)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> FourierProblem:
        input, half = require_tensor(self.name, *operands), self._half
        if half == "sink" and input.dtype.is_complex:
            raise RuntimeError(
                f"{self.name}: input is {dtypes.name(input.dtype)}, and must be real"
            )
        taken = _REALS if half == "sink" else (*_REALS, *dtypes.COMPLEX)
        check_dtype(self.name, input, taken, NotImplementedError)
        lengths = self._lengths(input, *options[:2])
        scale = math.prod(lengths.values()) ** -self._power(options[2])

        shape = [lengths.get(dim, size) for dim, size in enumerate(input.shape)]
        *_, last = lengths
        if half == "sink":
            shape[last] = shape[last] // 2 + 1
        # Innermost come the halved dimension, then the other transformed ones, then the batch.
        tiers = {**dict.fromkeys(lengths, 1), last: int(half == "neither")}
        order = sorted(range(len(shape)), key=lambda d: (tiers.get(d, 2), input.strides[d], -d))
        dtype = input.dtype.to_real() if half == "source" else input.dtype.to_complex()
        to.require_dtype(dtype)
        output = to.describe(shape, dense_strides(shape, order), dtype, input.device)
        is_alike = half == "neither" and lie_alike(input, output)
        return FourierProblem(
            output=output,
            in_place=frozenset([input.slot] if is_alike else []),
            input=input,
            lengths=lengths,
            half=half,
            is_inverse=self._is_inverse,
            scale=scale,
            by_torch=lambda tensor: self._by_torch(tensor, *options),
        )

    def _lengths(self, input: TensorInfo, given: Any, dims: Any) -> dict[int, int]:
        """The number of points along each transformed dimension, in the caller's order."""
        name = self.options[0]
        if not input.shape:
            raise IndexError(f"{self.name}: input is 0-d, and has no dim {dims}")
        if name == "n":
            dims, asked = [dims], [given]
        else:
            asked = [None] * len(dims) if given is None else [None if n == -1 else n for n in given]
        wrapped = [wrap_dim(self.name, dim, input) for dim in dims]
        if not wrapped or len(set(wrapped)) < len(wrapped):
            raise RuntimeError(
                f"{self.name}: dim {list(dims)} must name at least one dimension, and none twice"
            )
        if len(asked) != len(dims):
            raise RuntimeError(
                f"{self.name}: s {list(given)} must have one entry for each of dim {list(dims)}"
            )
        lengths = {}
        for dim, length in zip(wrapped, asked, strict=True):
            size, is_halved = input.shape[dim], self._half == "source" and dim == wrapped[-1]
            lengths[dim] = (2 * (size - 1) if is_halved else size) if length is None else length
            if lengths[dim] < 1:
                cause = f"input of shape {list(input.shape)}" if length is None else name
                raise RuntimeError(
                    f"{self.name}: {cause} gives {lengths[dim]} points along dim {dim}, and a "
                    "transform needs at least 1"
                )
        return lengths

    def _power(self, norm: Any) -> float:
        if not isinstance(norm, str | None):
            raise TypeError(f"{self.name}: norm must be a string, not {type(norm).__name__}")
        if norm not in _NORMS:
            raise RuntimeError(
                f"{self.name}: norm is {norm!r}, and must be 'backward', 'ortho' or 'forward'"
            )
        return 1 - _NORMS[norm] if self._is_inverse else _NORMS[norm]


def _promoted(input: Tensor) -> Tensor:
    is_integral = isinstance(input, Tensor) and input.dtype in _PROMOTED
    return cast(input, torch.get_default_dtype()) if is_integral else input
