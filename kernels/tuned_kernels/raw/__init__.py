"""A user's own CUDA source, on a GPU or on the emulator."""

from tuned_kernels.raw.extension import load_inline
from tuned_kernels.raw.kernel import RawKernel

__all__ = ["RawKernel", "load_inline"]
