"""Discrete Fourier transforms, as `torch.fft`."""

# `make generate` adds the imports of new operations, and writes `__all__`.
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
