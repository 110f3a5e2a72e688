"""What the specs of several families share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from conformance import values
from conformance.draw import Draw
from conformance.memory import bits
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Cases, Invalid
from tuned_kernels.runtime.dtypes import FLOAT8, NUMBERS, WIDE_UNSIGNED

EVERY_DTYPE = (*NUMBERS, *FLOAT8, *WIDE_UNSIGNED)

# With its width, a matrix of a little over 2^31 elements.
HUGE_ROWS, _HUGE_WIDTH = 2**19 + 16, 4096

# For ops that add: exact answers, half-precision traps, and values that must propagate.
SUM_VALUES = (
    *(values.normal, values.small_integers, values.ones, values.spike, values.large),
    *(values.off_centre, values.some_nan, values.some_infinite),
)
# For ops that compare: ties, a lone winner, and values that break an ordering.
ORDER_VALUES = (
    *(values.normal, values.small_integers, values.ones, values.spike, values.special),
    *(values.off_centre, values.some_nan, values.masked),
)


def by_bits(move: Callable[..., Tensor], *operands: Any) -> Tensor:
    """`move(*operands)`, through integers for the dtypes that PyTorch can hardly compute in."""
    dtype = getattr(operands[0], "dtype", None)
    if dtype not in (*FLOAT8, *WIDE_UNSIGNED):
        return move(*operands)
    return move(*map(bits, operands)).view(dtype)


def huge_matrix(draw: Draw, name: str, layout: str = "contiguous") -> Recipe:
    """More than 2^31 elements, of the narrowest dtype that the kernel takes."""
    dtype = min(draw.dtypes, key=lambda each: (each.itemsize, not each.is_signed))
    return draw.tensor(name, (HUGE_ROWS, _HUGE_WIDTH), dtype, layout=layout)


def huge_by_rows(*args: Any, layout: str = "contiguous") -> Cases:
    """A huge matrix and then `args`, for an op that keeps the rows apart."""

    def cases(draw: Draw) -> Arguments:
        input = huge_matrix(draw, "input", layout)
        return Arguments((input, *args), split=(input,))

    return cases


def bad_dim(*before: Any, after: Callable[[Draw], tuple[Any, ...]] = lambda draw: ()) -> Invalid:
    """Dimension 2 of a matrix, as the argument that follows the input and any `before`."""
    return Invalid(
        lambda draw: call(draw.tensor("input", (3, 4), lead=True), *before, 2, *after(draw)),
        IndexError,
        names="dim",
        mentions="2",
    )
