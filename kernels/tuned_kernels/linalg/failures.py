"""Raising `LinAlgError` for a matrix that a kernel could not factor. See `failures.cuh`.

The kernel writes to host memory, so the check costs a wait and no further launch or copy. Each
thread has a record of its own, so that an error is raised by the call that met it. A CUDA graph
cannot wait: its kernels use the device's record, and their errors are raised as bad indices are.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tuned_kernels.runtime.arguments import (
    Argument,
    Computed,
    FaultRecordAddress,
    Field,
    slot_value,
)
from tuned_kernels.runtime.backend import Backend, backend_for
from tuned_kernels.runtime.faults import FaultRecord, fault_id
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.operands import TensorInfo

# Says what is wrong with a matrix, given the detail that the kernel reported.
Explain = Callable[[int], str]


def singular(pivot: int) -> str:
    return f"is singular: pivot {pivot + 1} of its elimination is zero"


def zero_on_diagonal(row: int) -> str:
    return "is singular: its diagonal holds a zero"


def indefinite(pivot: int) -> str:
    return f"is not positive-definite: its leading minor of order {pivot + 1} is not positive"


def unconverged(cause: int) -> str:
    reasons = ("it contains non-finite values", "its sweeps ran out")
    return f"made the iteration fail to converge: {reasons[cause]}"


@dataclass(frozen=True)
class Report:
    """`Report` in `failures.cuh`, for the matrices of `tensor`. With no `explain`, none fails."""

    op: str
    tensor: TensorInfo
    explain: Explain | None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.tensor.shape[:-2]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return dense_strides(self.batch)

    def argument(self, strides: Sequence[int]) -> Argument:
        address: Field = ("Q", FaultRecordAddress)
        kind = details = 0
        if self.explain:
            kind = _kind(self.op, self.tensor.name, self.explain, bool(self.batch))
            details = max(self.tensor.shape[-1], 2)
            if self.tensor.device.type == "cuda":
                choose = partial(_record_for_launch, backend_for(self.tensor.device))
                address = ("Q", Computed.by(choose, slot_value(self.tensor.slot)))
        return Argument("Report", (address, *(("q", each) for each in (kind, details, *strides))))


@cache
def _kind(op: str, name: str, explain: Explain, is_batched: bool) -> int:
    def describe(precedence: int, details: int) -> Exception:
        number, detail = divmod(~precedence, details)
        place = f"(Batch element {number}): " * is_batched
        return torch.linalg.LinAlgError(f"{op}: {place}{name} {explain(detail)}")  # type: ignore[attr-defined]

    return fault_id(describe)


class _Thread(threading.local):
    memory: torch.Tensor | None = None
    record: FaultRecord
    awaited: int | None = None  # The GPU whose kernel may yet write to the record.


_thread = _Thread()


def _record_for_launch(backend: Backend, _: object) -> int:
    if torch.cuda.is_current_stream_capturing():
        return ctypes.addressof(backend.faults)
    if _thread.memory is None:
        with _disable_current_modes():
            size = ctypes.sizeof(FaultRecord)
            _thread.memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        _thread.record = FaultRecord.from_address(_thread.memory.data_ptr())
    _thread.awaited = backend.device.index
    return ctypes.addressof(_thread.record)


def raise_failure() -> None:
    """Waits for this thread's last launch, if that can fail, and raises what it reported."""
    if (gpu := _thread.awaited) is not None:
        _thread.awaited = None
        torch.accelerator.current_stream(gpu).synchronize()
        if _thread.record.ready:
            raise _thread.record.take()
