"""The spec of `index_select`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, by_bits, huge_matrix
from conformance.specs.indexing.common import (
    MOVED_VALUES,
    index_errors,
    indices_along_dim,
    listed_index,
    pick_count,
)


def _index_select_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    rank = max(len(shape), 1)
    dim = draw.choice("dim", (*[0] * rank, *range(1, rank), *range(-rank, 0)))
    input = draw.tensor("input", shape, values=draw.choice("values", MOVED_VALUES), lead=True)
    rows = shapes.size_at(shape, dim)
    picks = 1 if not shape else rows and pick_count(draw, math.prod(shape) // rows)
    index_shape = () if picks == 1 and draw.flag("0-d index") else (picks,)
    return call(input, dim, draw.index("index", index_shape, rows))


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return by_bits(lambda source: torch.index_select(source, dim, index.long()), input)


def _huge_source(draw: Draw) -> Arguments:
    """An int32 index whose product with the row length passes 2^31."""
    input = huge_matrix(draw, "input")
    ends = values.below(HUGE_ROWS, "ends")
    index = draw.tensor("index", (1000,), torch.int32, ends, layout="contiguous")
    return Arguments((input, 0, index), split=(index,))


def _huge_result(draw: Draw) -> Arguments:
    like = huge_matrix(draw, "input")
    input = draw.tensor("input", (1000, like.shape[1]), like.dtype, layout="contiguous")
    index = draw.tensor("index", (HUGE_ROWS,), torch.int64, values.below(1000), layout="contiguous")
    return Arguments((input, 0, index), split=(index,))


built_in(
    "index_select",
    reference=_index_select,
    baseline=torch.index_select,
    cases=_index_select_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    fill=indices_along_dim,
    errors={
        **index_errors((3,)),
        "matrix for index": Invalid(
            lambda draw: call(
                draw.tensor("input", (3, 4), lead=True), 0, listed_index(draw, (2, 2), 0)
            ),
            IndexError,
            names="index",
        ),
    },
    huge={"source": _huge_source, "result": _huge_result},
)
