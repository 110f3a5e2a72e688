"""Specs for ops that scan along a dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, Judge, ours_against, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import (
    RANGE_VALUES,
    SUM_VALUES,
    after_cast,
    another_dtype,
    bad_dim,
    huge_by_rows,
    some_values,
)
from conformance.specs.factors import (
    FAR_PRODUCT_VALUES,
    PRODUCT_RULE,
    PRODUCT_VALUES,
    cumprod_in_range,
    exponents,
    near_one,
    product_error,
    roundings,
)
from conformance.specs.ranges import summed_in_range
from conformance.values import Values
from tuned_kernels.runtime.dtypes import NUMBERS


def _cases(kinds: Sequence[Values], ours: Sequence[Values] = RANGE_VALUES) -> Cases:
    def cases(draw: Draw) -> Arguments:
        shape, dim = shapes.shape_and_dim(draw)
        kind = some_values(draw, kinds, ours)
        input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
        return call(input, dim, **another_dtype(draw))

    return cases


def _exclusive_cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    sums = input.cumsum(dim, dtype=dtype)
    shifted = torch.zeros_like(sums)
    if input.ndim:
        shifted.movedim(dim, 0)[1:] = sums.movedim(dim, 0)[:-1]
    return shifted


def _product_allowance(answer: Answer, input: Tensor, dim: int, **options: Any) -> Tensor:
    limits = answer.accumulator
    allowed = product_error(answer, roundings(input).cumsum(dim))
    if answer.inputs.strict:
        return allowed
    # Any run of neighbours may be multiplied first. Once one can leave the range, orders differ.
    logs = exponents(input, limits).cumsum(dim)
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
        judge=after_cast(judge),
        out=True,
        light=True,
        **fields,
    )


_SUMMED = summed_in_range(lambda input, dim, **options: shapes.size_at(tuple(input.shape), dim))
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
    baseline=lambda input, dim, **options: input.cumsum(dim, **options) - input,
    errors=_ERRORS,
    huge={"vector": _huge_vector(values.small_integers)},
)
_scan(
    "cumprod",
    torch.cumprod,
    ours_against(cumprod_in_range, within(_product_allowance, PRODUCT_RULE)),
    cases=_cases(PRODUCT_VALUES, FAR_PRODUCT_VALUES),
    # Products that leave the range of a double and return are beyond autograd's reference.
    gradient_cases=_cases(PRODUCT_VALUES, ()),
    errors=_ERRORS,
    huge={"vector": _huge_vector(near_one)},
)
