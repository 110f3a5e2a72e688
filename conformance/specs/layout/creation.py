"""Specs for ops that make a tensor from a few numbers, or from labels."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, is_inexact, within
from conformance.draw import Draw
from conformance.recipes import DEVICE, Arguments, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, refused
from conformance.specs.layout.common import fill_value, plain
from tuned_kernels.runtime.dtypes import COMPLEX, FLOAT8, NUMBERS, REALS, WIDE_UNSIGNED

_UNSIGNED = (torch.uint32, torch.uint64)


def _made(draw: Draw, *args: Any, inferred: torch.dtype) -> Arguments:
    """The dtype is left out at times, where the arguments imply it."""
    if draw.dtype is inferred and draw.flag("inferred dtype"):
        return call(*args, device=DEVICE)
    return call(*args, dtype=draw.dtype, device=DEVICE)


def _count(draw: Draw, name: str, *, long: bool = True) -> int:
    options = (*shapes.WIDTHS, 0, *shapes.LONG_WIDTHS) if long else (*shapes.WIDTHS[:22], 0)
    return draw.size(name, options, least=0, most=max(options))


def _full_cases(draw: Draw) -> Arguments:
    shape, value = shapes.shape(draw), fill_value(draw)
    return _made(draw, shape, value, inferred=torch.tensor(value).dtype)


built_in(
    "full",
    reference=torch.full,
    cases=_full_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    light=True,
    errors={
        "negative size": refused((2, -1), 0, names="size"),
        "overflow": refused((2,), 300, dtype=torch.int8, names="fill_value"),
        "nan for integers": refused((2,), torch.nan, dtype=torch.int32, names="fill_value"),
        "complex for floats": refused((2,), 1j, dtype=torch.float64, names="fill_value"),
        "text": refused((2,), "1", names="fill_value", raises=TypeError),
    },
)


def _eye_cases(draw: Draw) -> Arguments:
    sizes = [_count(draw, name, long=False) for name in ("n", "m")[: 1 + draw.flag("oblong")]]
    return _made(draw, *sizes, inferred=torch.float32)


def _eye(*args: Any, **options: Any) -> Tensor:
    if (dtype := options.get("dtype")) in WIDE_UNSIGNED:
        return torch.eye(*args, **{**options, "dtype": torch.int64}).to(dtype)
    return torch.eye(*args, **options)


built_in(
    "eye",
    reference=_eye,
    baseline=torch.eye,
    cases=_eye_cases,
    dtypes=(*NUMBERS, *FLOAT8, *_UNSIGNED),
    out=True,
    light=True,
    errors={"negative n": refused(-1, names="n"), "negative m": refused(2, -1, names="m")},
)


def _arange_cases(draw: Draw) -> Arguments:
    count, is_float = _count(draw, "count"), draw.dtype.is_floating_point
    if draw.dtype is torch.float16:
        count = min(count, 8193)  # The values stay finite.
    if draw.flag("end alone", one_in=4):
        return _made(draw, count, inferred=torch.int64)
    starts = (0, 5, -7, *[0.25, -1000.1] * is_float, *[2**53 + 1] * (draw.dtype is torch.int64))
    if draw.dtype in WIDE_UNSIGNED:  # Across the sign bit, and at the top.
        starts = (10**6, torch.iinfo(draw.dtype).max // 2, torch.iinfo(draw.dtype).max - 10**6)
    start = draw.choice("start", starts)
    step = draw.choice("step", (1, 3, -1, -2, *[0.5, 0.1, -0.001] * is_float))
    short = draw.flag("ends within a step") and count > 0 and step not in (1, -1)
    end = start + step * count - short * (step / 2 if is_float else step // abs(step))
    return _made(draw, start, end, step, inferred=torch.tensor(0 * (start + end + step)).dtype)


def _ramp_allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    """Room for working in the accumulator's type, and for starting each vector of 32 values from
    a rounded one, as PyTorch does on a CPU."""
    ramp = answer.exact
    if len(ramp) < 2:
        return answer.ulp
    step, reach = (ramp[1] - ramp[0]).abs(), ramp.abs().max()
    own_rounding = torch.finfo(answer.dtype).eps * (ramp.abs() + 32 * step)
    return answer.ulp + own_rounding + 2 * answer.accumulator.eps * reach


def _arange(start: float = 0, end: float | None = None, step: float = 1, **options: Any) -> Tensor:
    """Takes each argument by name, as a recorded workload gives them."""
    start, end = (0, start) if end is None else (start, end)
    if options.get("dtype") in WIDE_UNSIGNED:
        return torch.tensor(range(int(start), int(end), int(step)), **options)
    return torch.arange(start, end, step, **options)


built_in(
    "arange",
    reference=_arange,
    baseline=torch.arange,
    cases=_arange_cases,
    dtypes=(*REALS, *_UNSIGNED),
    judge=within(_ramp_allowance, "1 ulp + eps·(|value| + 32·|step|) + 2·eps(accumulator)·max"),
    out=True,
    light=True,
    errors={
        "zero step": refused(0.0, 3.0, 0.0, names="step"),
        "step of the wrong sign": refused(3, 0, 1, names="step"),
        "infinite end": refused(torch.inf, names="end"),
        "overflow": refused(2**63 - 2, 2**63 + 2, names="end"),
        "bool": refused(3, dtype=torch.bool, names="dtype", raises=NotImplementedError),
    },
)


def _linspace_cases(draw: Draw) -> Arguments:
    steps, dtype = _count(draw, "steps"), draw.dtype
    if dtype is torch.float16 and not draw.extended:
        steps = min(steps, 32769)  # PyTorch rounds the count itself to float16.
    if dtype.is_floating_point or dtype.is_complex:
        ends: list[tuple[complex, complex]] = [(0, 1), (-3.5, 10), (100, -0.001), (2.5, 2.5)]
        top = torch.finfo(dtype).max
        ends += [(1j, 2 - 3j)] * 4 * dtype.is_complex + [(-top, top)] * draw.extended
        start, end = draw.choice("ends", ends)
    elif draw.extended and draw.flag("the whole range"):
        ends = [(torch.iinfo(dtype).min, torch.iinfo(dtype).max)]
        start, end = draw.choice("ends", [*ends, ends[0][::-1]])
    else:
        # Truncation is a step function, so only an exact step gives it one right answer.
        span = draw.choice("span", (64, 1, 0, 100))
        steps = 1 + (1 << (steps - 2).bit_length()) if steps > 2 else steps
        low = -20 * dtype.is_signed
        start, end = (low + span, low) if draw.flag("descending") else (low, low + span)
    return _made(draw, start, end, steps, inferred=torch.tensor(start + end + 0.0).dtype)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """Integers by Python's own, and floats by their halves, whose span cannot overflow."""
    is_unsigned = options.get("dtype") in WIDE_UNSIGNED
    like = (
        torch.empty(steps, **options)
        if is_unsigned
        else torch.linspace(0 * start, 0 * end, steps, **options)
    )
    if is_inexact(like):
        return like.copy_(2 * torch.linspace(start / 2, end / 2, steps, **options))
    start, end, gaps = int(start), int(end), max(steps - 1, 1)
    if max(abs(start), abs(end)) * gaps < 2**61:
        scaled = start * gaps + (end - start) * torch.arange(steps, device=like.device)
        return like.copy_(scaled.div(gaps, rounding_mode="trunc"))
    exact = (Fraction(start * gaps + (end - start) * n, gaps) for n in range(steps))
    return like.copy_(torch.tensor(list(map(int, exact)), dtype=like.dtype))


def _linspace_allowance(
    answer: Answer, start: complex, end: complex, *args: Any, **kw: Any
) -> Tensor:
    """PyTorch rounds the ends, and in half types the step and its multiples, to the dtype."""
    return answer.ulp + 3 * torch.finfo(answer.dtype).eps * max(abs(start), abs(end))


built_in(
    "linspace",
    reference=_linspace,
    baseline=torch.linspace,
    cases=_linspace_cases,
    dtypes=(*REALS, *COMPLEX, *_UNSIGNED),
    judge=within(_linspace_allowance, "1 ulp + 3·eps·max(|start|, |end|)"),
    out=True,
    light=True,
    errors={
        "negative steps": refused(0, 1, -1, names="steps"),
        "overflow": refused(0, 300, 4, dtype=torch.int8, names="end"),
        "overflow of floats": refused(0, 1e39, 4, dtype=torch.float32, names="end"),
        "complex for floats": refused(0, 1j, 3, dtype=torch.float32, names="end"),
    },
)


def _one_hot_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    labels = draw.tensor("tensor", shape, lead=True)
    classes = shapes.size_within(draw, "classes", (10, 1, 2, 3, 16, 33, 100), labels.numel // 8)
    spread = draw.choice("values", values.INDEX_SPREADS)
    dtype = draw.index("tensor", (), classes, torch_takes=(torch.int64,)).dtype
    labels = replace(labels, dtype=dtype, values=values.below(classes, spread))
    return call(labels) if labels.numel and draw.flag("inferred") else call(labels, classes)


def _labelled(*labels: int, classes: int = -1, dtype: torch.dtype = torch.int64) -> Cases:
    def cases(draw: Draw) -> Arguments:
        tensor = plain(draw, len(labels), name="tensor", dtype=dtype)
        return call(replace(tensor, values=values.listed(*labels)), classes)

    return cases


def _huge_labels(draw: Draw) -> Arguments:
    """The labels lie 2^31 elements apart, and the search for the largest must reach the last."""
    labels = draw.tensor("tensor", (3, 5000), values=values.below(7, "ascending"), layout="far")
    return call(replace(labels, dtype=torch.uint8 if draw.extended else torch.int64))


built_in(
    "one_hot",
    reference=lambda tensor, num_classes=-1: F.one_hot(tensor.long(), num_classes),
    baseline=F.one_hot,
    cases=_one_hot_cases,
    dtypes=(torch.int64,),
    fill=lambda tensor, num_classes=-1: {"tensor": values.below(max(num_classes, 0) or 16)},
    errors={
        "label too large": Invalid(_labelled(0, 3, classes=3), RuntimeError, names="index"),
        "label past 32 bits": Invalid(_labelled(2**32, classes=3), RuntimeError, names="index"),
        "negative label": Invalid(_labelled(2, -1), RuntimeError, names="index"),
        "only negative labels": Invalid(_labelled(-3), RuntimeError, names="tensor"),
        "no labels to count": Invalid(_labelled(), RuntimeError, names="num_classes"),
        "no classes": Invalid(_labelled(0, classes=0), RuntimeError, names="num_classes"),
        "float labels": Invalid(_labelled(0, dtype=torch.float32), RuntimeError, names="tensor"),
    },
    huge={"far labels": _huge_labels},
)
