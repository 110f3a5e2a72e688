"""Ops that move data without computing on it, and ops that make tensors from a few numbers."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.layout.copies import contiguous, copy_, fill_
from tuned_kernels.layout.creation import arange, eye, full, linspace
from tuned_kernels.layout.diagonals import diag, diagflat, tril, triu
from tuned_kernels.layout.encoding import one_hot
from tuned_kernels.layout.joining import cat, slice_scatter, stack
from tuned_kernels.layout.padding import pad
from tuned_kernels.layout.reordering import flip, roll, tile
from tuned_kernels.layout.repeating import repeat_interleave

__all__ = [
    "arange",
    "cat",
    "contiguous",
    "copy_",
    "diag",
    "diagflat",
    "eye",
    "fill_",
    "flip",
    "full",
    "linspace",
    "one_hot",
    "pad",
    "repeat_interleave",
    "roll",
    "slice_scatter",
    "stack",
    "tile",
    "tril",
    "triu",
]
