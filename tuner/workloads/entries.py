"""Workload entries: as a call that the checker can build, at other sizes, and in a few words."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

import torch

from conformance import matrices
from conformance.draw import Draw
from conformance.engine.guarded_memory import unfilled
from conformance.engine.subject import Subject
from conformance.engine.trial import BadSpec
from conformance.inference.matching import Match
from conformance.inference.signature import given_recipe
from conformance.inference.specs import InferredSpec
from conformance.recipes import DEVICE, Arguments, Assembled, Recipe
from conformance.values import Values, normal
from tuned_kernels._torch_compat import (
    keystr,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_map_with_path,
)
from tuned_kernels.runtime import dtypes, layout, sparsity
from tuned_kernels.runtime.registry import HOME, OPERATIONS
from tuned_kernels.tuning.workload import AnyDevice, Entry, SparseEntry, TensorEntry
from tuner.workloads.spelling import spelling_of

# What a launch costs, as the bytes that a GPU moves in that time.
_LAUNCH_BYTES = 6e6

Out: TypeAlias = Recipe | Sequence[Recipe] | None
Described: TypeAlias = TensorEntry | SparseEntry


class Axis(NamedTuple):
    """A tensor's place among an entry's, and one of its dimensions, counted from the end."""

    tensor: int
    dim: int


def tensors_of(entry: Entry) -> list[Described]:
    return [leaf for leaf in tree_leaves(dict(entry.args)) if isinstance(leaf, Described)]


def stored_elements(tensor: Described) -> int:
    return tensor.entries if isinstance(tensor, SparseEntry) else math.prod(tensor.shape)


def weight(entry: Entry) -> float:
    """An estimate, in bytes, of the time that all the entry's calls take."""
    sizes = (stored_elements(each) * each.dtype.itemsize for each in tensors_of(entry))
    return entry.count * (_LAUNCH_BYTES + sum(sizes))


def to_arguments(entry: Entry, subject: Subject, *, filled: bool = True) -> tuple[Arguments, Out]:
    """The call, and apart from it any `out`. If `filled`, its tensors' values suit the op."""
    spec, spelling = subject.spec, spelling_of(subject, entry.args)

    def recipe(path: Any, leaf: object) -> object:
        if isinstance(leaf, AnyDevice):
            return DEVICE
        if not isinstance(leaf, Described):
            return leaf
        name = spelling.names.get(path[0].key, path[0].key) + keystr(path[1:])
        if isinstance(leaf, SparseEntry):
            return matrices.matrix(name, matrices.like(leaf))
        geometry = leaf.shape, leaf.dtype, leaf.strides, leaf.offset
        return Recipe(name, *geometry, normal, lazy=leaf.lazy, on_host=leaf.on_host)

    named = spelling.completed(tree_map_with_path(recipe, dict(entry.args)))
    if isinstance(spec, InferredSpec):  # Its claims say what it writes to, whatever the names.
        args, kwargs = spelling.call(named)
        if spec.weights and not spec.passes_weights:
            args += _weights(spec, entry)
        return Arguments(*Match(spec.signature, args, kwargs).filled()), None

    out = named.pop("out", None)
    if filled and spec.fill:
        try:
            kinds = spec.fill(**{spelling.names.get(name, name): x for name, x in named.items()})
        except ValueError as error:
            raise BadSpec(f"its tensors cannot be filled: {error}") from error
        named = _refilled(named, kinds)
    args, kwargs = spelling.call(named)
    in_place = (entry.op.endswith("_") or named.get("inplace")) and not getattr(spec, "writes", ())
    return Arguments(args, kwargs, mutates=args[0] if in_place else None), out


def _weights(spec: InferredSpec, entry: Entry) -> tuple[Recipe, ...]:
    """For the reference alone, where the launcher has none among its arguments."""
    floats = [each.dtype for each in tensors_of(entry) if each.dtype.is_floating_point]
    draw = Draw({}, floats[:1] or spec.dtypes, extended=False)
    return tuple(given_recipe(draw, name, spec.signature.arguments[name]) for name in spec.weights)


def _refilled(arguments: Any, kinds: Mapping[str, Values]) -> Any:
    def change(leaf: object) -> object:
        if isinstance(leaf, Assembled):
            return replace(leaf, parts=_refilled(leaf.parts, kinds))
        if isinstance(leaf, Recipe):
            return replace(leaf, values=kinds.get(leaf.name, leaf.values))
        return leaf

    return tree_map(change, arguments)


def distinct_sizes(entry: Entry) -> list[int]:
    return sorted({size for each in tensors_of(entry) for size in each.shape if size > 1})


def axes_of(entry: Entry) -> dict[Axis, int]:
    """The size of each dimension of each tensor."""
    return {
        Axis(number, dim): tensor.shape[dim]
        for number, tensor in enumerate(tensors_of(entry))
        for dim in range(-len(tensor.shape), 0)
    }


def resized(entry: Entry, sizes: Mapping[int, int], at: Mapping[Axis, int] | None = None) -> Entry:
    """The entry in the same kind of layout, with each dimension of one size given another.

    `at` gives the sizes of particular dimensions, and comes first.
    """
    old, wanted = tensors_of(entry), {a: sizes.get(n, n) for a, n in axes_of(entry).items()}
    wanted.update(at or {})
    new = [
        reshaped(each, tuple(size for axis, size in wanted.items() if axis.tensor == number))
        for number, each in enumerate(old)
    ]
    remaining = iter(new)

    def change(value: Any) -> Any:
        if isinstance(value, Described):
            return next(remaining)
        if not (isinstance(value, tuple | list) and value):
            return value
        for before, after in zip(old, new, strict=True):
            if tuple(value) == before.shape[-len(value) :]:
                return type(value)(after.shape[-len(value) :])
        return type(value)(map(change, value))

    return replace(entry, args={name: change(value) for name, value in entry.args.items()})


def reshaped(tensor: Described, shape: tuple[int, ...]) -> Described:
    """Keeps the order of the dimensions in memory, and each step or gap between them.

    A sparse matrix keeps the lengths of its rows, as far as they fit.
    """
    if isinstance(tensor, SparseEntry):
        count = min(tensor.entries * shape[0] // max(tensor.shape[0], 1), math.prod(shape))
        longest = min(tensor.longest_row, shape[1])
        return replace(tensor, shape=shape, entries=count, longest_row=longest).fitted()
    strides, old_reach, new_reach = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda d: (tensor.strides[d], tensor.shape[d] != 1)):
        if stride := tensor.strides[dim]:
            steps, gap = divmod(stride, old_reach)
            strides[dim] = steps * new_reach + gap
            old_reach = stride * max(tensor.shape[dim], 1)
            new_reach = strides[dim] * max(shape[dim], 1)
    return replace(tensor, shape=shape, strides=tuple(strides))


def summary(entry: Entry, part: str | None = None) -> str:
    """Such as `where(bool[8,8], bf16[8,8] strided, 0.0)`. `part` is one of the ops that it runs.

    A file need not keep the arguments' order, so those whose place is not known are named.
    """
    ours = OPERATIONS.get(entry.op) if entry.module in (None, HOME) else None
    parameters = inspect.signature(ours).parameters if ours else ()
    placed = list(takewhile(entry.args.__contains__, parameters))
    shown = [_brief(entry.args[name]) for name in placed]
    shown += [f"{name}={_brief(value)}" for name, value in entry.args.items() if name not in placed]
    return f"{entry.op}({', '.join(shown)})" + (
        f" [{part}]" if part not in (None, entry.op) else ""
    )


def _brief(value: object) -> str:
    if isinstance(value, Described):
        dtype = dtypes.name(value.dtype).replace("bfloat", "bf").replace("float", "f")
        shape = ",".join(map(str, value.shape))
        if isinstance(value, SparseEntry):
            return f"{dtype}[{shape}] {sparsity.layout_name(value.layout)} of {value.entries}"
        is_dense = layout.same_layout(value.shape, value.strides, layout.dense_strides(value.shape))
        return (
            f"{dtype}[{shape}]"
            + (" strided" if not is_dense else "")
            + (" offset" if value.offset else "")
        )
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_brief, value))})"
    if isinstance(value, torch.dtype):
        return dtypes.name(value)
    return "device" if isinstance(value, AnyDevice) else repr(value)


def blank(arguments: Arguments, out: Out, device: torch.device) -> tuple[Any, Any]:
    """The call on memory that is never written: enough to find its key.

    That of a CSR matrix depends on its pointers, so those are real.
    """
    pointers = {
        leaf.parts[0]: matrices.row_pointers(leaf.entry, device)
        for leaf in tree_leaves((arguments.args, dict(arguments.kwargs)))
        if isinstance(leaf, Assembled) and leaf.entry and leaf.entry.layout == torch.sparse_csr
    }

    def make(recipe: Recipe) -> torch.Tensor:
        if recipe in pointers:
            return pointers[recipe].to(device, recipe.dtype)
        return unfilled(recipe, device)

    args, kwargs = arguments.made_with(make, device)
    if out is not None:
        kwargs["out"] = tree_map_only(Recipe, make, out)
    return args, kwargs
