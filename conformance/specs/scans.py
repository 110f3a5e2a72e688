"""Specs for ops that scan along a dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, Inputs, Judge, Verify, summed, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import SUM_VALUES, bad_dim, huge_by_rows
from conformance.values import Fill, Values
from tuned_kernels.runtime.dtypes import NUMBERS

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


def _cases(kinds: Sequence[Values]) -> Cases:
    def cases(draw: Draw) -> Arguments:
        shape, dim = shapes.shape_and_dim(draw)
        kind = draw.choice("values", kinds)
        input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
        if draw.extended and draw.dtype in _ASKED and draw.flag("another dtype", one_in=5):
            return call(input, dim, dtype=draw.choice("result dtype", _ASKED[draw.dtype]))
        return call(input, dim)

    return cases


def _after_cast(judge: Judge) -> Judge:
    """`dtype=` rounds the input first, and the exact answer is that of the rounded input."""

    def cast_first(inputs: Inputs) -> Verify:
        if dtype := inputs.kwargs.get("dtype"):
            input, dim = inputs.args
            inputs = Inputs(inputs.reference, (input.to(dtype), dim), inputs.kwargs)
        return judge(inputs)

    return cast_first


def _exclusive_cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    sums = input.cumsum(dim, dtype=dtype)
    shifted = torch.zeros_like(sums)
    if input.ndim:
        shifted.movedim(dim, 0)[1:] = sums.movedim(dim, 0)[:-1]
    return shifted


def near_one(fill: Fill) -> Tensor:
    """Of either sign, with a product that stays in range at any length. Integers are odd."""
    signs = 1 - 2 * fill.integers(0, 2)
    if not fill.is_inexact:
        return (2 * fill.integers(0, 4) + 1) * (signs if fill.dtype.is_signed else 1)
    return signs * (fill.gaussian() / math.sqrt(fill.width + 1)).exp()


def one_factor(fill: Fill) -> Tensor:
    """Ones but for one element in each row, so that the answer rests on that one alone."""
    return torch.where(fill.one_per_row(), fill.integers(0, 6), 1)


def one_special_factor(fill: Fill) -> Tensor:
    return torch.where(fill.one_per_row(), values.special(fill), near_one(fill))


def _product_allowance(answer: Answer, input: Tensor, dim: int, **options: Any) -> Tensor:
    """Each factor other than ±1 rounds once, and a complex one three times."""
    limits = answer.accumulator
    sizes = input.abs().double().clamp(max=limits.max).where(input.isfinite(), 1)
    roundings = ((input != 1) & (input != -1)).cumsum(dim) * (3 if input.is_complex() else 1)
    each = (limits.eps + torch.finfo(torch.float64).eps) / 2  # The reference rounds too.
    allowed = answer.ulp + (roundings.double() * each * answer.exact.abs()).nan_to_num(0.0, 0.0)
    # Any run of neighbours may be multiplied first. Once one can leave the range, orders differ.
    logs = sizes.log2().nan_to_num(0.0, 0.0, 0.0).cumsum(dim)
    reach = logs.cummax(dim).values.clamp(min=0) - logs.cummin(dim).values.clamp(max=0)
    return allowed.masked_fill(reach > -math.log2(limits.tiny) - 1, torch.inf)


def _huge_vector(fill: Values) -> Cases:
    """Bytes wrap round, so one that is dropped or repeated shows in all that follow."""

    def case(draw: Draw) -> Arguments:
        input = draw.tensor("input", (2**31 + 4099,), torch.uint8, fill, layout="contiguous")
        return call(input, 0, dtype=torch.uint8)

    return case


def _scan(name: str, reference: Callable[..., Tensor], judge: Judge, **fields: Any) -> None:
    built_in(
        name,
        reference=reference,
        dtypes=NUMBERS,
        judge=_after_cast(judge),
        out=True,
        light=True,
        **fields,
    )


_SUMMED = summed(lambda input, dim, **options: shapes.size_at(tuple(input.shape), dim))
_ERRORS = {
    "dim": bad_dim(),
    "bool result": Invalid(
        lambda draw: call(draw.tensor("input", (3, 4), lead=True), 1, dtype=torch.bool),
        NotImplementedError,
        names="dtype",
    ),
}

# Users' kernels are judged by this spec too, and PyTorch's own repeats only when asked to.
_scan(
    "cumsum",
    torch.cumsum,
    _SUMMED,
    cases=_cases(SUM_VALUES),
    repeats=False,
    errors={"dim": bad_dim()},
    huge={"rows": huge_by_rows(-1)},
)
_scan(
    "exclusive_cumsum",
    _exclusive_cumsum,
    _SUMMED,
    cases=_cases(SUM_VALUES),
    peer=lambda input, dim, **options: input.cumsum(dim, **options) - input,
    errors=_ERRORS,
    huge={"vector": _huge_vector(values.small_integers)},
)
_scan(
    "cumprod",
    torch.cumprod,
    within(_product_allowance, "1 ulp + n/2·eps·|result|, for n factors other than ±1"),
    cases=_cases((near_one, near_one, one_factor, one_special_factor, values.normal)),
    errors=_ERRORS,
    huge={"vector": _huge_vector(near_one)},
)
