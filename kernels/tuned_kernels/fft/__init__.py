"""Discrete Fourier transforms, as `torch.fft`."""
