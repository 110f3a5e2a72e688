"""The other sizes that a winner will serve, and so must be right at."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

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

_MOST_ELEMENTS_BEYOND = 1 << 25


def _moving_together(entry: Entry) -> list[tuple[int, tuple[Axis, ...]]]:
    """Sets of dimensions to vary as one, each with its size.

    Equal sizes may be tied, as in `a + b`, or equal by chance, as in a square. So they are varied
    all together, by their place from the end, and alone. The op refuses sets that make no sense.
    """
    axes, found = axes_of(entry), {}
    for size in distinct_sizes(entry):
        equal = tuple(axis for axis in axes if axes[axis] == size)
        aligned = [tuple(each for each in equal if each.dim == axis.dim) for axis in equal]
        found.update(dict.fromkeys([equal, *aligned, *((axis,) for axis in equal)], size))
    return [(size, group) for group, size in found.items()]


def bucket_edges(entry: Entry, has_same_key: Callable[[Entry], bool]) -> Iterator[Entry]:
    """The entry with each of its sizes at the least and the most that keep its key."""
    for size, group in _moving_together(entry):

        def at(other: int, group: tuple[Axis, ...] = group) -> Entry:
            return resized(entry, {}, dict.fromkeys(group, other))

        def is_inside(other: int) -> bool:
            return other > 0 and has_same_key(at(other))

        found = {edge for direction in (-1, 1) for edge in _edges(size, direction, is_inside)}
        yield from map(at, sorted(found - {size}))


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


def beyond_bucket(entry: Entry) -> list[Entry] | None:
    """The farthest sizes at which dispatch would lend a winner, or None if they are too large."""
    factor, found = 2 ** (MAX_DISTANCE + 1), []
    others = {size: min(size, 3 + 2 * number) for number, size in enumerate(distinct_sizes(entry))}
    for size, group in _moving_together(entry):
        for far in (size * factor + 1, max(size // factor + 1, 2)):
            found.append(resized(entry, others, dict.fromkeys(group, far)))
    largest = max((stored_elements(t) for each in found for t in tensors_of(each)), default=0)
    return found if largest <= _MOST_ELEMENTS_BEYOND else None
