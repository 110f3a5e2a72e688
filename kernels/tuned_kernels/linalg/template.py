"""What the declarations of all the ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tuned_kernels.linalg.problem import MEETING, MOST_RUNS, PANEL, RUN, LinalgProblem, Piece, Role
from tuned_kernels.linalg.relays import RELAYS
from tuned_kernels.linalg.variants import (
    Blocked,
    ByVendor,
    Registers,
    Shared,
    TriangularRegisters,
    Windowed,
)
from tuned_kernels.linalg.widening import WideningBlocked, WideningShared
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.backends.cuda.faults import awaited_fault
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Out, TensorInfo
from tuned_kernels.runtime.public import Namespace
from tuned_kernels.runtime.variant import Variant

operation = Namespace("linalg").operation
returns: Any = torch.return_types  # Its named tuples have no stubs.
CELL = Piece(torch.int64, 1)  # For `Crew::largest`.

# The kernels that have a form in registers, each with the lines of shared memory that it takes.
_LINES = {
    "cholesky": (0, 0),
    "eigh": (0, 1),
    "exponential": (1, 0),
    "lu": (1, 1),
    "qr": (1, 0),
    "svd": (2, 1),
    "triangular": (1, 0),
}


class LinalgOp(Op[LinalgProblem]):
    """An op of the file `kernel`.cu. A call that can fail waits, in order to raise its error."""

    def __init__(
        self,
        name: str,
        kernel: str,
        *,
        operands: Sequence[str] = ("A",),
        options: Sequence[str] = (),
        has_vendor: bool = False,
        widens: bool = False,
        has_windows: bool = False,
        special: Sequence[Variant[LinalgProblem]] = (),
    ) -> None:
        variants = list(special)
        if kernel in _LINES:
            registers = TriangularRegisters if kernel == "triangular" else Registers
            variants.append(registers(kernel, _LINES[kernel]))
        shared, blocked = (WideningShared, WideningBlocked) if widens else (Shared, Blocked)
        portable = Windowed(kernel) if has_windows else blocked(kernel)
        relay = RELAYS.get(kernel)
        variants += [*([relay] if relay else []), shared(kernel)]
        variants += [*([ByVendor(relay)] if has_vendor else []), portable]
        super().__init__(f"linalg.{name}", operands=operands, options=options, variants=variants)
        self.kernel = kernel

    def run(self, operands: tuple[Any, ...], options: tuple[Any, ...] = (), out: Out = None) -> Any:
        result = super().run(operands, options, out)
        awaited_fault.wait()
        return result


def vendor(
    function: Callable[..., Any], to: Destination, *inputs: TensorInfo
) -> Callable[..., Any] | None:
    """`function`, where it can read the inputs as they lie and may allocate its own results."""
    is_plain = all(not each.is_lazy and 0 < each.span == each.numel < 2**31 for each in inputs)
    return function if is_plain and to.out is None else None


def householder_pieces(dtype: torch.dtype, rows: int, count: int, widest: int) -> list[Piece]:
    """`HouseholderPieces`, for `count` reflectors that apply to at most `widest` columns."""
    panel = min(count, PANEL)
    runs = min(rows // RUN, MOST_RUNS)
    shapes = (rows, panel), (panel, panel), (panel, widest), (panel, PANEL * runs)
    return [Piece(dtype, count), *(Piece(dtype, *each, Role.BLOCKED_ONLY) for each in shapes)]


def jacobi_pieces(dtype: torch.dtype, n: int) -> list[Piece]:
    """`JacobiPieces`, for an n × n matrix."""
    side = min(n, MEETING)
    tile = Piece(dtype, side, side, Role.SHARED)
    turns = Piece(dtype, side, side * layout.ceil_div(n, MEETING))
    return [turns, Piece(torch.int32, 1), tile, tile]
