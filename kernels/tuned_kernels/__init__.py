"""CUDA kernels on torch tensors, dispatched from a tuning database.

import tuned_kernels as kernels

kernels.where(mask, x, 0.0)
print(kernels.explain(kernels.where, mask, x, 0.0))
"""

from tuned_kernels.elementwise import add, relu, where
from tuned_kernels.indexing import bincount, index_select, masked_select, nonzero
from tuned_kernels.layout import (
    arange,
    cat,
    contiguous,
    copy_,
    diag,
    diagflat,
    eye,
    fill_,
    flip,
    full,
    linspace,
    one_hot,
    pad,
    repeat_interleave,
    roll,
    slice_scatter,
    stack,
    tile,
    tril,
    triu,
)
from tuned_kernels.runtime.backend import synchronize
from tuned_kernels.runtime.errors import EmulationWarning, IndexOutOfRange, SetupError
from tuned_kernels.runtime.recording import record
from tuned_kernels.runtime.tracing import explain
from tuned_kernels.runtime.tunable import tunable

__all__ = [
    "EmulationWarning",
    "IndexOutOfRange",
    "SetupError",
    "add",
    "arange",
    "bincount",
    "cat",
    "contiguous",
    "copy_",
    "diag",
    "diagflat",
    "explain",
    "eye",
    "fill_",
    "flip",
    "full",
    "index_select",
    "linspace",
    "masked_select",
    "nonzero",
    "one_hot",
    "pad",
    "record",
    "relu",
    "repeat_interleave",
    "roll",
    "slice_scatter",
    "stack",
    "synchronize",
    "tile",
    "tril",
    "triu",
    "tunable",
    "where",
]
