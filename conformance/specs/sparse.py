"""Specs for ops on sparse tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, sum_error, within
from conformance.draw import Draw
from conformance.recipes import Arguments, Assembled, call
from conformance.spec import built_in


def coo(indices: Tensor, entries: Tensor, side: int) -> Tensor:
    return torch.sparse_coo_tensor(indices, entries, (side, side + 1), check_invariants=False)


def _to_dense_cases(draw: Draw) -> Arguments:
    """The entries are in no order, and many share a place."""
    side = draw.size("side", (3, 1, 2, 8, 33, 100), most=500)
    count = 0 if draw.flag("no entries", one_in=20) else draw.size("entries", shapes.WIDTHS)
    spread = values.below(side, draw.choice("index values", values.INDEX_SPREADS))
    indices = draw.tensor("indices", (2, count), torch.int64, spread, layout="contiguous")
    kind = draw.choice("values", (values.normal, values.small_integers))
    # Sparse tensors do not keep the flags of a lazy view.
    layout = "stepped" if draw.layout in ("lazy", "far") else draw.layout
    entries = draw.tensor("entries", (count,), values=kind, layout=layout)
    return call(Assembled(coo, (indices, entries, side)))


def _duplicates_allowance(answer: Answer, input: Tensor) -> Tensor:
    ones = torch.ones_like(input._values())
    steps = torch.sparse_coo_tensor(input._indices(), ones, input.shape).to_dense()
    return sum_error(answer, steps, torch.finfo(answer.dtype))


built_in(
    "sparse.to_dense",
    reference=torch.Tensor.to_dense,
    cases=_to_dense_cases,
    dtypes=(torch.float32, torch.float64, torch.int32, torch.int64),
    judge=within(_duplicates_allowance, "1 ulp + n·eps·Σ|terms|, and exact on small integers"),
    repeats=False,
)
