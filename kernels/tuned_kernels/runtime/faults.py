"""Bad indices, which kernels record in host memory (see `include/bounds.cuh`)."""

from __future__ import annotations

import ctypes

from tuned_kernels.runtime.errors import IndexOutOfRange

_op_names: list[str] = []


def op_id(name: str) -> int:
    """The number by which a kernel names its op in a fault."""
    if name not in _op_names:
        _op_names.append(name)
    return _op_names.index(name)


class FaultRecord(ctypes.Structure):
    _fields_ = (
        ("claimed", ctypes.c_uint32),
        ("ready", ctypes.c_uint32),
        ("op", ctypes.c_int64),
        ("index", ctypes.c_int64),
        ("size", ctypes.c_int64),
    )

    def take(self) -> IndexOutOfRange:
        """The recorded fault. Frees the record for the next one."""
        error = IndexOutOfRange(
            f"{_op_names[self.op]}: index {self.index} is out of range for a dimension of size "
            f"{self.size}"
        )
        self.ready = 0
        self.claimed = 0
        return error
