"""The scatters, from `scatter` to `index_put`: the rules for their arguments.

Each returns an updated copy of `input`, or with `out=input` updates it in place. An index out of
range is an `IndexError`, which on a GPU stops the stream.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tuned_kernels.indexing.key_reader import KeyReader
from tuned_kernels.indexing.keys import Pattern, split_key
from tuned_kernels.indexing.places import check_covers, elements_along, slices_along, with_a_dim
from tuned_kernels.indexing.scatter_problem import Rule
from tuned_kernels.indexing.scatter_template import Scatter, Update
from tuned_kernels.runtime import layout
from tuned_kernels.runtime.operands import (
    Number,
    Operand,
    TensorInfo,
    as_number,
    check_index_dtype,
    require_tensor,
    wrap_dim,
)
from tuned_kernels.runtime.parsing import flag
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.route import Aten

_SCATTER_RULES: Mapping[str | None, Rule] = {None: "assign", "add": "sum", "multiply": "prod"}
_REDUCTIONS: Mapping[str | None, Rule] = {
    **{"sum": "sum", "prod": "prod", "mean": "mean", "amax": "amax", "amin": "amin"},
    **{"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"},
}


def _rule(op: str, reduce: object, rules: Mapping[str | None, Rule]) -> Rule:
    if not isinstance(reduce, str | None):
        raise TypeError(f"{op}: reduce must be a string, not {type(reduce).__name__}")
    if reduce not in rules:
        choices = ", ".join(filter(None, rules))
        raise RuntimeError(f"{op}: reduce is {reduce!r}, and must be one of {choices}")
    return rules[reduce]


def _elements(op: str, operands: Sequence[Operand], dim: object, rule: Rule) -> Update:
    input, index = (require_tensor(op, operand) for operand in operands[:2])
    places, source = elements_along(op, input, wrap_dim(op, dim, input), index), operands[2]
    if isinstance(source, TensorInfo):
        if index.numel:
            check_covers(op, source, index, apart_from=None)
        strides = with_a_dim(source).strides if index.numel else index.strides
        source = replace(source, strides=strides[: len(index.shape)])
    return Update(input, places, source, rule)


def _interpret_scatter(op: str, operands: Sequence[Operand], dim: object, reduce: object) -> Update:
    return _elements(op, operands, dim, _rule(op, reduce, _SCATTER_RULES))


def _interpret_scatter_reduce(
    op: str,
    operands: Sequence[Operand],
    dim: object,
    reduce: object = "sum",
    include_self: object = True,
) -> Update:
    require_tensor(op, operands[2])
    update = _elements(op, operands, dim, _rule(op, reduce, _REDUCTIONS))
    return replace(update, include_self=flag(op, "include_self", include_self))


_BY_ELEMENT = ("input", "index", "src")
_scatter = Scatter("scatter", _interpret_scatter, operands=_BY_ELEMENT, options=("dim", "reduce"))
_scatter_add = Scatter(
    "scatter_add", _interpret_scatter_reduce, operands=_BY_ELEMENT, options=("dim",)
)
_scatter_reduce = Scatter(
    "scatter_reduce",
    _interpret_scatter_reduce,
    operands=_BY_ELEMENT,
    options=("dim", "reduce", "include_self"),
)


@operation(gradient="indexing.SCATTER")
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input` with `src` written at the positions in `dim` that `index` holds, as `torch.scatter`.

    `src` is a tensor or a number, which may also be given as `value`. Of several values for one
    place any may win, and under deterministic algorithms the last does. With a `reduce` of "add"
    or "multiply", all of them count.
    """
    if (src is None) is (value is None):
        raise TypeError("scatter: give either src or value")
    return _scatter((input, index, value if src is None else src), dim, reduce, out=out)


@operation(gradient="indexing.SCATTER_ADD", aten=Aten("scatter_add", in_place=True))
def scatter_add(
    input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`input` plus `src` at the positions in `dim` that `index` holds, as `torch.scatter_add`.

    All the values for one place are added, in a fixed order only under deterministic algorithms.
    """
    return _scatter_add((input, index, src), dim, out=out)


@operation(gradient="indexing.SCATTER_REDUCE")
def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`scatter_add` for "sum", "prod", "mean", "amax" or "amin", as `torch.scatter_reduce`.

    Without `include_self`, a place that receives any value drops its own. A mean of integers is
    rounded down, and a NaN wins any comparison.
    """
    return _scatter_reduce((input, index, src), dim, reduce, include_self, out=out)


def _slices(
    op: str, operands: Sequence[Operand], dim: object, wrong_count: type[Exception]
) -> Update:
    input, index, source = (require_tensor(op, operand) for operand in operands[:3])
    dim = wrap_dim(op, dim, input)
    if len(index.shape) > 1:
        raise IndexError(f"{op}: index must be a vector, and has shape {list(index.shape)}")
    check_index_dtype(op, index)
    places, source = slices_along(with_a_dim(input), dim, with_a_dim(index)), with_a_dim(source)
    if source.shape != places.shape:
        has_count = len(source.shape) == len(places.shape) and source.shape[dim] == index.numel
        raise (RuntimeError if has_count else wrong_count)(
            f"{op}: source has shape {list(source.shape)}, and must have {list(places.shape)}: "
            f"that of input, with the length of index in dimension {dim}"
        )
    return Update(input, places, source)


def _interpret_index_add(op: str, operands: Sequence[Operand], dim: object) -> Update:
    alpha = as_number(operands[3]) if operands[3:] else None
    if isinstance(alpha, TensorInfo):
        raise TypeError(f"{op}: alpha must be a number, not a tensor")
    return replace(_slices(op, operands, dim, RuntimeError), rule="sum", factor=alpha)


def _interpret_index_copy(op: str, operands: Sequence[Operand], dim: object) -> Update:
    return _slices(op, operands, dim, IndexError)


_BY_SLICE = ("input", "index", "source")
_index_add = Scatter(
    "index_add",
    _interpret_index_add,
    operands=(*_BY_SLICE, "alpha"),
    options=("dim",),
    touches_part=True,
)
_index_copy = Scatter(
    "index_copy",
    _interpret_index_copy,
    operands=_BY_SLICE,
    options=("dim",),
    adds=False,
    touches_part=True,
)


@operation(gradient="indexing.INDEX_ADD", aten=Aten("index_add", in_place=True))
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input` plus `alpha * source` in the slices that `index` names, as `torch.index_add`.

    All the slices for one place are added, in a fixed order only under deterministic algorithms.
    """
    if type(alpha) is int and alpha == 1:
        return _index_add((input, index, source), dim, out=out)
    return _index_add((input, index, source, alpha), dim, out=out)


@operation(gradient="indexing.INDEX_COPY", aten="index_copy")
def index_copy(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`input` with `source` in the slices along `dim` that `index` names, as `torch.index_copy`.

    Where a slice is named twice, each of its elements may come from either source. Under
    deterministic algorithms the last wins.
    """
    return _index_copy((input, index, source), dim, out=out)


def _interpret_index_put(
    op: str, operands: Sequence[Operand], pattern: Pattern, accumulate: object
) -> Update:
    x, values = require_tensor(op, operands[0]), operands[1]
    key = KeyReader(op, x, pattern, operands[2:])
    places = key.places
    if x.device.type != "cpu" or values.dtype != x.dtype:
        values = as_number(values)
    if isinstance(values, TensorInfo):
        values = _expanded(op, values, places.shape)
    rule: Rule = "sum" if flag(op, "accumulate", accumulate) else "assign"
    strides = layout.preserved_strides(x)
    must_fit = kind(x.dtype) < 2  # In an assignment, a float rounds to infinity.
    return Update(
        x, places, values, rule, strides=strides, encoders=key.encoders, must_fit=must_fit
    )


def _expanded(op: str, values: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    """As in an assignment, `values` may also have extra leading dimensions of size 1."""
    extra = max(len(values.shape) - len(shape), 0)
    wanted = (*[1] * extra, *shape)
    if not layout.broadcasts_to(values.shape, wanted):
        raise RuntimeError(
            f"{op}: values has shape {list(values.shape)}, which does not broadcast to "
            f"{list(shape)}, the shape that key selects"
        )
    return replace(values, strides=layout.broadcast_strides(values, wanted)[extra:])


_index_put = Scatter(
    "index_put",
    _interpret_index_put,
    operands=("x", "values", "*key"),
    options=("pattern", "accumulate"),
    touches_part=True,
)


@operation(gradient="indexing.INDEX_PUT")
def index_put(
    x: Tensor,
    key: Any,
    values: Tensor | Number,
    accumulate: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """A copy of `x` after `copy[key] = values`, for any key that `index` takes.

    Of several values for one place any may win, and under deterministic algorithms the last does.
    With `accumulate`, all of them are added to it.
    """
    pattern, operands, _ = split_key("index_put", x, key)
    return _index_put((x, values, *operands), pattern, accumulate, out=out)
