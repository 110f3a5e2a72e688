"""Raising `LinAlgError` for a matrix that a kernel could not factor. See `failures.cuh`.

The kernel writes to host memory, so the check costs a wait and no further launch or copy. A CUDA
graph cannot wait, so there a failure stops the stream, as a bad index does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from tuned_kernels.runtime.arguments import Argument, FaultRecordAddress, Field
from tuned_kernels.runtime.faults import fault_id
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
    """`Report` in `failures.cuh`, for the matrices of `tensor`. With no `explain`, none fails.

    A detail is the number of a row, or of one of so many `causes`.
    """

    op: str
    tensor: TensorInfo
    explain: Explain | None
    causes: int = 2

    @property
    def batch(self) -> tuple[int, ...]:
        return self.tensor.shape[:-2]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return dense_strides(self.batch)

    def silenced(self) -> Report:
        return replace(self, explain=None)

    def argument(self, strides: Sequence[int]) -> Argument:
        address: Field = ("Q", FaultRecordAddress(is_awaited=bool(self.explain)))
        kind = details = 0
        if self.explain:
            kind = _kind(self.op, self.tensor.name, self.explain, bool(self.batch))
            details = max(self.tensor.shape[-1], self.causes)
        return Argument("Report", (address, *(("q", each) for each in (kind, details, *strides))))

    def raise_unless(self, is_sound: torch.Tensor) -> None:
        """For a vendor variant, given whether each matrix is free of the first kind of failure."""
        assert self.explain
        if not is_sound.all():
            number = int(is_sound.flatten().logical_not().nonzero()[0]) if self.batch else None
            raise _error(self.op, self.tensor.name, number, self.explain(0))


def _error(op: str, name: str, number: int | None, cause: str) -> Exception:
    place = "" if number is None else f"(Batch element {number}): "
    return torch.linalg.LinAlgError(f"{op}: {place}{name} {cause}")  # type: ignore[attr-defined]


@cache
def _kind(op: str, name: str, explain: Explain, is_batched: bool) -> int:
    def describe(precedence: int, details: int) -> Exception:
        number, detail = divmod(~precedence, details)
        return _error(op, name, number if is_batched else None, explain(detail))

    return fault_id(describe)
