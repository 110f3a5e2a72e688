"""Specs for convolutions."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance import values
from conformance.bounds import SUM_RULE, Answer, within
from conformance.comparison import widened
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import built_in
from conformance.specs.common import dense
from conformance.specs.products.common import mismatch, product_error
from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS

# The groups, and the channels and filters of each.
_CHANNELS = {
    "aligned": (1, 16, 32),
    "odd": (1, 3, 5),
    "deep": (1, 72, 8),
    "wide": (1, 8, 136),
    "grouped": (3, 8, 4),
    "depthwise": (12, 1, 1),
    "depthwise, twice": (5, 1, 2),
    "one filter": (1, 24, 1),
}
_VALUES = (values.normal, values.small_integers, values.ones)


def convolution_cases(rank: int, draw: Draw) -> Arguments:
    groups, depth, filters = draw.choice("channels", _CHANNELS)
    is_pointwise = draw.flag("pointwise", one_in=4)

    def each(name: str, options: tuple[int, ...]) -> list[int]:
        drawn = (draw.choice(f"{name} {axis}", options) for axis in "xy"[:rank])
        return [min(options)] * rank if is_pointwise else list(drawn)

    taps, stride, dilation = (
        each("taps", (3, 1, 2, 5)),
        each("stride", (1, 1, 2, 3)),
        each("dilation", (1, 1, 2)),
    )
    padding: Any = each("padding", (1, 0, 3))
    if max(stride) == 1 and draw.flag("same padding", one_in=4):
        padding = "same"
    beyond = [draw.size(f"size {axis}", (8, 1, 5, 16, 23), most=24) for axis in "xy"[:rank]]
    sizes = [(n - 1) * step + more for n, step, more in zip(taps, dilation, beyond, strict=True)]
    batch = draw.choice("images", {"2": (2,), "1": (1,), "3": (3,), "unbatched": (), "none": (0,)})

    kind = draw.choice("values", (*_VALUES, values.spike, values.some_nan))
    other = {values.spike: values.small_integers, values.some_nan: values.normal}.get(kind, kind)
    input = draw.tensor("input", (*batch, groups * depth, *sizes), values=kind, lead=True)
    weight = draw.tensor("weight", (groups * filters, depth, *taps), values=other)
    bias = draw.tensor("bias", weight.shape[:1], values=other) if draw.flag("bias") else None
    return call(input, weight, bias, stride, padding, dilation, groups)


def _convolve(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """The result is channels-last if an operand is, which on the CPU depends on the dtype."""
    images = input if input.ndim == weight.ndim else input[None]
    wide = (None if each is None else widened(each).contiguous() for each in (images, weight, bias))
    result: Tensor = getattr(F, f"conv{rank}d")(*wide, *args, **kwargs).to(input.dtype)
    is_last = rank == 2 and torch.channels_last in map(
        compat.suggest_memory_format(), (images, weight)
    )
    result = result.contiguous(
        memory_format=torch.channels_last if is_last else torch.contiguous_format
    )
    return result if input.ndim == weight.ndim else result[0]


def precision() -> str:
    settings: Any = torch.backends.cudnn
    return settings.conv.fp32_precision if torch.cuda.is_available() else "ieee"


def _allowance(
    answer: Answer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *rest: Any,
    **named: Any,
) -> Tensor:
    allowed = product_error(answer, math.prod(weight.shape[1:]) + 1, precision())
    if bias is None:
        return allowed
    # On a GPU, PyTorch adds the bias to a sum that it has already rounded.
    unbiased = replace(answer, exact=answer.exact - bias.reshape(-1, *[1] * (weight.ndim - 2)))
    return allowed + (allowed > 0) * unbiased.ulp / 2


def _typical(rank: int, draw: Draw, rows: int, width: int) -> Arguments:
    """A residual network's layer."""
    channels, image = width // 16, (28, 28) if rank == 2 else (784,)
    tensors = dense(
        draw, input=(rows // 96 or 1, channels, *image), weight=(channels, channels, *[3] * rank)
    )
    return call(*tensors, padding=1)


for _rank in (1, 2):
    built_in(
        f"conv{_rank}d",
        reference=partial(_convolve, _rank),
        cases=partial(convolution_cases, _rank),
        dtypes=(*FLOATS, *COMPLEX),
        judge=within(_allowance, f"{SUM_RULE}, and ½ ulp of the sum before a bias"),
        errors={
            "channels": mismatch(("input", "weight"), (1, 3, *[5] * _rank), (2, 4, *[1] * _rank))
        },
        baseline=getattr(F, f"conv{_rank}d"),
        typical=partial(_typical, _rank),
        light=True,
    )
