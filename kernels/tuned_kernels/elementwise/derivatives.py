"""Writing a formula's derivatives, each of which is C++ for one operand's gradient.

A derivative is an expression in `grad`, the result's gradient, and in the formula's operands. It
may call the functions of `derivatives.cuh` and `ranged.cuh`. Its factors are in an order that
overflows only if the gradient does. At a kink it takes the side that PyTorch takes.
"""

from __future__ import annotations

from typing import NamedTuple

SAME, ZERO = "grad", "T{}"
# The `gradient` of any op that has derivatives.
FROM_DERIVATIVES = "elementwise.from_derivatives"


class Derivative(NamedTuple):
    """C++ for one operand's gradient, and the slots of the operands that it `reads`."""

    code: str
    reads: frozenset[int]


def times(operand: str) -> str:
    return f"Ranged::mul(grad, conjugate({operand}))"


def chained(function: str, operands: str) -> str:
    """For a derivative that may be out of range where the gradient is not. See `ranged.cuh`."""
    return f"Ranged::chain(grad, Ranged::{function}{{}}, {operands})"
