"""CUDA kernels on torch tensors, dispatched from a tuning database.

import tuned_kernels as kernels

kernels.where(mask, x, 0.0)
print(kernels.explain(kernels.where, mask, x, 0.0))
"""

from tuned_kernels.elementwise import add, relu, where
from tuned_kernels.indexing import bincount, index_select, masked_select, nonzero
from tuned_kernels.layout import contiguous, copy_, fill_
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
    "bincount",
    "contiguous",
    "copy_",
    "explain",
    "fill_",
    "index_select",
    "masked_select",
    "nonzero",
    "record",
    "relu",
    "synchronize",
    "tunable",
    "where",
]
