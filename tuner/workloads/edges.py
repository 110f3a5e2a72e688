"""The other sizes that a winner will serve, and so must be right at."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from conformance.engine.subject import Subject
from tuned_kernels.runtime.planning.dispatch import MAX_DISTANCE
from tuned_kernels.tuning.workload import Entry
from tuner.workloads.entries import (
    Axis,
    axes_of,
    distinct_sizes,
    resized,
    stored_elements,
    tensors_of,
)
from tuner.workloads.named_sizes import NamedSizes

_MOST_ELEMENTS_BEYOND = 1 << 25


class _Size(NamedTuple):
    """`at` gives the call with this size changed, and `alone_at` with the others made small too.

    With `listed`, the kernel takes no other values.
    """

    value: int
    at: Callable[[int], Entry]
    alone_at: Callable[[int], Entry]
    listed: tuple[int, ...] | None = None


def _sizes(entry: Entry, subject: Subject) -> list[_Size]:
    named = NamedSizes.of(entry, subject)
    return _by_name(named) if named else _moving_together(entry)


def _small(sizes: Iterable[int]) -> dict[int, int]:
    return {size: min(size, 3 + 2 * number) for number, size in enumerate(sorted(set(sizes)))}


def _by_name(named: NamedSizes) -> list[_Size]:
    """The claims say which dimensions are tied, and which values each may have."""
    sizes, signature = named.match.sizes, named.signature
    small = _small(sizes.values())
    least = {name: signature.nearest_allowed(name, small[size]) for name, size in sizes.items()}

    def at(others: Mapping[str, int], name: str, size: int) -> Entry:
        return named.at({**others, name: signature.nearest_allowed(name, size)})

    listed = {name: each for name, each in signature.allowed.items() if isinstance(each, tuple)}
    return [
        _Size(size, partial(at, {}, name), partial(at, least, name), listed.get(name))
        for name, size in sizes.items()
        if size > 1
    ]


def _moving_together(entry: Entry) -> list[_Size]:
    """Sets of dimensions to vary as one.

    Equal sizes may be tied, as in `a + b`, or equal by chance, as in a square. So they are varied
    all together, by their place from the end, and alone. The op refuses sets that make no sense.
    """
    axes, found, small = axes_of(entry), {}, _small(distinct_sizes(entry))
    for size in distinct_sizes(entry):
        equal = tuple(axis for axis in axes if axes[axis] == size)
        aligned = [tuple(each for each in equal if each.dim == axis.dim) for axis in equal]
        found.update(dict.fromkeys([equal, *aligned, *((axis,) for axis in equal)], size))

    def at(others: Mapping[int, int], group: tuple[Axis, ...], size: int) -> Entry:
        return resized(entry, others, dict.fromkeys(group, size))

    return [
        _Size(size, partial(at, {}, group), partial(at, small, group))
        for group, size in found.items()
    ]


def bucket_edges(
    entry: Entry, subject: Subject, has_same_key: Callable[[Entry], bool]
) -> Iterator[Entry]:
    """The entry with each of its sizes at the least and the most that keep its key."""
    for size in _sizes(entry, subject):

        def is_inside(other: int, size: _Size = size) -> bool:
            return other > 0 and has_same_key(size.at(other))

        if size.listed:
            found = set(filter(is_inside, size.listed))
        else:
            found = {edge for way in (-1, 1) for edge in _edges(size.value, way, is_inside)}
        yield from map(size.at, sorted(found - {size.value}))


def _edges(size: int, direction: int, is_inside: Callable[[int], bool]) -> list[int]:
    """The last size that is as round as `size`, and the last ragged one, if the key allows any."""
    step = math.gcd(size, 16)
    inside, outside = 0, (size if direction > 0 else size // 2) // step + 1
    while outside - inside > 1:
        middle = (inside + outside) // 2
        if is_inside(size + direction * middle * step):
            inside = middle
        else:
            outside = middle
    last = size + direction * inside * step
    ragged = (last + direction * extra for extra in (*range(step - 1, 0, -1), -1))
    return [last, *[edge for edge in [next(filter(is_inside, ragged), None)] if edge]]


def beyond_bucket(entry: Entry, subject: Subject) -> list[Entry] | None:
    """The farthest sizes at which dispatch would lend a winner, or None if they are too large."""
    factor = 2 ** (MAX_DISTANCE + 1)
    found = [
        size.alone_at(far)
        for size in _sizes(entry, subject)
        for far in (size.value * factor + 1, max(size.value // factor + 1, 2))
    ]
    largest = max((stored_elements(t) for each in found for t in tensors_of(each)), default=0)
    return found if largest <= _MOST_ELEMENTS_BEYOND else None
