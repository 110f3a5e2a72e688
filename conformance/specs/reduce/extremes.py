"""Specs for the reductions that find the largest or smallest element, or its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance import shapes
from conformance.bounds import ulps
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.specs.common import EMPTY_DIM, ORDER_VALUES, huge_by_rows
from conformance.specs.reduce.common import keepdim, over_dims, reduction
from conformance.values import Fill
from tuned_kernels.runtime.dtypes import REALS

_EMPTY = {"empty dim": EMPTY_DIM}


def _along_one_dim(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw, empty_width=False)
    kind = draw.choice("values", ORDER_VALUES)
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    if input.numel and draw.flag("over everything", one_in=6):
        return call(input)
    return call(input, dim, **keepdim(draw))


def least_near_the_end(fill: Fill) -> Tensor:
    numbers = torch.ones(fill.shape, dtype=fill.dtype, device=fill.generator.device)
    numbers[..., -3:-1] = 0
    return numbers


def _huge_vector(draw: Draw) -> Arguments:
    shape, dtype = (2**31 + 4099,), min(draw.dtypes, key=lambda each: each.itemsize)
    return call(draw.tensor("input", shape, dtype, least_near_the_end, layout="contiguous"), 0)


# PyTorch documents that the first extreme wins, and so does a NaN: one place is right.
reduction(
    "argmax",
    _EMPTY,
    reference=torch.argmax,
    cases=_along_one_dim,
    dtypes=REALS,
    huge={"rows": huge_by_rows(-1)},
)
reduction(
    "argmin",
    _EMPTY,
    reference=torch.argmin,
    cases=_along_one_dim,
    dtypes=REALS,
    huge={"vector": _huge_vector},
)


def _in_any_form(name: str) -> Callable[..., Any]:
    """A workload names its arguments, and PyTorch takes a second tensor only as `other`."""

    def reference(
        input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, **other: Tensor
    ) -> Any:
        dims = () if dim is None else (dim,) if isinstance(dim, Tensor) else (dim, keepdim)
        return getattr(torch, name)(input, *dims, **other)

    return reference


# A value must be equal, and not the same bits: 0.0 and -0.0 tie.
for _name in ("max", "min", "amax", "amin"):
    reduction(
        _name,
        _EMPTY,
        reference=getattr(torch, _name) if _name[0] == "a" else _in_any_form(_name),
        baseline=getattr(torch, _name),
        cases=over_dims(ORDER_VALUES, needs_elements=True) if _name[0] == "a" else _along_one_dim,
        dtypes=(*REALS, torch.bool),
        judge=ulps(0),
    )
