"""Specs for `searchsorted`, `histc` and `unique`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import as_outputs, exact, ours_against, satisfies
from conformance.comparison import equal_or_nan, require
from conformance.draw import Draw
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Cases, Invalid, built_in
from conformance.specs.common import ORDER_VALUES, huge_matrix
from conformance.values import Fill, Values
from tuned_kernels._torch_compat import tree_map
from tuned_kernels.runtime.dtypes import REALS

_WITHOUT_NAN = (values.normal, values.small_integers, values.ones, values.spike, values.masked)


def _plain(
    draw: Draw, name: str, *shape: int, dtype: torch.dtype = torch.float32, of: Values = values.ones
) -> Recipe:
    return draw.tensor(name, shape, dtype, of, layout="contiguous")


def _sorted(kind: Values, *, descending: bool = False) -> Values:
    def in_order(fill: Fill) -> Tensor:
        return kind(fill).to(fill.dtype).sort(descending=descending).values

    in_order.__name__ = f"{kind.__name__}, {'descending' if descending else 'ascending'}"
    return in_order


def backwards(fill: Fill) -> Tensor:
    return fill.width - 1 - fill.columns()


def _search_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw, ranks=(1, 1, 1, 2, 2, 3))
    # PyTorch has no order for a sequence that holds NaN.
    kind = draw.choice("values", ORDER_VALUES if draw.extended else _WITHOUT_NAN)
    has_sorter = draw.flag("sorter", one_in=4)
    order = _sorted(kind, descending=has_sorter)
    sequence = draw.tensor("sorted_sequence", shape, values=order, lead=True)
    sides: Sequence[dict[str, Any]] = ({}, {"right": True}, {"side": "right"}, {"side": "left"})
    options = dict(draw.choice("side", dict(enumerate(sides))))
    if draw.flag("out_int32", one_in=4):
        options["out_int32"] = True
    if has_sorter:
        options["sorter"] = draw.tensor("sorter", shape, torch.int64, backwards)

    if len(shape) > 1:
        beside = torch.Size(shape[:-1]).numel()
        sought = (*shape[:-1], shapes.size_within(draw, "count", (3, 1, 33, 511, 512), beside))
    elif draw.flag("number", one_in=4):
        return call(sequence, draw.choice("value", (1, 0.5, -2, True, torch.nan)), **options)
    else:
        sought = draw.choice("input shape", ((7,), (), (0,), (3, 171), (2, 5, 7), (9001,)))
    dtype = draw.choice("input dtype", (*[draw.dtype] * 4, torch.float32, torch.int64))
    kind = draw.choice("input values", (kind, kind, values.special))
    return call(sequence, draw.tensor("input", sought, dtype, kind), **options)


def _search_with_nan_last(sorted_sequence: Tensor, input: Any, **options: Any) -> Tensor:
    """The numbers in a sequence come first, and the search is among those."""
    is_nan = sorted_sequence.isnan()
    if not is_nan.any():
        return torch.searchsorted(sorted_sequence, input, **options)
    found = torch.searchsorted(sorted_sequence.masked_fill(is_nan, torch.inf), input, **options)
    numbers = (~is_nan).sum(-1, keepdim=sorted_sequence.ndim > 1).to(found.dtype)
    is_right = options.get("right") or options.get("side") == "right"
    follows_nan = torch.as_tensor(input, device=found.device).isnan() & bool(is_right)
    return torch.where(follows_nan, found, found.minimum(numbers))


def _searching(draw: Draw, *shape: int, **options: Any) -> Arguments:
    return call(_plain(draw, "sorted_sequence", *shape), _plain(draw, "input", 2, 5), **options)


def _huge_search(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    sequence = _plain(draw, "sorted_sequence", 99, dtype=input.dtype, of=_sorted(values.normal))
    return Arguments((sequence, input), {"out_int32": True}, split=(input,))


def _sorter(draw: Draw, *indices: int, dtype: torch.dtype = torch.int64) -> Recipe:
    return _plain(draw, "sorter", len(indices), dtype=dtype, of=values.listed(*indices))


built_in(
    "searchsorted",
    reference=torch.searchsorted,
    cases=_search_cases,
    judge=ours_against(_search_with_nan_last, exact),
    dtypes=REALS,
    out=True,
    light=True,
    fill=lambda **arguments: {"sorted_sequence": _sorted(values.normal), "sorter": backwards},
    errors={
        "0-d sequence": Invalid(_searching, RuntimeError, names="sorted_sequence"),
        "other batch": Invalid(lambda draw: _searching(draw, 3, 5), RuntimeError, names="input"),
        "unknown side": Invalid(
            lambda draw: _searching(draw, 3, side="top"), RuntimeError, names="side"
        ),
        "both sides": Invalid(
            lambda draw: _searching(draw, 3, side="left", right=True), RuntimeError, names="side"
        ),
        "short sorter": Invalid(
            lambda draw: _searching(draw, 3, sorter=_sorter(draw, 0, 1)),
            RuntimeError,
            names="sorter",
        ),
        "int32 sorter": Invalid(
            lambda draw: _searching(draw, 2, sorter=_sorter(draw, 0, 1, dtype=torch.int32)),
            RuntimeError,
            names="sorter",
        ),
        "sorter out of range": Invalid(
            lambda draw: _searching(draw, 3, sorter=_sorter(draw, 0, 1, 3)),
            RuntimeError,
            names="index",
        ),
    },
    huge={"values": _huge_search},
)


def _histc_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    bins = draw.size("bins", (10, 1, 3, 100, 256, 8193, 20_000, 70_000), most=10**6)
    edges = draw.choice("range", ((), (-3, 3), (0, 64), (2, 2), (-1.25, 2.6), (-4000, 10**6)))
    kinds: Sequence[Values] = (values.normal, values.small_integers, values.ones, values.off_centre)
    if len(set(edges)) > 1:
        kinds = (*kinds, values.special)
    return call(
        draw.tensor("input", shape, values=draw.choice("values", kinds), lead=True), bins, *edges
    )


def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """PyTorch bins integers only on a GPU, and half types only on the CPU and in half precision."""
    if input.is_floating_point():
        computed = input.to(torch.promote_types(input.dtype, torch.float32))
        return torch.histc(computed, bins, min, max).to(input.dtype)
    return torch.histc(input.double(), bins, int(min), int(max)).long().to(input.dtype)


def _histc_untruncated(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.is_floating_point():
        return _histc(input, *args, **kwargs)
    return _histc(input.double(), *args, **kwargs).long().to(input.dtype)


def _counting(*args: Any, of: Values = values.ones) -> Cases:
    return lambda draw: call(_plain(draw, "input", 9, of=of), *args)


built_in(
    "histc",
    reference=_histc,
    baseline=torch.histc,
    cases=_histc_cases,
    judge=ours_against(_histc_untruncated, exact),
    dtypes=REALS,
    out=True,
    light=True,
    errors={
        "no bins": Invalid(_counting(0), RuntimeError, names="bins"),
        "reversed range": Invalid(_counting(4, 2, 1), RuntimeError, names="min"),
        "infinite range": Invalid(_counting(4, 0, torch.inf), RuntimeError, names="max"),
        "range of NaN": Invalid(
            _counting(4, of=values.listed(1, torch.nan)), RuntimeError, names="input"
        ),
    },
    huge={"elements": lambda draw: call(huge_matrix(draw, "input"), 37, -90, 90)},
)


# Around a power of two of slices, and around the width from which a warp compares them.
_UNIQUE_SHAPES = (
    *((9,), (), (1,), (0,), (3, 0), (255,), (256,), (8200,), (1, 5), (4, 4), (33, 2), (257, 3)),
    *((7, 63), (9, 64), (17, 70), (5, 3, 4), (2, 33, 3), (3, 2, 5, 2)),
)


def mostly_zero(fill: Fill) -> Tensor:
    """Slices of these often agree, or differ only far from their start."""
    return fill.one_in(max(fill.width, 2)) * fill.integers(1, 3)


def _unique_cases(draw: Draw) -> Arguments:
    """Most are small: a case runs under every variant of each op that `unique` calls."""
    shape = draw.choice("shape", _UNIQUE_SHAPES)
    options: dict[str, Any] = {
        name: True for name in ("return_inverse", "return_counts") if draw.flag(name)
    }
    kinds: Sequence[Values] = ORDER_VALUES
    if shape and all(shape) and draw.flag("by slices"):
        options["dim"] = draw.choice("dim", (0, -1, *range(1, len(shape))))
        # PyTorch has no order for slices that hold NaN.
        kinds = (mostly_zero, mostly_zero, *_WITHOUT_NAN)
    kind = draw.choice("values", kinds)
    return call(draw.tensor("input", shape, values=kind, lead=True), **options)


def _unique(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's slices are contiguous on CUDA, and on the CPU have `dim` outermost."""
    return tree_map(Tensor.contiguous, torch.unique(*args, **kwargs))


def _are_the_distinct_values(
    got: Sequence[Tensor],
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> None:
    """Which zero stands for both is open, and so is which NaN comes where."""
    expected, _, counts = as_outputs(torch.unique(input, True, True, True, dim))
    require(
        equal_or_nan(got[0], expected), got[0], "the distinct value of that rank", name="values"
    )
    if return_counts:
        require(got[-1] == counts, got[-1], "how often the value occurs", name="counts")
    if return_inverse:
        inverse = got[1]
        require((inverse >= 0) & (inverse < len(counts)), inverse, "a rank", name="inverse")
        rebuilt = expected[inverse] if dim is None else expected.index_select(dim, inverse)
        require(equal_or_nan(rebuilt, input), rebuilt, "the input", name="values at the inverse")
        uses = inverse.flatten().bincount(minlength=len(counts))
        require(uses == counts, uses, "the value's count", name="uses of each rank")


built_in(
    "unique",
    reference=_unique,
    baseline=torch.unique,
    cases=_unique_cases,
    dtypes=(*REALS, torch.bool),
    judge=satisfies(_are_the_distinct_values),
    light=True,
    errors={
        "dim": Invalid(
            lambda draw: call(_plain(draw, "input", 3, 4), dim=2), IndexError, names="dim"
        ),
        "empty slices": Invalid(
            lambda draw: call(_plain(draw, "input", 0, 4), dim=1), RuntimeError, names="dim"
        ),
        "complex input": Invalid(
            lambda draw: call(_plain(draw, "input", 3, dtype=torch.complex64)),
            NotImplementedError,
            names="input",
        ),
    },
    huge={"slices": lambda draw: call(huge_matrix(draw, "input"), return_inverse=True, dim=1)},
)
