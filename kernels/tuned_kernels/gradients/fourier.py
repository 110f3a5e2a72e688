"""Gradients of the Fourier transforms. Each is linear, and its adjoint runs the other way."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from tuned_kernels import fft
from tuned_kernels.elementwise import mul
from tuned_kernels.layout import full, pad
from tuned_kernels.runtime.gradient import Gradient, by_operand

Shape = Sequence[int]
_OTHER_END = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(grad: Tensor, shape: Shape) -> Tensor:
    """Undoes the padding and the cropping of an input."""
    grad = grad[tuple(slice(size) for size in shape)]
    missing = [size - own for size, own in zip(shape, grad.shape, strict=True)]
    return pad(grad, [n for each in missing[::-1] for n in (0, each)]) if any(missing) else grad


def _of_fft(grad: Tensor, shape: Shape, length: int | None, dims: Shape, norm: str) -> Tensor:
    return fft.ifft2(grad, None, dims, norm)


def _of_ifft(grad: Tensor, shape: Shape, length: int | None, dims: Shape, norm: str) -> Tensor:
    return fft.fft2(grad, None, dims, norm)


def _of_rfft(grad: Tensor, shape: Shape, length: int | None, dims: Shape, norm: str) -> Tensor:
    """The frequencies that were left out have no gradient."""
    length = shape[dims[-1]] if length in (None, -1) else length
    assert length
    return fft.ifft2(grad, [*(grad.shape[dim] for dim in dims[:-1]), length], dims, norm)


def _of_irfft(grad: Tensor, shape: Shape, length: int | None, dims: Shape, norm: str) -> Tensor:
    """A frequency that has a mirror image stands for both."""
    half, dim = fft.rfft2(grad, None, dims, norm), dims[-1] % grad.ndim
    mirrored = grad.shape[dim] - half.shape[dim]
    twos = full([mirrored], 2, dtype=grad.dtype, device=grad.device)
    counts = pad(twos, [1, half.shape[dim] - mirrored - 1], value=1)
    return mul(half, counts.view(-1, *[1] * (grad.ndim - dim - 1)))


def _rules(adjoint: Callable[..., Tensor]) -> tuple[Gradient, Gradient]:
    """Along one dimension, and along several."""

    def along_one(grad: Tensor, input_shape: Shape, n: int | None, dim: int, norm: str) -> Tensor:
        return along_many(grad, input_shape, [n], [dim], norm)

    def along_many(
        grad: Tensor, input_shape: Shape, s: Sequence[int | None] | None, dim: Shape, norm: str
    ) -> Tensor:
        found = adjoint(grad, input_shape, s[-1] if s else None, dim, _OTHER_END[norm])
        return _resized(found, input_shape)

    return by_operand(input=along_one), by_operand(input=along_many)


FFT, FFT2 = _rules(_of_fft)
IFFT, IFFT2 = _rules(_of_ifft)
RFFT, RFFT2 = _rules(_of_rfft)
IRFFT, IRFFT2 = _rules(_of_irfft)
FFTSHIFT = by_operand(input=lambda grad, dim: fft.ifftshift(grad, dim))
IFFTSHIFT = by_operand(input=lambda grad, dim: fft.fftshift(grad, dim))
