"""Inferring the patterns of a call's arguments from one example of it.

Dimensions of equal size are taken to be tied. The reference is then asked which sizes can change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.inference.signature import Given, Signature
from conformance.patterns import Pattern, Size
from tuned_kernels._torch_compat import tree_leaves, tree_map

# With fewer elements than this, values may all be positive by chance.
_FEWEST_FOR_A_RANGE = 16
_PADDINGS, _LEAST_TIED_INTEGER = (-1, -100), 8


def lead_dtype(arguments: Mapping[str, Any], weights: Mapping[str, Given]) -> torch.dtype:
    """That of the first tensor that is not fixed by its role, as an index or a float8 is."""
    tensors = [each for each in tree_leaves(dict(arguments)) if isinstance(each, Tensor)]
    tensors += [each.values for each in weights.values()]
    floats = [x for x in tensors if (x.is_floating_point() or x.is_complex()) and x.itemsize > 1]
    return floats[0].dtype if floats else torch.float32


class Inference:
    """`fixed` are further arguments that are described already, as a module's weights are.

    If the op `writes` to an argument, indices that are all different are kept so.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        example: Mapping[str, Any],
        fixed: Mapping[str, Any],
        keywords: list[str],
        *,
        writes: bool,
    ) -> None:
        self._writes, self._limits = writes, dict[int, int | None]()
        self._reference, self._fixed, self._keywords = reference, fixed, keywords
        self._example = tree_map(_on_the_cpu, dict(example))
        self._dtype = lead_dtype(example, fixed)
        # Each size is named after the first dimension that has it, as "q1" is.
        self._names: dict[int, str] = {}
        for name, value in self._example.items():
            for leaf in filter(torch.is_tensor, tree_leaves(value)):
                for dim, size in enumerate(leaf.shape):
                    taken = self._names.values()
                    label = f"{name}{'_' if name[-1].isdigit() else ''}{dim}"
                    if size > 1:
                        self._names.setdefault(size, f"{label}_{size}" if label in taken else label)

    def arguments(self) -> dict[str, Any]:
        """Raises whatever the reference raises on the example itself."""
        self._run(self._example)
        written: dict[int, str] = {}  # Sizes that are not here stay as they are.
        tied_numbers: set[int] = set()
        for size in sorted(self._names):
            if size in written:
                continue
            for group in self._groups_led_by(size, written):
                # A small integer that equals a size is more likely a dimension, or a count.
                choices = (set(group), set[int]())[:: 1 if size >= _LEAST_TIED_INTEGER else -1]
                varied = {**written, **group}
                numbers = next(
                    (n for n in choices if self._can_vary(varied, tied_numbers | n, size)), None
                )
                if numbers is not None:
                    written |= group
                    tied_numbers |= numbers
                    break
        return self._described(written, tied_numbers)

    def _run(self, example: Mapping[str, Any]) -> None:
        given = [each.values for each in self._fixed.values()]
        positional = [each for name, each in example.items() if name not in self._keywords]
        keywords = {name: example[name] for name in self._keywords}
        args, kwargs = tree_map(_on_the_cpu, ((*positional, *given), keywords))
        with torch.no_grad():
            self._reference(*args, **kwargs)

    def _groups_led_by(self, size: int, written: Mapping[int, str]) -> list[dict[int, str]]:
        """The size alone, then with each size that may be computed from it, and then with all."""
        name, derived = self._names[size], {}
        for other in sorted(self._names.keys() - written.keys()):
            if other == size + 1:
                derived[other] = f"{name}+1"
            elif other > size and other % size == 0:
                derived[other] = f"{other // size}*{name}"
        if self._counts_offsets(size) and size + 1 in derived:  # Few references would object.
            return [{size: name, size + 1: derived[size + 1]}]
        singles = [{other: text} for other, text in derived.items()]
        return [{size: name, **each} for each in ({}, *singles, derived)]

    def _counts_offsets(self, size: int) -> bool:
        tensors = filter(torch.is_tensor, tree_leaves(self._example))
        return any(each.shape == (size + 1,) and self._end_of_offsets(each) for each in tensors)

    def _can_vary(self, written: Mapping[int, str], numbers: set[int], size: int) -> bool:
        arguments = {**self._described(written, numbers), **self._fixed}
        signature = Signature(self._reference, arguments, None, (), self._keywords, self._dtype)
        sizes = {name: each for each, name in self._names.items()}
        for other in (2 * size, size // 2 if size % 2 == 0 else 3 * size):
            with suppress(Exception), torch.no_grad():
                signature.run_reference({**sizes, self._names[size]: other})
                return True
        return False

    def _described(self, written: Mapping[int, str], numbers: set[int]) -> dict[str, Any]:
        def described(leaf: Any) -> object:
            if type(leaf) is int and (total := self._totals_by_longest.get(leaf, 0)) in written:
                return Size(written[total])  # No sequence is longer than all of them.
            if type(leaf) is int and leaf in numbers:
                return Size(written[leaf])
            if not isinstance(leaf, Tensor):
                return leaf
            shape = " ".join(written.get(size, str(size)) for size in leaf.shape)
            dtype = None if leaf.dtype is self._dtype else leaf.dtype
            if leaf.dtype is torch.bool or leaf.is_complex() or not leaf.numel():
                return Pattern(shape, dtype)
            if leaf.is_floating_point():
                return (
                    Pattern(shape, dtype, between=_range_of(leaf.double()))
                    if leaf.ndim
                    else Given(leaf, bool(dtype))
                )
            return self._integers(leaf, shape, written)

        return tree_map(described, self._example)

    def _integers(self, tensor: Tensor, shape: str, written: Mapping[int, str]) -> Pattern:
        if end := self._end_of_offsets(tensor):
            return Pattern(shape, tensor.dtype, offsets_to=written.get(end, str(end)))
        low, high = int(tensor.min()), int(tensor.max())
        padding = low if low in _PADDINGS and not ((tensor > low) & (tensor < 0)).any() else None
        is_index = (low >= 0 or padding) and tensor.itemsize > 1
        if is_index and (limit := self._limit_of(tensor)):
            real = tensor[tensor >= 0]
            is_unique = len(real.unique()) == len(real) > 1
            distinct = is_unique and (self._writes or len(real) == limit)
            return Pattern(
                shape, tensor.dtype, written.get(limit, limit), None, None, padding, distinct
            )
        return Pattern(shape, tensor.dtype, between=(low, high))

    def _limit_of(self, indices: Tensor) -> int | None:
        """The largest size whose last index the reference takes. If it takes any, the smallest."""
        if id(indices) not in self._limits:
            sizes = [n for each in self._fixed.values() for n in each.values.shape]
            above = sorted({size for size in (*self._names, *sizes) if size > indices.max()})
            if above and not self._takes(indices, 2 * above[-1]):
                above = [size for size in above[::-1] if self._takes(indices, size - 1)] or above
            self._limits[id(indices)] = above[0] if above else None
        return self._limits[id(indices)]

    def _takes(self, indices: Tensor, index: int) -> bool:
        with suppress(Exception):
            changed = indices.masked_fill(indices == indices.max(), index)
            self._run(tree_map(lambda each: changed if each is indices else each, self._example))
            return True
        return False

    @cached_property
    def _totals_by_longest(self) -> dict[int, int]:
        tensors = filter(torch.is_tensor, tree_leaves(self._example))
        ends = ((each, self._end_of_offsets(each)) for each in tensors)
        return {int(each.diff().max()): end for each, end in ends if end and each.diff().max() > 1}

    def _end_of_offsets(self, tensor: Tensor) -> int | None:
        if tensor.ndim != 1 or len(tensor) < 2 or tensor.dtype not in (torch.int32, torch.int64):
            return None
        rises = tensor[0] == 0 and (tensor.diff() >= 0).all()
        return int(tensor[-1]) if rises and int(tensor[-1]) in self._names else None


def _range_of(tensor: Tensor) -> tuple[float, float] | None:
    """Probabilities, variances and log-probabilities keep their sign."""
    low, high = float(tensor.min()), float(tensor.max())
    if tensor.numel() < _FEWEST_FOR_A_RANGE or low == high or not (low >= 0 or high <= 0):
        return None
    if low >= 0:
        return 0, 1 if high <= 1 else math.inf
    return -math.inf, 0


def _on_the_cpu(leaf: Any) -> Any:
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
