"""Specs for `index` and `index_put`, on generated keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.layouts import Shape
from conformance.recipes import Arguments, Recipe, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import EVERY_DTYPE, HUGE_ROWS, by_bits, huge_matrix
from conformance.specs.indexing.common import (
    MOVED_VALUES,
    OUT_OF_RANGE,
    from_either_end,
    listed_index,
    mismatched_dtype,
    pick_count,
)
from conformance.specs.indexing.updates import Update, judge_update, numbered, values_for
from tuned_kernels.runtime.dtypes import NUMBERS

_KINDS = (*["tensor"] * 4, *["all"] * 3, "integer", "integer", "slice", "slice", "mask")
_SLICES = (slice(1, None), slice(None, None, 2), slice(-3, 1000, 3), slice(None, -1))
_MASKS = (torch.bool, torch.uint8)


def _true_at(count: int) -> values.Values:
    def mask(fill: values.Fill) -> Tensor:
        generator = fill.generator
        ranks = torch.randperm(math.prod(fill.shape), generator=generator, device=generator.device)
        return ranks.view(fill.shape) < count

    mask.__name__ = f"true in {count} places"
    return mask


def _key(draw: Draw, shape: Shape) -> tuple[Any, ...]:
    """An entry for each dimension, or one mask for several, and then some that name none."""
    kinds = [draw.choice(f"entry {n}", _KINDS) if size else "all" for n, size in enumerate(shape)]
    covered: dict[int, Shape] = {}  # The sizes under each entry, by its first dimension.
    for dim, size in enumerate(shape):
        if dim and kinds[dim - 1] == "mask" and size and draw.flag(f"mask reaches {dim}"):
            kinds[dim] = "mask"
            covered[max(covered)] += (size,)
        else:
            covered[dim] = (size,)

    kept = math.prod(n for n, kind in zip(shape, kinds, strict=True) if kind in ("all", "slice"))
    leading = (
        draw.choice("leading index sizes", ((), (), (3,), (2, 1))) if "tensor" in kinds else ()
    )
    room = [math.prod(sizes) for dim, sizes in covered.items() if kinds[dim] == "mask"]
    picks = min([pick_count(draw, kept * math.prod(leading)), *room])
    key = [
        _entry(draw, kinds[dim], dim, sizes, (*leading, picks)) for dim, sizes in covered.items()
    ]
    return _reworded(draw, key)


def _entry(draw: Draw, kind: str, dim: int, sizes: Shape, block: Shape) -> Any:
    name = f"key{dim}"
    if kind == "all":
        return slice(None)
    if kind == "slice":
        return draw.choice(name + " slice", {repr(each): each for each in _SLICES})
    if kind == "integer":
        ends = {"first": 0, "last": sizes[0] - 1, "-1": -1, "-size": -sizes[0]}
        return draw.choice(name + " integer", ends)
    if kind == "mask":
        layout = draw.choice(name + " mask layout", ("contiguous", "transposed", "sliced"))
        dtype = draw.choice("mask dtype", (torch.bool, *_MASKS) if draw.extended else _MASKS[:1])
        return draw.tensor(name, sizes, dtype, _true_at(block[-1]), layout=layout)
    broadcasts = {"whole": block, "row": block[-1:], "column": (*block[:-1], 1), "0-d": ()}
    shape = broadcasts[draw.choice(name + " shape", (*["whole"] * 4, *broadcasts))]
    wide = (torch.int64, torch.int32)
    dtype = draw.choice(
        "index dtype", (*wide, torch.int16, torch.uint32) if draw.extended else wide
    )
    return draw.tensor(name, shape, dtype, from_either_end(*sizes))


def _reworded(draw: Draw, key: list[Any]) -> tuple[Any, ...]:
    """Lets an ellipsis, or the key's end, stand for whole dimensions, and adds new dimensions."""
    wholes = [n for n, entry in enumerate(key) if entry == slice(None)]
    wording = draw.choice("whole dimensions", ("spelt out", "left out", "ellipsis"))
    if wording == "ellipsis":
        start = end = wholes[0] if wholes else len(key) // 2
        while end in wholes:
            end += 1
        key[start:end] = [...]
    while wording == "left out" and key[-1:] == [slice(None)]:
        key.pop()
    for new in draw.choice("new dimensions", ((), (), (), (None,), (None, None), (True,))):
        place = draw.choice(f"place of entry {len(key)}", range(len(key) + 1))
        key.insert(place, new)
    return tuple(key)


def _for_torch(key: Any) -> Any:
    """The key with int64 indices, in the same layouts, as those decide the result's."""

    def widened(entry: Any) -> Any:
        if not isinstance(entry, Tensor) or entry.dtype in (torch.int64, *_MASKS):
            return entry
        span = 1 + sum((n - 1) * step for n, step in zip(entry.shape, entry.stride(), strict=True))
        memory = entry.as_strided([span if entry.numel() else 0], [1])
        return memory.long().as_strided(entry.shape, entry.stride())

    return tuple(map(widened, key)) if isinstance(key, tuple) else widened(key)


def _index_cases(draw: Draw) -> Arguments:
    shape = shapes.shape(draw)
    input = draw.tensor("input", shape, values=draw.choice("values", MOVED_VALUES), lead=True)
    return call(input, _key(draw, shape))


def _index(input: Tensor, key: Any) -> Tensor:
    return by_bits(lambda source: source[_for_torch(key)], input)


def _indices_in_key(x: Recipe, key: Any, **others: Any) -> dict[str, values.Values]:
    entries = key if isinstance(key, tuple | list) else (key,)
    unnamed = len(x.shape) - sum(map(_dims_named, entries))
    kinds, dim = {}, 0
    for entry in entries:
        if isinstance(entry, Recipe) and entry.dtype not in _MASKS:
            kinds[entry.name] = values.below(x.shape[dim])
        dim += unnamed if entry is ... else _dims_named(entry)
    return kinds


def _dims_named(entry: Any) -> int:
    if isinstance(entry, Recipe) and entry.dtype in _MASKS:
        return len(entry.shape)
    return int(not isinstance(entry, EllipsisType | NoneType | bool))


def _key_errors(*rest: Any) -> dict[str, Invalid]:
    def refused(
        key: Callable[[Draw], Any],
        raises: type[Exception] | tuple[type[Exception], ...] = IndexError,
        names: str = "key",
    ) -> Invalid:
        return Invalid(
            lambda draw: call(draw.tensor("input", (5, 64), lead=True), key(draw), *rest),
            raises,
            names=names,
        )

    def index(draw: Draw, *numbers: int, dtype: torch.dtype = torch.int64) -> Recipe:
        return listed_index(draw, (len(numbers),), *numbers, dtype=dtype)

    return {
        "index one too large": refused(lambda draw: index(draw, 4, 5), OUT_OF_RANGE, "index"),
        "index one too small": refused(lambda draw: index(draw, -5, -6), OUT_OF_RANGE, "index"),
        "second index": refused(
            lambda draw: (index(draw, 1), index(draw, 0, 2**32)), OUT_OF_RANGE, "index"
        ),
        "integer": refused(lambda draw: (index(draw, 0), 64)),
        "integer alone": refused(lambda draw: 5),
        "too many entries": refused(lambda draw: (index(draw, 0), 0, 0)),
        "no broadcast": refused(lambda draw: (index(draw, 0, 1), index(draw, 0, 1, 2))),
        "float index": refused(lambda draw: index(draw, 0, dtype=torch.float32)),
        "mask shape": refused(lambda draw: index(draw, 1, 0, 1, dtype=torch.bool)),
        "negative step": refused(lambda draw: (index(draw, 0), slice(None, None, -1)), ValueError),
    }


def _huge_index(draw: Draw) -> Arguments:
    """Two int32 indices, the first of which times the row length passes 2^31."""
    input = huge_matrix(draw, "input")
    rows, columns = (
        draw.tensor(name, (100_000,), torch.int32, kind, layout="contiguous")
        for name, kind in (
            ("rows", values.below(HUGE_ROWS, "ends")),
            ("columns", from_either_end(input.shape[1])),
        )
    )
    return Arguments((input, (rows, columns)), split=(rows, columns))


built_in(
    "index",
    reference=_index,
    baseline=lambda input, key: input[key],
    cases=_index_cases,
    dtypes=EVERY_DTYPE,
    fill=_indices_in_key,
    errors=_key_errors(),
    huge={"source": _huge_index},
    light=True,
)


def _selected_shape(shape: Shape, key: Sequence[Any]) -> Shape:
    """The shape of `input[key]`, which PyTorch works out here on placeholders."""

    def placeholder(entry: Any) -> Any:
        if not isinstance(entry, Recipe):
            return entry
        if entry.dtype in _MASKS:
            return entry.values(values.Fill(entry.shape, entry.dtype, torch.Generator()))
        return torch.zeros(entry.shape, dtype=torch.int64)

    nothing = torch.zeros((), dtype=torch.bool).expand(shape)
    return tuple(nothing[tuple(map(placeholder, key))].shape)


def _index_put_cases(draw: Draw) -> Arguments:
    is_number = draw.dtype in NUMBERS
    accumulate = is_number and draw.flag("accumulate")
    shape, kind = shapes.shape(draw), values_for(draw, _rule(accumulate))
    input, key = draw.tensor("input", shape, values=kind, lead=True), _key(draw, shape)
    whole = _selected_shape(shape, key)
    forms = {"whole": whole, "row": whole[-1:], "0-d": (), "leading 1": (1, *whole)}
    forms["column"] = (*whole[:-1], 1)[: len(whole)]
    form = draw.choice("values shape", (*["whole"] * 4, *forms, *["number"] * is_number))
    number = True if draw.dtype is torch.bool else 3
    source = number if form == "number" else draw.tensor("values", forms[form], values=kind)
    return call(input, key, source, accumulate=True) if accumulate else call(input, key, source)


def _rule(accumulate: bool) -> str:
    return "sum" if accumulate else "assign"


def _put_update(input: Tensor, key: Any, values: Any, accumulate: bool = False) -> Update:
    targets = numbered(input)[_for_torch(key)]
    while isinstance(values, Tensor) and values.ndim > targets.ndim:
        values = values.squeeze(0) if values.shape[0] == 1 else values.expand(targets.shape)
    return Update(input, targets, values, _rule(accumulate))


def _index_put(input: Tensor, key: Any, values: Any, accumulate: bool = False) -> Tensor:
    update = _put_update(input, key, values, accumulate)

    def put(input: Tensor, sources: Tensor) -> Tensor:
        flat = input.reshape(-1).index_put((update.targets.reshape(-1),), sources, accumulate)
        return input.clone().copy_(flat.view(input.shape))

    return by_bits(put, input, update.flat_sources)


def _assigned(input: Tensor, key: Any, values: Any, accumulate: bool = False) -> Tensor:
    """What a PyTorch user writes. It adds only through `index_put`, which takes tensors alone."""
    if accumulate:
        return input.index_put(key if isinstance(key, tuple) else (key,), values, accumulate)
    result = input.clone()
    result[key] = values
    return result


def _put_values(shape: Shape, *, other_dtype: bool = False) -> Invalid:
    return Invalid(
        lambda draw: call(
            draw.tensor("input", (5, 64), lead=True),
            listed_index(draw, (3,), 0),
            draw.tensor(
                "values",
                shape,
                mismatched_dtype(draw) if other_dtype else None,
                layout="contiguous",
            ),
        ),
        RuntimeError,
        names="values",
    )


built_in(
    "index_put",
    reference=_index_put,
    baseline=_assigned,
    cases=_index_put_cases,
    dtypes=EVERY_DTYPE,
    judge=judge_update(_put_update),
    out=True,
    repeats=False,
    fill=_indices_in_key,
    errors={
        **_key_errors(1.0),
        "values shape": _put_values((2, 64)),
        "values dtype": _put_values((3, 64), other_dtype=True),
    },
    light=True,
)
