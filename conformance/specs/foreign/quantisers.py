"""Symmetric quantisers, with a scale for each row or for each block of a row."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Inputs, Verify
from conformance.draw import Draw
from conformance.oracles.measured import measured
from conformance.recipes import Arguments, call
from conformance.specs.foreign.common import FINITE_VALUES, at_least_single, foreign, size_up_to


def _quantize(
    x: Tensor, group_size: int | None = None, *, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    blocks = at_least_single(x).unflatten(-1, (-1, group_size or x.shape[-1]))
    top = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scales = blocks.abs().amax(-1, keepdim=True) / top
    steps = blocks / scales.masked_fill(scales == 0, 1)
    steps = (steps if dtype.is_floating_point else steps.round()).clamp(-top, top)
    return steps.flatten(-2).to(dtype), scales.squeeze(-1)


def _with_any_scale_for_zeros(inputs: Inputs) -> Verify:
    """Libraries give a block of zeros a scale of 0, of 1 or of some epsilon."""
    verify, is_zero = measured(inputs), inputs.native[1] == 0

    def lenient(got: Sequence[Tensor]) -> None:
        steps, scales = got
        verify([steps, scales.masked_fill(is_zero.to(scales.device) & scales.isfinite(), 0)])

    return lenient


def _cases(draw: Draw) -> Arguments:
    group = draw.choice("group size", (None, None, None, 128, 128, 32, 64))
    if group:
        width = group * draw.size("groups", (2, 1, 3, 8, 17, 56), most=256)
    else:
        width = draw.size("width", (*shapes.WIDTHS, 4096, 4097, 14336), most=100_000)
    leading = [size_up_to(draw, "rows", shapes.OTHER_SIZES, 40_000 // width)]
    if draw.rank((2, 2, 2, 3)) == 3:
        leading.insert(0, draw.size("batch", (2, 1, 3), most=4))
    kind = draw.choice("values", (*FINITE_VALUES, values.zero_rows, values.large))
    x = draw.tensor("x", (*leading, width), values=kind, lead=True)
    return call(x, group) if group else call(x)


for _name, _dtype in (("quantize_int8", torch.int8), ("quantize_float8", torch.float8_e4m3fn)):
    foreign(
        _name,
        reference=partial(_quantize, dtype=_dtype),
        cases=_cases,
        judge=_with_any_scale_for_zeros,
    )
