"""What the specs of all ops that take an index share."""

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
from conformance.spec import Invalid
from conformance.specs.common import HUGE_ROWS, bad_dim, huge_matrix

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


def indices_along_dim(input: Recipe, dim: int, **others: Any) -> dict[str, values.Values]:
    return {"index": values.below(shapes.size_at(input.shape, dim))}


def listed_index(
    draw: Draw, shape: Shape, *numbers: int, dtype: torch.dtype = torch.int64
) -> Recipe:
    return draw.tensor("index", shape, dtype, values.listed(*numbers), layout="contiguous")


def mismatched_dtype(draw: Draw) -> torch.dtype:
    return torch.float32 if draw.dtype is torch.float64 else torch.float64


def index_errors(index_shape: Shape, *, with_source: bool = False) -> dict[str, Invalid]:
    """For ops that are called as `op(input, dim, index)`, perhaps with a source after that."""

    def rest(draw: Draw, *numbers: int, dtype: torch.dtype = torch.int64) -> tuple[Recipe, ...]:
        source = [draw.tensor("src", index_shape, layout="contiguous")] if with_source else []
        return (listed_index(draw, index_shape, *numbers, dtype=dtype), *source)

    def with_index(*numbers: int, dtype: torch.dtype = torch.int64) -> Callable[[Draw], Arguments]:
        return lambda draw: call(
            draw.tensor("input", (5, 64), lead=True), 0, *rest(draw, *numbers, dtype=dtype)
        )

    return {
        "index one too large": Invalid(with_index(0, 4, 5), OUT_OF_RANGE, names="index"),
        "index past 32 bits": Invalid(with_index(2**32 + 1, 2), OUT_OF_RANGE, names="index"),
        "negative index": Invalid(with_index(1, -1), OUT_OF_RANGE, names="index"),
        "float index": Invalid(with_index(0, dtype=torch.float32), RuntimeError, names="index"),
        "dim": bad_dim(after=lambda draw: rest(draw, 0)),
    }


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
