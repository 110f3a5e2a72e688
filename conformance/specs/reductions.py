"""Specs for ops that reduce or scan along dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformance import shapes
from conformance.bounds import summed
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import ORDER_VALUES, SUM_VALUES, bad_dim, huge_by_rows
from tuned_kernels.runtime.dtypes import NUMBERS, REALS


def _keepdim(draw: Draw) -> dict[str, bool]:
    return {"keepdim": True} if draw.flag("keepdim", one_in=4) else {}


def _sum_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw)
    kind = draw.choice("values", SUM_VALUES)
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    over = draw.choice("over", (*["one dim"] * 4, "everything", *["two dims"] * (len(shape) > 1)))
    if over == "everything":
        return call(input)
    if over == "one dim":
        return call(input, dim, **_keepdim(draw))
    second = draw.choice("second dim", [n for n in range(len(shape)) if n != dim % len(shape)])
    return call(input, (dim, second), **_keepdim(draw))


def _terms_per_output(
    input: Tensor, dim: int | Sequence[int] | None = None, *rest: Any, **others: Any
) -> int:
    if dim is None or not input.ndim:
        return input.numel()
    return torch.Size(input.shape[n] for n in ([dim] if isinstance(dim, int) else dim)).numel()


built_in(
    "sum",
    reference=torch.sum,
    cases=_sum_cases,
    dtypes=NUMBERS,
    judge=summed(_terms_per_output),
    errors={"dim": bad_dim()},
    huge={"rows": huge_by_rows(-1)},
)


def _argmax_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw, empty_width=False)
    kind = draw.choice("values", ORDER_VALUES)
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    if input.numel and draw.flag("over everything", one_in=6):
        return call(input)
    return call(input, dim, **_keepdim(draw))


# PyTorch documents that the first maximum wins, and NaN is the largest value: one answer is right.
built_in(
    "argmax",
    reference=torch.argmax,
    cases=_argmax_cases,
    dtypes=REALS,
    errors={
        "dim": bad_dim(),
        "empty dim": Invalid(
            lambda draw: call(draw.tensor("input", (3, 0), lead=True), 1), IndexError, names="dim"
        ),
    },
    huge={"rows": huge_by_rows(-1)},
)
