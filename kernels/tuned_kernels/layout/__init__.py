"""Ops that move data without computing on it, and ops that make tensors from a few numbers."""

from tuned_kernels.layout.copies import contiguous, copy_, fill_

__all__ = ["contiguous", "copy_", "fill_"]
