"""The transforms, along one dimension and along two."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tuned_kernels.fft.template import Fourier
from tuned_kernels.runtime.public import Namespace

operation = Namespace("fft").operation

_fft = Fourier("fft", "n")
_ifft = Fourier("ifft", "n", is_inverse=True)
_rfft = Fourier("rfft", "n", half="sink")
_irfft = Fourier("irfft", "n", half="source", is_inverse=True)
_fft2 = Fourier("fft2", "s")
_ifft2 = Fourier("ifft2", "s", is_inverse=True)
_rfft2 = Fourier("rfft2", "s", half="sink")
_irfft2 = Fourier("irfft2", "s", half="source", is_inverse=True)


@operation(gradient="fourier.FFT")
def fft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The discrete Fourier transform of `n` points along `dim`, as `torch.fft.fft`."""
    return _fft.along_one(input, n, dim, norm, out)


@operation(gradient="fourier.IFFT")
def ifft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `fft`, as `torch.fft.ifft`."""
    return _ifft.along_one(input, n, dim, norm, out)


@operation(gradient="fourier.RFFT")
def rfft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The first `n // 2 + 1` frequencies of a real signal, as `torch.fft.rfft`."""
    return _rfft.along_one(input, n, dim, norm, out)


@operation(gradient="fourier.IRFFT")
def irfft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `rfft`, as `torch.fft.irfft`. An odd `n` must be given."""
    return _irfft.along_one(input, n, dim, norm, out)


@operation(gradient="fourier.FFT2")
def fft2(
    input: Tensor,
    s: Sequence[int] | None = None,
    dim: Sequence[int] = (-2, -1),
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`fft` along each of `dim`, with the lengths in `s`, as `torch.fft.fft2`."""
    return _fft2.along_many(input, s, dim, norm, out)


@operation(gradient="fourier.IFFT2")
def ifft2(
    input: Tensor,
    s: Sequence[int] | None = None,
    dim: Sequence[int] = (-2, -1),
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `fft2`, as `torch.fft.ifft2`."""
    return _ifft2.along_many(input, s, dim, norm, out)


@operation(gradient="fourier.RFFT2")
def rfft2(
    input: Tensor,
    s: Sequence[int] | None = None,
    dim: Sequence[int] = (-2, -1),
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`rfft` along the last of `dim` and `fft` along the rest, as `torch.fft.rfft2`."""
    return _rfft2.along_many(input, s, dim, norm, out)


@operation(gradient="fourier.IRFFT2")
def irfft2(
    input: Tensor,
    s: Sequence[int] | None = None,
    dim: Sequence[int] = (-2, -1),
    norm: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `rfft2`, as `torch.fft.irfft2`."""
    return _irfft2.along_many(input, s, dim, norm, out)
