"""Discrete Fourier transforms, as `torch.fft`."""

from tuned_kernels.fft.shifts import fftshift, ifftshift
from tuned_kernels.fft.transforms import fft, fft2, ifft, ifft2, irfft, irfft2, rfft, rfft2

__all__ = [
    "fft",
    "fft2",
    "fftshift",
    "ifft",
    "ifft2",
    "ifftshift",
    "irfft",
    "irfft2",
    "rfft",
    "rfft2",
]
