"""The two kernels of a mixture of experts: routing tokens, and each expert's product."""

from __future__ import annotations

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import summed
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.specs.foreign.common import (
    FINITE_VALUES,
    at_least_single,
    foreign,
    size_up_to,
    values_by_name,
)

_TOKENS = (16, 1, 2, 3, 17, 33, 64, 65, 128, 129, 257, 600)
_WIDTHS = (64, 16, 32, 128, 8, 24, 136, 256, 1, 17, 65)


def _topk_router(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    weights, experts = at_least_single(gating_output).softmax(-1).topk(topk, -1)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int()


def _router_cases(draw: Draw) -> Arguments:
    experts = draw.size("experts", (8, 2, 3, 16, 32, 60, 64, 128, 160, 256, 384), most=1024)
    tokens = size_up_to(draw, "tokens", _TOKENS, 40_000 // experts)
    kind = draw.choice("values", FINITE_VALUES)
    logits = draw.tensor("gating_output", (tokens, experts), values=kind, lead=True)
    hidden = draw.tensor("hidden_states", (tokens, 16), layout="contiguous")
    topk = size_up_to(draw, "topk", (2, 1, 4, 6, 8), experts)
    return call(hidden, logits, topk, draw.flag("renormalize"))


def _grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor) -> Tensor:
    groups = mat_a.tensor_split(offs[:-1].tolist())
    return torch.cat([rows @ weight for rows, weight in zip(groups, mat_b, strict=True)])


def _group_ends(total: int) -> values.Values:
    def ends(fill: values.Fill) -> Tensor:
        starts = values.Fill((fill.width + 1,), fill.dtype, fill.generator)
        return values.offsets(total)(starts)[1:]

    ends.__name__ = f"rising to {total}"
    return ends


def _grouped_cases(draw: Draw) -> Arguments:
    groups = draw.size("groups", (2, 1, 3, 4, 8, 17), most=64)
    most = shapes.MOST_ELEMENTS // groups
    inner = size_up_to(draw, "inner size", (*_WIDTHS, 1024, 4096), most)
    width = size_up_to(draw, "width", _WIDTHS, most // inner)
    tokens = size_up_to(draw, "tokens", _TOKENS, 100_000 // max(inner, width))
    kinds = values_by_name(draw, ("mat_a", "mat_b"), (*FINITE_VALUES, values.some_nan))
    ends = _group_ends(tokens)
    return call(
        draw.tensor("mat_a", (tokens, inner), values=kinds["mat_a"], lead=True),
        draw.tensor("mat_b", (groups, inner, width), values=kinds["mat_b"]),
        offs=draw.tensor("offs", (groups,), torch.int32, ends, layout="contiguous"),
    )


foreign("topk_router", reference=_topk_router, cases=_router_cases)
foreign(
    "grouped_mm",
    reference=_grouped_mm,
    cases=_grouped_cases,
    fill=lambda mat_a, **_: {"offs": _group_ends(mat_a.shape[0])},
    judge=summed(lambda mat_a, mat_b, offs: mat_a.shape[1]),
)
