"""Specs for the reductions that add, multiply or test."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import (
    Answer,
    drift,
    growth,
    holds_integers,
    open_on_overflow,
    ours_against,
    within,
)
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, StrictGradient, built_in
from conformance.specs.common import (
    RANGE_VALUES,
    SUM_VALUES,
    after_cast,
    another_dtype,
    huge_by_rows,
    some_values,
)
from conformance.specs.factors import (
    FAR_PRODUCT_VALUES,
    PRODUCT_RULE,
    PRODUCT_VALUES,
    cumprod_in_range,
    exponents,
    one_special_factor,
    product_error,
    roundings,
    running_product,
)
from conformance.specs.ranges import linear_in_first, summed_in_range, times_two_to
from conformance.specs.reduce.common import (
    Dims,
    as_results,
    as_rows,
    bad_dtype,
    over_dims,
    reduction,
)
from conformance.values import Fill
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS, NUMBERS, REALS

_INEXACT = (*FLOATS, *COMPLEX)

reduction(
    "sum",
    {
        "repeated dim": Invalid(
            lambda draw: call(draw.tensor("input", (3, 4), lead=True), (1, -1)),
            RuntimeError,
            names="dim",
        )
    },
    reference=torch.sum,
    cases=over_dims(SUM_VALUES, another_dtype, ours=RANGE_VALUES),
    dtypes=NUMBERS,
    judge=after_cast(summed_in_range(lambda *args, **kwargs: as_rows(*args, **kwargs).shape[1])),
    light=False,
    huge={"rows": huge_by_rows(-1)},
)


def _mean_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    rows, limits = as_rows(*args, **kwargs), answer.accumulator
    count, total = rows.shape[1], rows.abs().sum(1).reshape(answer.exact.shape)
    epsilons = growth(count) * total / count + drift(count) * answer.exact.abs()
    if holds_integers(rows):
        epsilons = epsilons.masked_fill(total <= 2 / limits.eps, 0)
    allowed = 2 * answer.ulp + (limits.eps * epsilons).nan_to_num(0.0, 0.0)
    return open_on_overflow(allowed, total, limits)


reduction(
    "mean",
    {"integers": bad_dtype(torch.int64)},
    reference=torch.mean,
    cases=over_dims(SUM_VALUES, lambda draw: another_dtype(draw, _INEXACT), ours=RANGE_VALUES),
    dtypes=_INEXACT,
    judge=after_cast(linear_in_first(_mean_allowance, "2 ulp + the bound of the sum, over n")),
)


def _prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return as_results(as_rows(input, dim).prod(1, dtype=dtype), input, dim, keepdim)


class _RowProducts(torch.autograd.Function):
    """Of doubles. A factor's gradient is the product of those before it and those after it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return cumprod_in_range(rows, 1)[:, -1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        rows, first = ctx.saved_tensors[0].conj(), grad[:, None]
        before = running_product(torch.cat([first, rows[:, :-1]], 1), 1)
        after = running_product(torch.cat([torch.ones_like(first), rows[:, 1:].flip(1)], 1), 1)
        return times_two_to(before[0] * after[0].flip(1), before[1] + after[1].flip(1))


def _prod_in_range(
    input: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if input.dtype not in (torch.float64, torch.complex128) or not input.numel():
        return _prod(input, dim, keepdim, **options)
    products = _RowProducts.apply(as_rows(input, dim))  # type: ignore[no-untyped-call]
    return as_results(products, input, dim, keepdim)


def _prod_cases(draw: Draw) -> Arguments:
    arguments = over_dims(PRODUCT_VALUES, another_dtype, ours=FAR_PRODUCT_VALUES)(draw)
    input, *dims = arguments.args
    if dims and isinstance(dims[0], tuple) and not draw.extended:
        return call(input, dims[0][0], **arguments.kwargs)
    return arguments


def _prod_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    rows, limits, shape = as_rows(*args, **kwargs), answer.accumulator, answer.exact.shape
    allowed = product_error(answer, roundings(rows).sum(1).reshape(shape))
    if answer.inputs.strict:
        return allowed
    # Any factors may be multiplied first. Once those can leave the range, orders differ.
    logs = exponents(rows, limits)
    reach = torch.maximum(logs.clamp(min=0).sum(1), -logs.clamp(max=0).sum(1)).reshape(shape)
    return allowed.masked_fill(reach > -math.log2(limits.tiny) - 1, torch.inf)


reduction(
    "prod",
    reference=_prod,
    cases=_prod_cases,
    dtypes=NUMBERS,
    judge=after_cast(ours_against(_prod_in_range, within(_prod_allowance, PRODUCT_RULE))),
    strict_gradient=StrictGradient((*FAR_PRODUCT_VALUES, one_special_factor), _prod_in_range),
    baseline=torch.prod,
)


def _dot_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw, (1,)), some_values(draw, SUM_VALUES)
    input = draw.tensor("input", shape, values=kind, lead=True)
    is_whole = kind in (values.small_integers, values.ones, values.spike)
    return call(input, draw.tensor("tensor", shape, values=kind if is_whole else values.normal))


def _dot(input: Tensor, tensor: Tensor) -> Tensor:
    """BLAS skips a zero factor, and so loses the NaN that it makes with an infinity."""
    return (input * tensor).sum(dtype=input.dtype)


def _huge_vectors(draw: Draw) -> Arguments:
    """Bytes wrap round, so a term that is dropped or repeated shows."""
    shape = (2**31 + 4099,)
    return call(
        *(
            draw.tensor(name, shape, torch.uint8, layout="contiguous")
            for name in ("input", "tensor")
        )
    )


built_in(
    "dot",
    reference=_dot,
    cases=_dot_cases,
    dtypes=(*REALS, *COMPLEX),
    judge=summed_in_range(lambda input, tensor: len(input)),
    out=True,
    errors={
        "lengths": Invalid(
            lambda draw: call(draw.tensor("input", (3,), lead=True), draw.tensor("tensor", (4,))),
            RuntimeError,
            names="tensor",
            mentions="4",
        ),
    },
    huge={"vectors": _huge_vectors},
    baseline=torch.dot,
    light=True,
)


def _trace_cases(draw: Draw) -> Arguments:
    kind = some_values(draw, SUM_VALUES)
    if draw.flag("long diagonal", one_in=4) and draw.layout != "far":
        length = draw.size("width", (1025, 4097))
        return call(draw.tensor("input", (length,), values=kind, lead=True).expanded((length,)))
    return call(draw.tensor("input", shapes.shape(draw, (2,)), values=kind, lead=True))


built_in(
    "trace",
    reference=lambda input: input.diagonal().sum(),
    cases=_trace_cases,
    dtypes=NUMBERS,
    judge=summed_in_range(lambda input: min(input.shape)),
    errors={
        "vector": Invalid(
            lambda draw: call(draw.tensor("input", (3,), lead=True)), RuntimeError, names="input"
        )
    },
    baseline=torch.trace,
    light=True,
)


def rare_truths(fill: Fill) -> Tensor:
    """Zeros but for one element in about half of the rows."""
    return fill.one_per_row() & fill.one_in(2, per_row=True)


def rare_zeros(fill: Fill) -> Tensor:
    return ~rare_truths(fill) * fill.integers(1, 4)


def _counted(draw: Draw) -> Arguments:
    return call(*over_dims((values.small_integers, rare_truths, values.special))(draw).args)


reduction("count_nonzero", reference=torch.count_nonzero, cases=_counted, dtypes=NUMBERS, out=False)
for _name, _kind in (("any", rare_truths), ("all", rare_zeros)):
    reduction(
        _name,
        reference=getattr(torch, _name),
        cases=over_dims((_kind, _kind, _kind, values.special)),
        dtypes=NUMBERS,
    )
