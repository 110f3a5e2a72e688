"""Specs for the ops that read at positions given by one tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from conformance import shapes, values
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, by_bits, huge_matrix
from conformance.specs.indexing.common import (
    MOVED_VALUES,
    OUT_OF_RANGE,
    along_dim,
    from_either_end,
    huge_along_rows,
    index_errors,
    indices_along_dim,
    listed_index,
    pick_count,
)
from tuned_kernels.runtime.dtypes import INDICES


def _gather(input: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return by_bits(lambda source: torch.gather(source, dim, index.long()), input)


def _huge_gather(draw: Draw) -> Arguments:
    input, dim, index = huge_along_rows(draw, picks=40)
    return Arguments((input, dim, index), split=(input, index))


def _gather_with(shape: Shape) -> Invalid:
    return Invalid(
        lambda draw: call(draw.tensor("input", (3, 4), lead=True), 0, listed_index(draw, shape, 0)),
        RuntimeError,
        names="index",
    )


built_in(
    "gather",
    reference=_gather,
    baseline=torch.gather,
    cases=lambda draw: call(*along_dim(draw, draw.choice("values", MOVED_VALUES))),
    dtypes=EVERY_DTYPE,
    out=True,
    fill=indices_along_dim,
    errors={
        **index_errors((3, 40)),
        "ranks differ": _gather_with((3,)),
        "index too wide": _gather_with((3, 5)),
    },
    huge={"source": _huge_gather},
    light=True,
)


def _entries(draw: Draw, beside: int) -> Shape:
    """The shape of an array of indices, each of which selects `beside` elements."""
    rank = draw.choice("index rank", (1, 1, 2, 3, 0))
    leading = (2, 3)[: max(rank - 1, 0)]
    return (*leading, pick_count(draw, beside * math.prod(leading))) if rank else ()


def _gather_nd_cases(draw: Draw) -> Arguments:
    shape, _ = shapes.shape_and_dim(draw, shapes.RANKS[:-1], empty_width=False)
    input = draw.tensor("input", shape, values=draw.choice("values", MOVED_VALUES), lead=True)
    batch_dims = draw.choice("batch_dims", (0, *range(min(len(shape), 3))))
    depth = draw.choice("depth", (*range(1, min(len(shape) - batch_dims, 4) + 1), 0))
    chosen = shape[batch_dims : batch_dims + depth]
    beside = math.prod((*shape[:batch_dims], *shape[batch_dims + depth :]))
    entries = _entries(draw, beside) if all(chosen) else (0,)
    dtype = draw.choice("index dtype", INDICES if draw.extended else INDICES[:2])
    # Coordinates that an expanded index shares between columns must suit every one of them.
    layout = draw.choice("index layout", ("contiguous", "transposed", "sliced", "stepped"))
    index_shape = (*shape[:batch_dims], *entries, depth)
    index = draw.tensor("index", index_shape, dtype, from_either_end(*chosen), layout=layout)
    return call(input, index, batch_dims) if batch_dims else call(input, index)


def _gather_nd(input: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    entries = index.shape[:-1]
    grids = torch.meshgrid(
        *(torch.arange(n, device=index.device) for n in (1, *entries)), indexing="ij"
    )
    key = (*grids[: batch_dims + 1], *index.long()[None].unbind(-1))
    return by_bits(lambda source: source[None][key][0].contiguous(), input)


def _coordinates(input: Recipe, index: Recipe, batch_dims: int = 0) -> dict[str, values.Values]:
    return {"index": from_either_end(*input.shape[batch_dims:][: index.shape[-1]])}


def _gather_nd_with(shape: Shape, *numbers: int, **kwargs: Any) -> Any:
    return lambda draw: call(
        draw.tensor("input", (3, 4), lead=True), listed_index(draw, shape, *numbers), **kwargs
    )


built_in(
    "gather_nd",
    reference=_gather_nd,
    baseline=lambda input, index: input[index.unbind(-1)],
    cases=_gather_nd_cases,
    dtypes=EVERY_DTYPE,
    fill=_coordinates,
    errors={
        "first coordinate": Invalid(_gather_nd_with((5, 2), 3, 0), OUT_OF_RANGE, names="index"),
        "last coordinate": Invalid(_gather_nd_with((5, 2), 2, -5), OUT_OF_RANGE, names="index"),
        "too many coordinates": Invalid(_gather_nd_with((5, 3), 0), IndexError, names="index"),
        "batch sizes": Invalid(
            _gather_nd_with((2, 1), 0, batch_dims=1), RuntimeError, names="index"
        ),
        "batch_dims": Invalid(
            _gather_nd_with((3, 1), 0, batch_dims=2), IndexError, names="batch_dims"
        ),
    },
    light=True,
)


def _embedding_cases(draw: Draw) -> Arguments:
    rows, width = shapes.shape(draw, (2,))
    kind = draw.choice("values", MOVED_VALUES)
    weight = draw.tensor("weight", (rows, width), values=kind, lead=True)
    input = draw.index("input", _entries(draw, width) if rows else (0,), rows)
    if rows and draw.flag("padding_idx", one_in=4):
        return call(input, weight, padding_idx=-1)
    return call(input, weight)


def _embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return by_bits(lambda rows: functional.embedding(input.long(), rows, *args, **kwargs), weight)


def _embedding_with(
    *numbers: int, shape: Shape = (5, 64), dtype: torch.dtype = torch.int64, **kwargs: Any
) -> Any:
    return lambda draw: call(
        listed_index(draw, (2, 3), *numbers, dtype=dtype),
        draw.tensor("weight", shape, lead=True),
        **kwargs,
    )


def _huge_embedding(draw: Draw) -> Arguments:
    like = huge_matrix(draw, "weight")
    weight = draw.tensor("weight", (1000, like.shape[1]), like.dtype, layout="contiguous")
    input = draw.tensor("input", (HUGE_ROWS,), torch.int32, values.below(1000), layout="contiguous")
    return Arguments((input, weight), split=(input,))


built_in(
    "embedding",
    reference=_embedding,
    baseline=functional.embedding,
    cases=_embedding_cases,
    dtypes=EVERY_DTYPE,
    fill=lambda weight, **others: {"input": values.below(weight.shape[0])},
    errors={
        "index one too large": Invalid(_embedding_with(0, 5), OUT_OF_RANGE, names="index"),
        "negative index": Invalid(_embedding_with(0, -1), OUT_OF_RANGE, names="index"),
        "float index": Invalid(
            _embedding_with(0, dtype=torch.float32), RuntimeError, names="input"
        ),
        "vector for weight": Invalid(_embedding_with(0, shape=(5,)), RuntimeError, names="weight"),
        "padding_idx": Invalid(
            _embedding_with(0, padding_idx=5), AssertionError, names="padding_idx"
        ),
    },
    huge={"result": _huge_embedding},
    light=True,
)
