"""Specs for ops that read or write at positions given by a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, satisfies, sum_error, within
from conformance.comparison import require
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.memory import bits, resolved
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, bad_dim, by_bits, huge_matrix
from tuned_kernels.runtime.dtypes import NUMBERS

OUT_OF_RANGE = (IndexError, RuntimeError)

_MOVED_VALUES = (values.normal, values.special)
_PICKS = (5, 1, 2, 3, 8, 17, 33, 64, 130, 257, 1025)


def _pick_count(draw: Draw, beside: int) -> int:
    if draw.flag("empty index", one_in=25):
        return 0
    options = (shapes.MANY_ROWS,) if beside <= 4 and draw.flag("long index", one_in=4) else _PICKS
    return shapes.size_within(draw, "picks", options, beside)


def _index_select_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    rank = max(len(shape), 1)
    dim = draw.choice("dim", (*[0] * rank, *range(1, rank), *range(-rank, 0)))
    input = draw.tensor("input", shape, values=draw.choice("values", _MOVED_VALUES), lead=True)
    rows = shapes.size_at(shape, dim)
    picks = 1 if not shape else rows and _pick_count(draw, math.prod(shape) // rows)
    index_shape = () if picks == 1 and draw.flag("0-d index") else (picks,)
    return call(input, dim, draw.index("index", index_shape, rows))


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return by_bits(lambda source: torch.index_select(source, dim, index.long()), input)


def _indices_along_dim(input: Recipe, dim: int, **others: Any) -> dict[str, values.Values]:
    return {"index": values.below(shapes.size_at(input.shape, dim))}


def _listed(draw: Draw, shape: Shape, *numbers: int, dtype: torch.dtype = torch.int64) -> Recipe:
    return draw.tensor("index", shape, dtype, values.listed(*numbers), layout="contiguous")


def _index_errors(
    index_shape: Shape, *, with_source: bool = False, wraps: bool = False
) -> dict[str, Invalid]:
    """For ops that are called as `op(input, dim, index)`, perhaps with a source after that."""

    def rest(draw: Draw, *numbers: int, dtype: torch.dtype = torch.int64) -> tuple[Recipe, ...]:
        source = [draw.tensor("src", index_shape, layout="contiguous")] if with_source else []
        return (_listed(draw, index_shape, *numbers, dtype=dtype), *source)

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


built_in(
    "index_select",
    reference=_index_select,
    peer=torch.index_select,
    cases=_index_select_cases,
    dtypes=EVERY_DTYPE,
    out=True,
    fill=_indices_along_dim,
    errors={
        **_index_errors((3,)),
        "matrix for index": Invalid(
            lambda draw: call(draw.tensor("input", (3, 4), lead=True), 0, _listed(draw, (2, 2), 0)),
            IndexError,
            names="index",
        ),
    },
    huge={"source": _huge_source, "result": _huge_result},
)


def _along_dim(draw: Draw, kind: values.Values) -> tuple[Recipe, int, Recipe]:
    """An input, a dimension, and an index of the input's rank that is no larger elsewhere."""
    shape, dim = shapes.shape_and_dim(draw, shapes.RANKS[:-1], empty_width=False)
    input = draw.tensor("input", shape, values=kind, along=dim, lead=True)
    picks = _pick_count(draw, math.prod(shape) // shape[dim])
    smaller = draw.flag("index is smaller elsewhere", one_in=4)
    index_shape = shapes.resized(tuple(n - (smaller and n > 1) for n in shape), dim, picks)
    index = draw.index("index", index_shape, shape[dim], torch_takes=(torch.int64,), along=dim)
    return input, dim, index


def _gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return by_bits(lambda source: torch.gather(source, dim, index.long()), input)


built_in(
    "gather",
    reference=_gather,
    peer=torch.gather,
    cases=lambda draw: call(*_along_dim(draw, draw.choice("values", _MOVED_VALUES))),
    dtypes=EVERY_DTYPE,
    out=True,
    fill=_indices_along_dim,
    errors=_index_errors((3, 2)),
)


def _scatter_cases(*kinds: values.Values) -> Callable[[Draw], Arguments]:
    def cases(draw: Draw) -> Arguments:
        kind = draw.choice("values", kinds)
        input, dim, index = _along_dim(draw, kind)
        larger = draw.flag("src is larger than index", one_in=4)
        shape = [size + (larger and size > 1) for size in index.shape]
        source = draw.tensor("src", shape, values=kind, along=dim)
        return call(input, dim, index, source)

    return cases


def _scatter(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return by_bits(lambda a, b: torch.scatter(a, dim, index.long(), b), input, src)


def _holds_one_source(
    got: Sequence[Tensor], input: Tensor, dim: int, index: Tensor, src: Tensor
) -> None:
    """Of the sources that name one target, any may win."""

    def same(first: Tensor, second: Tensor) -> Tensor:
        equal = bits(resolved(first)) == bits(resolved(second))
        return equal.all(-1) if first.is_complex() else equal

    (result,), index = got, index.long()
    used = src[tuple(map(slice, index.shape))]
    counts = torch.zeros(input.shape, dtype=torch.int64, device=input.device)
    sources = counts.scatter_add(dim, index, torch.ones_like(index))
    winners = counts.scatter_add(dim, index, same(_gather(result, dim, index), used).long())
    holds = torch.where(sources > 0, winners > 0, same(result, input))
    require(holds, result, "one of the sources for that place, or the input where there is none")


built_in(
    "scatter",
    reference=_scatter,
    peer=torch.scatter,
    cases=_scatter_cases(values.normal, values.small_integers),
    dtypes=EVERY_DTYPE,
    judge=satisfies(_holds_one_source),
    repeats=False,
    fill=_indices_along_dim,
    errors=_index_errors((3, 2), with_source=True),
)


def _atomic_allowance(
    answer: Answer, input: Tensor, dim: int, index: Tensor, src: Tensor
) -> Tensor:
    """An atomic rounds to the output's dtype at each step, where errors need not cancel."""
    ones = torch.ones(index.shape, dtype=torch.float64, device=index.device)
    steps = ones.new_zeros(input.shape).scatter_add(dim, index.long(), ones)
    return sum_error(answer, steps, torch.finfo(answer.dtype))


built_in(
    "scatter_add",
    reference=lambda input, dim, index, src: torch.scatter_add(input, dim, index.long(), src),
    peer=torch.scatter_add,
    cases=_scatter_cases(values.normal, values.small_integers, values.ones, values.some_nan),
    dtypes=NUMBERS,
    judge=within(_atomic_allowance, "1 ulp + n·eps·Σ|terms|, and exact on small integers"),
    repeats=False,
    fill=_indices_along_dim,
    errors=_index_errors((3, 2), with_source=True),
)
