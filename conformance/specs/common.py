"""What the specs of several families share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Inputs, Judge, Verify
from conformance.comparison import bits
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import DEVICE, Arguments, Recipe, call
from conformance.spec import Cases, Invalid
from conformance.values import Values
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
# For statistics of a row: no spread, a mean that swamps it, and squares that overflow halves.
ROW_VALUES = (
    *(values.normal, values.ones, values.spike, values.large, values.off_centre),
    *(values.some_nan, values.some_infinite),
)
# For our own ops only: a step on the way leaves the dtype's range, where the answer need not.
RANGE_VALUES = (values.near_top, values.near_bottom, values.at_any_scale, values.widely_spread)
# For each dtype of an input, the results that are asked for: wider, narrower and of another kind.
_ASKED = {
    torch.float32: (torch.float64, torch.bfloat16, torch.complex64),
    torch.float16: (torch.float32,),
    torch.bfloat16: (torch.float32,),
    torch.int64: (torch.int16, torch.float32),
    torch.int32: (torch.int32,),
    torch.uint8: (torch.uint8,),
    torch.bool: (torch.int32,),
}


def some_values(
    draw: Draw, kinds: Sequence[Values], ours: Sequence[Values] = RANGE_VALUES
) -> Values:
    """One of `kinds`, or for our own kernels one of those and `ours`."""
    return draw.choice("values", (*kinds, *ours) if draw.extended else kinds)


def another_dtype(draw: Draw, among: Collection[torch.dtype] = NUMBERS) -> dict[str, torch.dtype]:
    """Now and then a `dtype=`, for our own kernels."""
    asked = [each for each in _ASKED.get(draw.dtype, ()) if each in among]
    if draw.extended and asked and draw.flag("another dtype", one_in=5):
        return {"dtype": draw.choice("result dtype", asked)}
    return {}


def after_cast(judge: Judge) -> Judge:
    """`dtype=` rounds the input first, and the exact answer is that of the rounded input."""

    def cast_first(inputs: Inputs) -> Verify:
        if dtype := inputs.kwargs.get("dtype"):
            input, *rest = inputs.args
            inputs = replace(inputs, args=(input.to(dtype), *rest))
        return judge(inputs)

    return cast_first


def by_bits(move: Callable[..., Tensor], *operands: Any) -> Tensor:
    """`move(*operands)`, through integers for the dtypes that PyTorch can hardly compute in."""
    dtype = getattr(operands[0], "dtype", None)
    if dtype not in (*FLOAT8, *WIDE_UNSIGNED):
        return move(*operands)
    return move(*map(bits, operands)).view(dtype)


def dense(draw: Draw, dtype: torch.dtype | None = None, /, **shapes: Shape) -> list[Recipe]:
    """Contiguous tensors, by name."""
    return [draw.tensor(name, shape, dtype, layout="contiguous") for name, shape in shapes.items()]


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


def refused(
    *args: Any, names: str, raises: type[Exception] = RuntimeError, **kwargs: Any
) -> Invalid:
    """A call of an op that takes no tensor, and so is told its device."""
    return Invalid(lambda draw: call(*args, **kwargs, device=DEVICE), raises, names=names)


EMPTY_DIM = Invalid(
    lambda draw: call(draw.tensor("input", (3, 0), lead=True), 1), IndexError, names="dim"
)
