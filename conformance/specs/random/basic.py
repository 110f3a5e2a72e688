"""Specs for PyTorch's random ops. A reference gives the result's form, and statistics judge it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Inputs, Verify, unit_of
from conformance.comparison import Wrong, compare, require
from conformance.draw import Draw
from conformance.oracles.goodness_of_fit import excerpt, require_distribution, require_uniform
from conformance.recipes import DEVICE, Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import huge_by_rows, refused, some_values
from conformance.specs.random.common import ample_shape, drawn_from, holding, require_shuffle
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS, REALS


def _parts(got: Tensor) -> Tensor:
    return torch.view_as_real(got.resolve_conj()) if got.is_complex() else got


def _is_uniform(got: Tensor, *sizes: Any, **options: Any) -> None:
    parts = _parts(got)
    require((parts >= 0) & (parts < 1), parts, "a number from 0 up to, but not including, 1")
    require_distribution(parts, lambda x: x.clip(0, 1))


def _is_normal(got: Tensor, *sizes: Any, **options: Any) -> None:
    parts, scale = _parts(got), math.sqrt(2) if got.is_complex() else 1
    require(parts.abs() < 10, parts, "a number between -10 and 10")
    require_distribution(parts, lambda x: torch.special.ndtr(torch.from_numpy(scale * x)).numpy())


for _name, _holds in (("rand", _is_uniform), ("randn", _is_normal)):
    built_in(
        _name,
        reference=getattr(torch, _name),
        cases=lambda draw: call(ample_shape(draw), dtype=draw.dtype, device=DEVICE),
        dtypes=(*FLOATS, *COMPLEX),
        judge=drawn_from(_holds),
        out=True,
        light=True,
        typical=lambda draw, rows, width: call((rows, width), dtype=draw.dtype, device=DEVICE),
        errors={
            "negative size": refused((2, -1), names="size"),
            "integers": refused((2,), dtype=torch.int32, names="dtype", raises=NotImplementedError),
        },
    )


def _randint_cases(draw: Draw) -> Arguments:
    ranges = [(0, 2)]
    if draw.dtype is not torch.bool:
        ranges = [(0, 10), (5, 6), (0, 128), *[(-100, 27)] * draw.dtype.is_signed]
    if draw.dtype is torch.int64:
        ranges += [(-(2**31), 2**31), (0, 3 * 2**61), (-(2**63), 2**63 - 1)]
    bounds: tuple[int, ...] = draw.choice("range", {str(each): each for each in ranges})
    bounds = bounds[1:] if bounds[0] == 0 and draw.flag("high alone") else bounds
    return call(*bounds, ample_shape(draw), dtype=draw.dtype, device=DEVICE)


def _randint_arguments(low: Any = 0, high: Any = None, size: Any = None) -> tuple[int, int, Any]:
    if size is None:
        return 0, low, high
    return (0, low, size) if high is None else (low, high, size)


def _randint(*args: Any, dtype: Any = None, device: Any = None, **named: Any) -> Tensor:
    """Takes each argument by name too, as a recorded workload gives them."""
    return torch.randint(*_randint_arguments(*args, **named), dtype=dtype, device=device)


def _is_in_range(
    got: Tensor, *args: Any, dtype: Any = None, device: Any = None, **named: Any
) -> None:
    (low, high, _), whole = _randint_arguments(*args, **named), got.long()
    require((whole == got) & (whole >= low) & (whole <= high - 1), got, f"{low} to {high - 1}")
    require_distribution(whole, lambda x: (x + 1 - float(low)) / float(high - low), whole=True)
    if (high - low) % 16 == 0:  # A float's worth of random bits would leave these at 0.
        require_distribution(whole % 16, lambda x: (x + 1) / 16, whole=True)


built_in(
    "randint",
    reference=_randint,
    has_baseline=True,
    cases=_randint_cases,
    dtypes=(*REALS, torch.bool),
    judge=drawn_from(_is_in_range),
    out=True,
    light=True,
    errors={
        "empty range": refused(3, 3, (2,), names="low"),
        "overflow": refused(0, 300, (2,), dtype=torch.uint8, names="high"),
        "no size": refused(0, 3, names="size", raises=TypeError),
    },
)


def _randperm_cases(draw: Draw) -> Arguments:
    most = {torch.float16: 2049, torch.uint8: 256}.get(draw.dtype, shapes.LONG_WIDTHS[-1])
    options = [n for n in (*shapes.WIDTHS, 0, *shapes.LONG_WIDTHS * 4) if n <= most]
    return call(draw.size("n", options, least=0, most=most), dtype=draw.dtype, device=DEVICE)


built_in(
    "randperm",
    reference=torch.randperm,
    cases=_randperm_cases,
    dtypes=(torch.int64, torch.int32, torch.uint8, torch.float16, torch.float32),
    judge=drawn_from(lambda got, n, **options: require_shuffle(got.long())),
    out=True,
    light=True,
    errors={
        "negative": refused(-1, names="n"),
        "inexact": refused(5000, dtype=torch.float16, names="n"),
    },
)


def chances(fill: values.Fill) -> Tensor:
    """From 0 to 1, with both ends."""
    return fill.integers(-1, 18).clamp(0, 16) / 16


def _bernoulli_cases(draw: Draw) -> Arguments:
    input = draw.tensor("input", ample_shape(draw), values=chances, lead=True)
    if draw.flag("p is given", one_in=3):
        return replace(call(input, draw.choice("p", (0.3, 0.0, 1.0))), takes_out=False)
    return call(input)


def _require_trials(happened: Tensor, chance: Tensor | float) -> None:
    certain = torch.as_tensor(chance, device=happened.device)
    require(torch.where(happened, certain > 0, certain < 1), happened, "an outcome that can happen")
    require_distribution(
        happened, lambda x, p: numpy.where(x < 1, (x >= 0) * (1 - p), 1), chance, whole=True
    )


def _is_bernoulli(got: Tensor, input: Tensor, p: float | None = None) -> None:
    require((got == 0) | (got == 1), got, "0 or 1")
    _require_trials(got == 1, input if p is None else p)


built_in(
    "bernoulli",
    reference=torch.bernoulli,
    cases=_bernoulli_cases,
    judge=drawn_from(_is_bernoulli),
    out=True,
    light=True,
    fill=lambda **arguments: {"input": chances},
    errors={
        "above 1": Invalid(
            lambda d: call(holding(d, "input", 0.5, 2)), RuntimeError, names="input"
        ),
        "negative p": Invalid(
            lambda d: call(holding(d, "input", 0), -0.1), RuntimeError, names="p"
        ),
    },
)


def _nonzero(fill: values.Fill) -> Tensor:
    return fill.gaussian().abs().clamp(0.25, 4) * (1 - 2 * fill.one_in(2).float())


def _dropout_cases(draw: Draw) -> Arguments:
    kind = draw.choice("values", (_nonzero, _nonzero, values.special))
    input = draw.tensor("input", ample_shape(draw), values=kind, lead=True)
    p = draw.choice("p", (0.5, 0.1, 0.1, 0.9, 0.9, 1.0, 0.0))
    if all(input.strides) and draw.flag("inplace", one_in=5):
        return Arguments((input, p or 0.5), {"inplace": True}, mutates=input)
    return call(input, p, False) if draw.flag("evaluating", one_in=12) else call(input, p)


def _judge_dropout(inputs: Inputs) -> Verify:
    def holds(got: Tensor, input: Tensor, p: float = 0.5, training: bool = True) -> None:
        p, limits = p * training, torch.finfo(input.dtype)
        # What is dropped is multiplied by 0, so a NaN stays.
        tells = (input != 0) & input.isfinite()
        dropped = torch.where(input.isinf(), got.isnan(), got == 0)
        exact = input.double() * torch.where(dropped, 0.0, 1.0).double() / (1 - p if p < 1 else 1)
        allowed = 2 * limits.eps * exact.abs().nan_to_num(0.0, limits.max).clamp(min=limits.tiny)
        compare(got, exact, allowed, rule="2 eps")
        _require_trials(dropped[tells], p)

    input, *rest = inputs.args  # It is copied now, as an in-place call will overwrite it.
    return drawn_from(holds)(replace(inputs, args=(input.clone(), *rest)))


built_in(
    "dropout",
    reference=F.dropout,
    cases=_dropout_cases,
    judge=_judge_dropout,
    light=True,
    errors={
        "p above 1": Invalid(lambda d: call(holding(d, "input", 1), 1.5), ValueError, names="p")
    },
    huge={"rows": huge_by_rows(0.25)},
)


def _weights(fill: values.Fill) -> Tensor:
    """Uneven, and with zeros among them, but not in the middle of a row."""
    weights = 2.0 ** fill.integers(-6, 4).float()
    return weights * (~fill.one_in(3) | (fill.columns() == fill.width // 2))


def _vast_weights(fill: values.Fill) -> Tensor:
    """Their sums overflow."""
    return _weights(fill).double() * (torch.finfo(fill.dtype).max / 8)


def _subnormal_weights(fill: values.Fill) -> Tensor:
    limits = torch.finfo(fill.dtype)
    return _weights(fill).ceil().double() * (limits.tiny * limits.eps)


def _multinomial(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch refuses a row whose sum overflows."""
    return torch.multinomial((input / unit_of(input, -1)).to(input.dtype), *args, **kwargs)


def _multinomial_cases(draw: Draw) -> Arguments:
    given = draw.choice("shape", {"any": None, "tall": (6000, 5)})
    *rows, width = given or shapes.shape(draw, ranks=(2, 2, 1))
    shape = (*rows, max(width, 1))
    kind = some_values(
        draw, (_weights, _weights, values.spike), (_vast_weights, _subnormal_weights)
    )
    input = draw.tensor("input", shape, values=kind, lead=True)
    if not input.strides[-1]:
        input = replace(input, values=values.ones)
    if draw.flag("replacement"):
        return call(
            input,
            shapes.size_within(draw, "samples", (3, 1, 100, 10_000), math.prod(shape[:-1])),
            True,
        )
    return call(input, draw.size("samples", (2, 1, 5, 40), most=shape[-1]))


def _is_multinomial(
    got: Tensor, input: Tensor, num_samples: int, replacement: bool = False
) -> None:
    width = input.shape[-1]
    require((got >= 0) & (got < width), got, f"an index below {width}")
    weights, picks = (input / unit_of(input, -1)).reshape(-1, width), got.reshape(-1, num_samples)
    spread = numpy.random.default_rng(0)

    def require_fair(picks: Tensor) -> None:
        running = weights.cumsum(1)
        own, total = weights.gather(1, picks), running[:, -1:]
        require((own > 0) | (total == 0), picks, "a category whose weight is positive")
        live = total[:, 0] > 0
        high, size = (
            excerpt((each / total)[live], picks[live]).numpy()
            for each in (running.gather(1, picks), own)
        )
        require_uniform(high - size * spread.random(len(size)))

    if replacement:
        require_fair(picks)
        return
    if (picks.sort(1).values.diff(dim=1) == 0).any():
        raise Wrong("values", "a category was drawn twice without replacement")
    for column in picks.split(1, dim=1)[:5]:
        require_fair(column)
        weights = weights.scatter(1, column, 0.0)


def _bad_weights(*numbers: float, samples: int = 1, names: str = "input") -> Invalid:
    return Invalid(
        lambda d: call(holding(d, "input", *numbers), samples), RuntimeError, names=names
    )


built_in(
    "multinomial",
    reference=_multinomial,
    baseline=torch.multinomial,
    cases=_multinomial_cases,
    judge=drawn_from(_is_multinomial),
    out=True,
    light=True,
    fill=lambda **arguments: {"input": _weights},
    errors={
        "negative weight": _bad_weights(3, -1),
        "nan in a race": _bad_weights(3, math.nan, samples=2),
        "no weight": _bad_weights(0, 0),
        "no weight in a race": _bad_weights(0, 0, samples=2),
        "too many samples": _bad_weights(1, 1, samples=3, names="num_samples"),
    },
)
