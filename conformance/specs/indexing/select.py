"""The spec of `index_select`, and what all specs of ops that take an index share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, bad_dim, by_bits, huge_matrix

OUT_OF_RANGE = (IndexError, RuntimeError)

MOVED_VALUES = (values.normal, values.special)
_PICKS = (5, 1, 2, 3, 8, 17, 33, 64, 130, 257, 1025)


def pick_count(draw: Draw, beside: int) -> int:
    if draw.flag("empty index", one_in=25):
        return 0
    options = (shapes.MANY_ROWS,) if beside <= 4 and draw.flag("long index", one_in=4) else _PICKS
    return shapes.size_within(draw, "picks", options, beside)


def from_either_end(*sizes: int) -> values.Values:
    """Indices, negative ones too if their dtype has any. Several sizes are those of the columns."""

    def indices(fill: values.Fill) -> Tensor:
        limits = torch.tensor(sizes, device=fill.generator.device).squeeze()
        limits = limits.clamp(max=torch.iinfo(fill.dtype).max)
        drawn = fill.integers(0, 2**40)
        return drawn % (2 * limits) - limits if fill.dtype.is_signed else drawn % limits

    indices.__name__ = f"indices into sizes {list(sizes)} from either end"
    return indices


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


def indices_along_dim(input: Recipe, dim: int, **others: Any) -> dict[str, values.Values]:
    return {"index": values.below(shapes.size_at(input.shape, dim))}


def listed_index(
    draw: Draw, shape: Shape, *numbers: int, dtype: torch.dtype = torch.int64
) -> Recipe:
    return draw.tensor("index", shape, dtype, values.listed(*numbers), layout="contiguous")


def another_dtype(draw: Draw) -> torch.dtype:
    return torch.float32 if draw.dtype is torch.float64 else torch.float64


def index_errors(
    index_shape: Shape, *, with_source: bool = False, wraps: bool = False
) -> dict[str, Invalid]:
    """For ops that are called as `op(input, dim, index)`, perhaps with a source after that."""

    def rest(draw: Draw, *numbers: int, dtype: torch.dtype = torch.int64) -> tuple[Recipe, ...]:
        source = [draw.tensor("src", index_shape, layout="contiguous")] if with_source else []
        return (listed_index(draw, index_shape, *numbers, dtype=dtype), *source)

    def with_index(*numbers: int, dtype: torch.dtype = torch.int64) -> Callable[[Draw], Arguments]:
        return lambda draw: call(
            draw.tensor("input", (5, 64), lead=True), 0, *rest(draw, *numbers, dtype=dtype)
        )

    negative = Invalid(with_index(1, -1), OUT_OF_RANGE, names="index")
    return {
        "index one too large": Invalid(with_index(0, 4, 5), OUT_OF_RANGE, names="index"),
        "index past 32 bits": Invalid(with_index(2**32 + 1, 2), OUT_OF_RANGE, names="index"),
        **({} if wraps else {"negative index": negative}),
        "float index": Invalid(with_index(0, dtype=torch.float32), RuntimeError, names="index"),
        "dim": bad_dim(after=lambda draw: rest(draw, 0)),
    }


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


def along_dim(draw: Draw, kind: values.Values) -> tuple[Recipe, int, Recipe]:
    """An input, a dimension, and an index of the input's rank that is no larger elsewhere."""
    shape, dim = shapes.shape_and_dim(draw, empty_width=False)
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    size = shapes.size_at(shape, dim)
    picks = pick_count(draw, math.prod(shape) // size)
    smaller = draw.flag("index is smaller elsewhere", one_in=4)
    index_shape = shapes.resized(tuple(n - (smaller and n > 1) for n in shape), dim, picks)
    if len(shape) > 1 and draw.flag("index is an expanded column", one_in=5):
        column = draw.index("index", (picks,), size, torch_takes=(torch.int64,))
        strides = shapes.resized((0,) * len(shape), dim, column.strides[0])
        return input, dim, replace(column, shape=index_shape, strides=strides)
    return input, dim, draw.index("index", index_shape, size, torch_takes=(torch.int64,), along=dim)


def huge_along_rows(draw: Draw, picks: int) -> tuple[Recipe, int, Recipe]:
    """A matrix past 2^31 elements, and an index into each of its rows."""
    input = huge_matrix(draw, "input")
    within_row = values.below(input.shape[1])
    index = draw.tensor("index", (HUGE_ROWS, picks), torch.int64, within_row, layout="contiguous")
    return input, 1, index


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
