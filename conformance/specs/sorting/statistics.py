"""Specs for `median`, `mode` and `quantile`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Inputs, Verify, satisfies
from conformance.comparison import compare, equal_or_nan, require
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EMPTY_DIM, bad_dim, huge_by_rows
from conformance.specs.sorting.listings import (
    COMPLEX_INPUT,
    picked,
    require_places,
    rows_to_order,
    stably_sorted,
)
from tuned_kernels.runtime.dtypes import REALS, WIDE_UNSIGNED

_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def _cases(draw: Draw, *, may_be_whole: bool) -> Arguments:
    input, dim = rows_to_order(draw, empty_width=False)
    if may_be_whole and input.numel and draw.flag("over everything", one_in=4):
        return Arguments((input,), takes_out=False)
    return call(input, dim, draw.flag("keepdim", one_in=4))


def _is_the(
    statistic: Callable[[Tensor, int], Tensor],
    got: Sequence[Tensor],
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
) -> None:
    """PyTorch does not say which of the value's places is given."""
    if len(got) == 1:
        input, dim = input.flatten(), 0
    dim = -1 if dim is None else dim
    input = torch.atleast_1d(input)
    expected = statistic(input, dim)
    value, *index = (each.reshape(expected.shape) for each in got)
    require(equal_or_nan(value, expected), value, f"the {statistic.__name__[1:]}", name="values")
    if index:
        require_places(input, dim, value, index[0])


def _contiguous_median(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On the CPU, PyTorch reads an expanded row as if it were dense."""
    return torch.median(input.contiguous(), *args, **kwargs)


def _median(input: Tensor, dim: int) -> Tensor:
    return _contiguous_median(input, dim, keepdim=True).values


def _mode(input: Tensor, dim: int) -> Tensor:
    """The least of the commonest. `torch.mode` is the same, but undefined beside a NaN."""
    ordered = stably_sorted(input.movedim(dim, -1)).values
    starts = torch.ones_like(ordered, dtype=torch.bool)
    starts[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    ranks = torch.arange(input.shape[dim], device=input.device)
    lengths = ranks - (ranks * starts).cummax(-1).values
    return ordered.gather(-1, lengths.argmax(-1, keepdim=True)).movedim(-1, dim)


def _as_signed(unsigned: Tensor) -> Tensor:
    """Numbers in the same order, of a dtype that PyTorch can sort."""
    return unsigned.to(torch.uint64).view(torch.int64) ^ -(2**63)


def _is_the_mode(got: Sequence[Tensor], input: Tensor, *args: Any, **kwargs: Any) -> None:
    if input.dtype in WIDE_UNSIGNED:
        got, input = (_as_signed(got[0]), got[1]), _as_signed(input)
    _is_the(_mode, got, input, *args, **kwargs)


def _mode_without_nan(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """For the results' form. PyTorch sorts with `<`, which a NaN makes unsafe.

    On a GPU it would also take long rows one at a time, which for a huge case is many minutes.
    """
    if input.dtype in WIDE_UNSIGNED:
        found, indices = _mode_without_nan(_as_signed(input), dim, keepdim)
        return (found ^ -(2**63)).view(torch.uint64).to(input.dtype), indices
    input = input.nan_to_num() if input.is_floating_point() else input
    if not (input.is_cuda and input.ndim):
        return torch.mode(input, dim, keepdim)
    commonest = _mode(input, dim)
    found = commonest, (input == commonest).byte().argmax(dim, keepdim=True)
    return tuple((each if keepdim else each.squeeze(dim)).contiguous() for each in found)


_ERRORS = {
    "dim": bad_dim(),
    "complex": replace(COMPLEX_INPUT, raises=NotImplementedError),
    "empty dim": EMPTY_DIM,
}
built_in(
    "median",
    reference=_contiguous_median,
    baseline=torch.median,
    picked=picked,
    cases=partial(_cases, may_be_whole=True),
    dtypes=REALS,
    judge=satisfies(partial(_is_the, _median)),
    out=True,
    errors=_ERRORS,
    huge={"rows": huge_by_rows(-1)},
    light=True,
)
built_in(
    "mode",
    reference=_mode_without_nan,
    baseline=torch.mode,
    picked=picked,
    cases=partial(_cases, may_be_whole=False),
    dtypes=(*REALS, torch.bool, torch.uint32, torch.uint64),
    judge=satisfies(_is_the_mode),
    out=True,
    errors=_ERRORS,
    huge={"rows": huge_by_rows(-1)},
    light=True,
)


def fractions(fill: values.Fill) -> Tensor:
    """Both ends, and many that fall halfway between two ranks."""
    return torch.where(fill.one_in(2), fill.integers(0, 9) / 8, fill.gaussian().sigmoid())


def at_both_ends(fill: values.Fill) -> Tensor:
    """The gap between the middle two overflows."""
    return (0.75 + values.near_top(fill) / torch.finfo(fill.dtype).max / 4) * (
        (fill.columns() % 2 - 0.5).double().sign() * torch.finfo(fill.dtype).max
    )


def _quantile_cases(draw: Draw) -> Arguments:
    input, dim = rows_to_order(draw, empty_width=False)
    if draw.extended and draw.flag("far apart", one_in=4):
        input = replace(input, values=at_both_ends)
    if not input.numel:
        input = draw.tensor("input", [max(size, 1) for size in input.shape], lead=True)
    form = draw.choice("q form", ("number", "number", "vector", "vector", "0-d"))
    q: object = draw.choice("q", (0.5, 0.3, 0.999, 0, 1.0)) if form == "number" else None
    if q is None:
        shape = [draw.size("fractions", (3, 1, 2, 7, 0, 13), least=0)] * (form == "vector")
        q = draw.tensor("q", shape, values=fractions)
    over = None if draw.flag("over everything", one_in=4) else dim
    interpolation = draw.choice("interpolation", _INTERPOLATIONS)
    return call(input, q, over, draw.flag("keepdim", one_in=4), interpolation=interpolation)


def _quantile(
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """A gradient's bound rounds each step, which would carry PyTorch's last rank past the row."""
    if not (input.requires_grad or getattr(q, "requires_grad", False)):
        return torch.quantile(input, q, dim, keepdim, interpolation=interpolation)
    rows = input.flatten() if dim is None or not input.ndim else input.movedim(dim, -1)
    ordered, last = rows.sort(stable=True).values, rows.shape[-1] - 1
    fractions = torch.as_tensor(q, dtype=input.dtype, device=input.device)
    ranks = torch.where(ordered[..., -1:].isnan(), last, fractions.reshape(-1) * last)

    def at(rounding: Callable[..., Any]) -> Tensor:
        """NumPy's steps are not rounded."""
        places = rounding(ranks.numpy(force=True)).astype("int64").clip(0, last)
        return torch.from_numpy(places).to(input.device)

    ways = {"lower": numpy.floor, "higher": numpy.ceil, "nearest": numpy.rint}
    found = ordered.gather(-1, at(ways.get(interpolation, numpy.floor)))
    if interpolation not in ways:
        weight = ranks - at(numpy.floor) if interpolation == "linear" else 0.5
        found = found + (ordered.gather(-1, at(numpy.ceil)) - found) * weight
    shape = torch.empty_like(input).sum(dim, keepdim).shape
    return found.movedim(-1, 0).reshape(fractions.shape + shape)


def _between_neighbours(inputs: Inputs) -> Verify:
    """The reference is at the input's own dtype, since that is what a rank is rounded to."""
    (expected,) = inputs.native
    scale = torch.zeros_like(expected)
    if inputs.kwargs.get("interpolation", "linear") in ("linear", "midpoint"):
        lower, higher = (
            inputs.reference(*inputs.args, **{**inputs.kwargs, "interpolation": side})
            for side in ("lower", "higher")
        )
        scale = lower.abs().maximum(higher.abs())
        if inputs.strict:  # PyTorch's gap overflows, and is NaN beside an infinity.
            halved = inputs.reference(inputs.args[0] / 2, *inputs.args[1:], **inputs.kwargs)
            mended = torch.where(scale.isfinite(), 2 * halved, lower + higher)
            expected = torch.where(expected.isfinite(), expected, mended)
    limits = torch.finfo(expected.dtype)
    allowed = 2 * limits.eps * scale.double() + limits.eps * limits.tiny * (scale > 0)
    allowed, rule = allowed.nan_to_num(0.0, 0.0), "2 eps of the larger neighbour"
    return lambda got: compare(got[0], expected.double(), allowed, rule=rule)


def _bad_quantile(q: Callable[[Draw], object], names: str = "q", **options: Any) -> Invalid:
    return Invalid(
        lambda draw: call(draw.tensor("input", (3, 4), lead=True), q(draw), **options),
        RuntimeError,
        names=names,
    )


built_in(
    "quantile",
    reference=_quantile,
    baseline=torch.quantile,
    cases=_quantile_cases,
    dtypes=(torch.float32, torch.float64),
    judge=_between_neighbours,
    out=True,
    errors={
        "dim": bad_dim(0.5),
        "empty": Invalid(
            lambda draw: call(draw.tensor("input", (3, 0)), 0.5), RuntimeError, names="input"
        ),
        "half": Invalid(
            lambda draw: call(draw.tensor("input", (3,), torch.float16), 0.5),
            RuntimeError,
            names="input",
        ),
        "q above 1": _bad_quantile(lambda draw: 1.5),
        "q tensor below 0": _bad_quantile(
            lambda draw: draw.tensor("q", (2,), values=values.listed(0.5, -0.1))
        ),
        "q matrix": _bad_quantile(lambda draw: draw.tensor("q", (2, 2), values=fractions)),
        "q dtype": _bad_quantile(lambda draw: draw.tensor("q", (2,), torch.float16, fractions)),
        "interpolation": _bad_quantile(lambda draw: 0.5, "interpolation", interpolation="cubic"),
    },
    huge={"rows": huge_by_rows(0.3, -1)},
    fill=lambda **arguments: {"q": fractions},
    light=True,
)
