"""Specs for 2:4 sparsity."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import summed
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.sparse import cases as cases
from conformance.values import Fill, Values
from tuned_kernels.runtime.dtypes import FLOATS
from tuned_kernels.runtime.layout import ceil_div

# From (band, half, row, patch, sixteenth, group) to the order of the bits: see `pruned.cuh`.
_PATCHES = (0, 3, 2, 4, 1, 5)
_FIRST_TWO = 0b0100


def _prune(input: Tensor) -> tuple[Tensor, Tensor]:
    rows, depth = input.shape
    groups = input.reshape(rows, depth // 4, 4)
    kept = groups.abs().argsort(dim=-1, descending=True, stable=True)[..., :2].sort().values
    bands, patches = ceil_div(rows, 16), ceil_div(depth, 64)
    pairs = kept.new_full((16 * bands, 16 * patches), _FIRST_TWO)
    pairs[:rows, : depth // 4] = kept[..., 0] + 4 * kept[..., 1]
    nibbles = (
        pairs.view(bands, 2, 8, patches, 4, 4).permute(_PATCHES).reshape(bands, 32 * patches, 8)
    )
    positions = (nibbles << 4 * torch.arange(8, device=input.device)).sum(-1).int()
    return groups.gather(-1, kept).reshape(rows, depth // 2).contiguous(), positions


def _spread(input: Sequence[Tensor]) -> Tensor:
    kept, positions = input
    rows, groups, (bands, words) = len(kept), kept.shape[1] // 2, positions.shape
    nibbles = positions[..., None] >> 4 * torch.arange(8, device=kept.device) & 15
    order = [_PATCHES.index(dim) for dim in range(6)]
    pairs = (
        nibbles.reshape(bands, words // 32, 8, 4, 2, 4)
        .permute(order)
        .reshape(16 * bands, words // 2)
    )
    places = torch.stack((pairs & 3, pairs >> 2), -1)[:rows, :groups]
    whole = kept.new_zeros(rows, groups, 4).scatter(-1, places, kept.reshape(rows, groups, 2))
    return whole.view(rows, 4 * groups)


def rising_pairs(fill: Fill) -> Tensor:
    pairs = torch.tensor([low + 4 * high for high in range(4) for low in range(high)])
    return sum((fill.among(pairs) << 4 * n for n in range(1, 8)), fill.among(pairs))


def _pruned(
    draw: Draw, rows: int, depth: int, kind: Values = values.normal
) -> tuple[Recipe, Recipe]:
    shape = ceil_div(rows, 16), 32 * ceil_div(depth, 64)
    return (
        draw.tensor("input[0]", (rows, depth // 2), values=kind, lead=True),
        draw.tensor("input[1]", shape, torch.int32, rising_pairs),
    )


def _pruned_shape(draw: Draw) -> tuple[int, int]:
    rows = cases.side(draw, "rows", (16, 1, 7, 17, 64, 130, 264, 0))
    return rows, 4 * cases.side(draw, "groups", (16, 4, 1, 3, 12, 17, 36, 100, 0))


def _matmul_cases(draw: Draw) -> Arguments:
    (rows, depth), columns = _pruned_shape(draw), cases.side(draw, "columns", (8, 1, 5, 40, 136, 0))
    input = _pruned(draw, rows, depth, draw.choice("values", (*cases.FINITE, values.spike)))
    layout = "transposed" if draw.flag("other is transposed", one_in=3) else None
    kind = draw.choice("other values", cases.FINITE)
    return call(input, draw.tensor("other", (depth, columns), values=kind, layout=layout))


def _mismatched(draw: Draw) -> tuple[Recipe, Recipe]:
    return _pruned(draw, 17, 64)[0], _pruned(draw, 16, 64)[1]


built_in(
    "sparse.prune_24",
    reference=_prune,
    cases=lambda draw: call(
        draw.tensor(
            "input", _pruned_shape(draw), values=draw.choice("values", cases.VALUES), lead=True
        )
    ),
    errors={
        "columns": Invalid(
            lambda draw: call(draw.tensor("input", (3, 6))), RuntimeError, names="input"
        )
    },
    light=True,
)
built_in(
    "sparse.to_dense_24",
    reference=_spread,
    cases=lambda draw: call(
        _pruned(draw, *_pruned_shape(draw), draw.choice("values", cases.VALUES))
    ),
    errors={"shapes": Invalid(lambda draw: call(_mismatched(draw)), RuntimeError, names="input")},
    fill=lambda input: {"input[1]": rising_pairs},
    typical=lambda draw, rows, width: call(_pruned(draw, rows, width)),
    light=True,
)
built_in(
    "sparse.matmul_24",
    reference=lambda input, other: _spread(input) @ other.contiguous(),
    cases=_matmul_cases,
    dtypes=FLOATS,
    judge=summed(lambda input, other: len(other) // 2),
    errors={
        "shapes": Invalid(
            lambda draw: call(_mismatched(draw), draw.tensor("other", (64, 8))),
            RuntimeError,
            names="input",
        ),
        "inner sizes": Invalid(
            lambda draw: call(_pruned(draw, 16, 64), draw.tensor("other", (32, 8))),
            RuntimeError,
            names="other",
        ),
    },
    fill=lambda input, other: {"input[1]": rising_pairs},
    typical=lambda draw, rows, width: call(
        _pruned(draw, width, width), draw.tensor("other", (width, rows))
    ),
    light=True,
)
