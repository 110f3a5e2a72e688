"""Specs for ops that sort or select."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance import shapes
from conformance.bounds import satisfies
from conformance.comparison import require
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import ORDER_VALUES, bad_dim
from tuned_kernels.runtime.dtypes import REALS


def _topk_cases(draw: Draw) -> Arguments:
    shape, dim = shapes.shape_and_dim(draw)
    kind = draw.choice("values", ORDER_VALUES)
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    width = shapes.size_at(shape, dim)
    k = draw.size("k", (2, 1, 3, 8, 17, 50, 64, 300, 5000), least=min(width, 1), most=width)
    options = {name: False for name in ("largest", "sorted") if draw.flag(f"not {name}", one_in=4)}
    return call(input, k, dim, **options)


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | first.isnan() & second.isnan()


def _is_a_top_k(
    got: Sequence[Tensor],
    input: Tensor,
    k: int,
    dim: int,
    largest: bool = True,
    sorted: bool = True,
) -> None:
    """Which of several equal elements is taken, and where it stands among them, is open."""
    input, values, indices = (torch.atleast_1d(each) for each in (input, *got))
    expected = input.sort(dim=dim, descending=largest).values.narrow(dim, 0, k)
    ordered = values if sorted else values.sort(dim=dim, descending=largest).values
    require(_equal(ordered, expected), ordered, "the value of that rank", name="values")

    inside = (indices >= 0) & (indices < input.shape[dim])
    require(inside, indices, "a place in the input", name="indices")
    require(
        _equal(input.gather(dim, indices), values), indices, "its value's place", name="indices"
    )
    uses = torch.zeros(input.shape, dtype=torch.int64, device=input.device)
    uses.scatter_add_(dim, indices, torch.ones_like(indices))
    require(uses.gather(dim, indices) == 1, indices, "a place of its own", name="indices")


built_in(
    "topk",
    reference=torch.topk,
    cases=_topk_cases,
    dtypes=REALS,
    judge=satisfies(_is_a_top_k),
    repeats=False,
    errors={
        "dim": bad_dim(1),
        "k too large": Invalid(
            lambda draw: call(draw.tensor("input", (3, 4), lead=True), 5, 1),
            RuntimeError,
            names="k",
        ),
    },
)
