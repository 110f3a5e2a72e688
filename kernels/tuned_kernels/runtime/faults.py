"""Faults that kernels record in host memory, such as bad indices (see `include/bounds.cuh`)."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from tuned_kernels.runtime.errors import IndexOutOfRange

# Makes the error for a record's `index` and `size`.
Describe = Callable[[int, int], Exception]

_kinds: list[Describe] = []


def fault_id(describe: Describe) -> int:
    """The number by which a kernel names a new kind of fault."""
    _kinds.append(describe)
    return _kinds.index(describe)


@cache
def op_id(name: str) -> int:
    """The number by which a kernel names its op in the fault of a bad index."""
    return fault_id(
        lambda index, size: IndexOutOfRange(
            f"{name}: index {index} is out of range for a dimension of size {size}"
        )
    )


class FaultRecord(ctypes.Structure):
    _fields_ = (
        ("claimed", ctypes.c_uint32),
        ("ready", ctypes.c_uint32),
        ("op", ctypes.c_int64),
        ("index", ctypes.c_int64),
        ("size", ctypes.c_int64),
    )

    index: int

    def take(self) -> Exception:
        """The recorded fault. Frees the record for the next one."""
        error = _kinds[self.op](self.index, self.size)
        self.index = 0
        self.ready = 0
        self.claimed = 0
        return error
