"""Specs for the ops that write at positions given by one tensor."""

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
from conformance.spec import Cases, Invalid, StrictGradient, built_in
from conformance.specs.common import EVERY_DTYPE, by_bits, huge_matrix
from conformance.specs.indexing.common import (
    along_dim,
    huge_along_rows,
    index_errors,
    indices_along_dim,
    listed_index,
    mismatched_dtype,
    pick_count,
)
from conformance.specs.indexing.updates import Update, judge_update, numbered, values_for
from tuned_kernels.runtime.dtypes import NUMBERS

_SCATTER_RULES = {None: "assign", "add": "sum", "multiply": "prod"}


def _written_out(index: Tensor) -> Tensor:
    """On the CPU, PyTorch takes an expanded index to cover whole rows, and misplaces others."""
    return index.long().contiguous()


def _scatter_spec(name: str, describe: Callable[..., Update], **fields: Any) -> None:
    built_in(
        name,
        baseline=getattr(torch, name),
        judge=judge_update(describe),
        out=True,
        repeats=False,
        fill=indices_along_dim,
        light=True,
        **fields,
    )


def _by_element(draw: Draw, rule: str) -> tuple[Recipe, int, Recipe, Recipe]:
    kind = values_for(draw, rule)
    input, dim, index = along_dim(draw, kind)
    larger = draw.flag("src is larger than index", one_in=4)
    shape = [size + (larger and size > 1) for size in index.shape]
    return input, dim, index, draw.tensor("src", shape, values=kind, along=dim)


def _elements_update(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any,
    reduce: str = "sum",
    include_self: bool = True,
) -> Update:
    used = src[tuple(map(slice, index.shape))] if isinstance(src, Tensor) else src
    return Update(input, numbered(input).gather(dim, index.long()), used, reduce, include_self)


def _with_source(shape: Shape, *rest: Any, other_dtype: bool = False) -> Cases:
    """A call on a [3, 4] input, with an index of the same shape."""
    return lambda draw: call(
        draw.tensor("input", (3, 4), lead=True),
        0,
        listed_index(draw, (3, 4), 0),
        draw.tensor(
            "src", shape, mismatched_dtype(draw) if other_dtype else None, layout="contiguous"
        ),
        *rest,
    )


def _element_errors(*rest: Any) -> dict[str, Invalid]:
    def with_rest(invalid: Invalid) -> Invalid:
        return replace(invalid, arguments=lambda draw: call(*invalid.arguments(draw).args, *rest))

    errors = {
        **index_errors((3, 2), with_source=True),
        "src too small": Invalid(_with_source((3, 3)), RuntimeError, names="src"),
        "src dtype": Invalid(_with_source((3, 4), other_dtype=True), RuntimeError, names="src"),
    }
    return {name: with_rest(invalid) for name, invalid in errors.items()}


def _scatter_cases(draw: Draw) -> Arguments:
    is_number = draw.dtype in NUMBERS
    reduce = draw.choice("reduce", (*[None] * 6, "add", "multiply") if is_number else (None,))
    input, dim, index, src = _by_element(draw, _SCATTER_RULES[reduce])
    number = True if draw.dtype is torch.bool else 3
    source = number if is_number and draw.flag("src is a number", one_in=4) else src
    return call(input, dim, index, source, **({"reduce": reduce} if reduce else {}))


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, **reduce: Any
) -> Tensor:
    source = value if src is None else src
    return by_bits(lambda a, b: torch.scatter(a, dim, index.long(), b, **reduce), input, source)


def _scatter_update(
    input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, reduce: Any = None
) -> Update:
    source = value if src is None else src
    return _elements_update(input, dim, index, source, _SCATTER_RULES[reduce])


_scatter_spec(
    "scatter",
    _scatter_update,
    reference=_scatter,
    cases=_scatter_cases,
    dtypes=EVERY_DTYPE,
    errors=_element_errors(),
)


def _huge_scatter(draw: Draw) -> Arguments:
    input, dim, index = huge_along_rows(draw, picks=8)
    src = draw.tensor("src", index.shape, input.dtype, layout="contiguous")
    return Arguments((input, dim, index, src), split=(input, index, src))


_scatter_spec(
    "scatter_add",
    _elements_update,
    reference=lambda input, dim, index, src: input.scatter_add(dim, _written_out(index), src),
    cases=lambda draw: call(*_by_element(draw, "sum")),
    dtypes=NUMBERS,
    errors=_element_errors(),
    huge={"target": _huge_scatter},
)


def _scatter_reduce_cases(draw: Draw) -> Arguments:
    dtype, rules = draw.dtype, ["sum", "prod"]
    rules += [] if dtype.is_complex else ["amax", "amin"]
    # PyTorch counts in the input's own dtype, which a narrow integer cannot do for long.
    can_count = draw.extended or dtype.is_floating_point or dtype.itemsize >= 4
    rules += ["mean"] if can_count and dtype is not torch.bool else []
    rule = draw.choice("reduce", rules)
    return call(*_by_element(draw, rule), rule, include_self=not draw.flag("drops own values"))


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    def reduced(input: Tensor, src: Tensor, reduce: str) -> Tensor:
        places = _written_out(index)
        return input.scatter_reduce(dim, places, src, reduce, include_self=include_self)

    if reduce != "mean" or input.is_floating_point() or input.is_complex():
        return reduced(input, src, reduce)
    counts = reduced(torch.ones_like(input).long(), torch.ones_like(src).long(), "sum")
    high = reduced(input.long() >> 32, src.long() >> 32, "sum")
    low = reduced(input.long() % 2**32, src.long() % 2**32, "sum")
    return (high // counts * 2**32 + (high % counts * 2**32 + low) // counts).to(input.dtype)


def _without_dropped_values(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """PyTorch shares an extreme's gradient with an old value that ties, though it was left out."""
    if reduce in ("amax", "amin") and not include_self:
        input = input.scatter(dim, _written_out(index), math.nan)
    return _scatter_reduce(input, dim, index, src, reduce, include_self)


_scatter_spec(
    "scatter_reduce",
    _elements_update,
    reference=_scatter_reduce,
    cases=_scatter_reduce_cases,
    strict_gradient=StrictGradient((values.ones,), _without_dropped_values),
    dtypes=NUMBERS,
    errors={
        **_element_errors("prod"),
        "reduce": Invalid(_with_source((3, 4), "median"), RuntimeError, names="reduce"),
    },
)


def _by_slice(draw: Draw, rule: str, *index_dtypes: torch.dtype) -> tuple[Any, ...]:
    shape, kind = shapes.shape(draw), values_for(draw, rule)
    rank = max(len(shape), 1)
    dim = draw.choice("dim", (*[0] * rank, *range(1, rank), *range(-rank, 0)))
    input, rows = draw.tensor("input", shape, values=kind, lead=True), shapes.size_at(shape, dim)
    picks = 1 if not shape else rows and pick_count(draw, math.prod(shape) // rows)
    index = draw.index("index", (picks,), rows, torch_takes=index_dtypes)
    return input, dim, index, draw.tensor("source", shapes.resized(shape, dim, picks), values=kind)


def _slices_update(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Update:
    return Update(input, numbered(input).index_select(dim, index.long()), source)


def _slice_errors(wrong_count: type[Exception]) -> dict[str, Invalid]:
    def with_index(index: Shape, source: Shape, *numbers: int) -> Cases:
        return lambda draw: call(
            draw.tensor("input", (5, 64), lead=True),
            0,
            listed_index(draw, index, *numbers),
            draw.tensor("source", source, layout="contiguous"),
        )

    bad_indices = {"index one too large": 5, "index past 32 bits": 2**32 + 1, "negative index": -1}
    return {
        **{
            name: Invalid(
                with_index((3,), (3, 64), 1, bad), (IndexError, RuntimeError), names="index"
            )
            for name, bad in bad_indices.items()
        },
        "matrix for index": Invalid(with_index((2, 2), (4, 64), 0), IndexError, names="index"),
        "too few slices": Invalid(with_index((3,), (2, 64), 0), wrong_count, names="source"),
        "narrow slices": Invalid(with_index((3,), (3, 63), 0), RuntimeError, names="source"),
    }


def _index_add_cases(draw: Draw) -> Arguments:
    alphas = (1, 1, 3, -2) if draw.dtype.is_signed else (1, 1, 3)
    alpha = draw.choice("alpha", alphas[:1] if draw.dtype is torch.bool else alphas)
    arguments = _by_slice(draw, "sum", torch.int64, torch.int32)
    return call(*arguments) if alpha == 1 else call(*arguments, alpha=alpha)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, **alpha: Any) -> Tensor:
    return torch.index_add(input, dim, index.long(), source, **alpha)


def _index_add_update(*arguments: Any, alpha: complex = 1) -> Update:
    update = _slices_update(*arguments)
    return update._replace(sources=alpha * update.sources, rule="sum")


_scatter_spec(
    "index_add",
    _index_add_update,
    reference=_index_add,
    cases=_index_add_cases,
    dtypes=NUMBERS,
    errors=_slice_errors(RuntimeError),
)


def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return by_bits(lambda a, b: torch.index_copy(a, dim, index.long(), b), input, source)


def _huge_index_copy(draw: Draw) -> Arguments:
    input, source = huge_matrix(draw, "input"), huge_matrix(draw, "source")
    width = input.shape[1]
    index = draw.tensor("index", (width,), torch.int64, values.below(width), layout="contiguous")
    return Arguments((input, 1, index, source), split=(input, source))


_scatter_spec(
    "index_copy",
    _slices_update,
    reference=_index_copy,
    cases=lambda draw: call(*_by_slice(draw, "assign", torch.int64)),
    dtypes=EVERY_DTYPE,
    errors=_slice_errors(IndexError),
    huge={"source": _huge_index_copy},
)
