"""Specs for batched linear algebra."""

from __future__ import annotations

import torch
from torch import Tensor

from conformance import shapes
from conformance.bounds import Answer, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.values import Fill


def _needing_pivots(fill: Fill) -> Tensor:
    """Well conditioned, with its large entries off the diagonal."""
    rotation = torch.eye(fill.width, device=fill.generator.device).roll(1, 0)
    return fill.gaussian() * (1 - torch.eye(fill.width)) + (2 * fill.width + 4) * rotation


def _well_conditioned(fill: Fill) -> Tensor:
    return fill.gaussian() + (2 * fill.width + 4) * torch.eye(fill.width)


def _second_is_singular(fill: Fill) -> Tensor:
    return torch.eye(fill.width) * torch.tensor([1.0, 0.0]).view(2, 1, 1)


def _inv_cases(draw: Draw) -> Arguments:
    n = draw.size("n", (4, 1, 2, 3, 7, 8, 16, 17, 32, 33, 65), most=128)
    batch = [shapes.size_within(draw, "batch", (3, 1, 2, 17, 130), n * n)]
    # Repeating the rows of one matrix would make it singular.
    if draw.layout == "expanded":
        matrix = draw.tensor("A", (n, n), values=_well_conditioned, layout="contiguous")
        return call(matrix.expanded(batch))
    batch = [] if draw.flag("one matrix", one_in=4) else batch
    kind = draw.choice("values", (_well_conditioned, _needing_pivots))
    return call(draw.tensor("A", (*batch, n, n), values=kind, lead=True))


def _inv_allowance(answer: Answer, matrices: Tensor) -> Tensor:
    def norm(each: Tensor) -> Tensor:
        return each.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)

    condition = norm(matrices) * norm(answer.exact)
    return 4 * (matrices.shape[-1] + 1) * answer.accumulator.eps * condition * norm(answer.exact)


built_in(
    "linalg.inv",
    reference=torch.linalg.inv,
    cases=_inv_cases,
    dtypes=(torch.float32, torch.float64),
    judge=within(_inv_allowance, "4·(n + 1)·eps·cond·‖inverse‖"),
    errors={
        "one singular matrix": Invalid(
            lambda draw: call(draw.tensor("A", (2, 3, 3), values=_second_is_singular, lead=True)),
            torch.linalg.LinAlgError,  # type: ignore[attr-defined]
            names="A",
            mentions=r"(element|matrix) 1\b",
        ),
    },
)
