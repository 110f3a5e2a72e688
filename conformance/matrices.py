"""Sparse matrices as arguments: where their entries lie, and recipes for their parts.

A matrix's places follow from its description alone, so that its pointers, indices and values, which
are filled one by one, agree. Only the values change with the seed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from conformance.layouts import LAYOUTS
from conformance.recipes import Assembled, Recipe
from conformance.values import Fill, Values, normal
from tuned_kernels.runtime import sparsity
from tuned_kernels.tuning.workload import SparseEntry


class Places(NamedTuple):
    rows: Tensor
    columns: Tensor

    def sorted(self, *, by_column: bool = False) -> Places:
        """By one of the two. Entries that agree in it keep their order."""
        order = self[by_column].argsort(stable=True)
        return Places(self.rows[order], self.columns[order])


def places_of(matrix: Tensor) -> Places:
    """The row and the column of each value that a sparse tensor stores."""
    *indices, _ = sparsity.parts(matrix)
    if matrix.is_sparse:
        return Places(*indices[0])
    major, minor = torch.repeat_interleave(indices[0].long().diff()), indices[1].long()
    return Places(minor, major) if matrix.layout == torch.sparse_csc else Places(major, minor)


@dataclass(frozen=True, eq=False)
class Pattern:
    """`find` gives the places on a device, by rows unless the matrix is COO and not coalesced."""

    name: str
    entry: SparseEntry
    find: Callable[[torch.device], Places]

    @cached_property
    def _found(self) -> dict[torch.device, Places]:
        return {}

    def places(self, fill: Fill) -> Places:
        """In the order in which the layout stores them."""
        device = fill.generator.device
        if device not in self._found:
            found, is_csc = self.find(device), self.entry.layout == torch.sparse_csc
            self._found[device] = found.sorted(by_column=True) if is_csc else found
        return self._found[device]

    def pointers(self, fill: Fill) -> Tensor:
        major = self.places(fill)[self.entry.layout == torch.sparse_csc]
        return torch.searchsorted(major, fill.columns())

    def indices(self, fill: Fill) -> Tensor:
        places, layout = self.places(fill), self.entry.layout
        return (
            torch.stack(places)
            if layout == torch.sparse_coo
            else places[layout == torch.sparse_csr]
        )


def named(name: str, values: Values) -> Values:
    """`values`, as a failure is to call them."""
    renamed = partial(values)
    vars(renamed)["__name__"] = name
    return renamed


def matrix(
    name: str,
    pattern: Pattern,
    values: Values = normal,
    *,
    index_layout: str = "contiguous",
    value_layout: str = "contiguous",
) -> Assembled:
    """The argument `name`, whose parts are called `name.values` and so on."""
    entry, count = pattern.entry, pattern.entry.entries

    def part(label: str, shape: tuple[int, ...], kind: Values) -> Recipe:
        is_values = label == "values"
        geometry = LAYOUTS[value_layout if is_values else index_layout].arrange(shape)
        dtype = entry.dtype if is_values else entry.index_dtype
        kind = kind if is_values else named(pattern.name, kind)
        return Recipe(f"{name}.{label}", shape, dtype, *geometry, kind)

    if entry.layout == torch.sparse_coo:
        indices = [part("indices", (2, count), pattern.indices)]
    else:
        lines = entry.shape[entry.layout == torch.sparse_csc]
        indices = [part("pointers", (lines + 1,), pattern.pointers)]
        indices.append(part("indices", (count,), pattern.indices))
    return assembled(entry, *indices, part("values", (count,), values))


def assembled(entry: SparseEntry, *parts: Recipe) -> Assembled:
    def build(*made: object) -> Tensor:
        tensors = (each for each in made if isinstance(each, Tensor))
        return sparsity.assemble(entry.layout, entry.shape, *tensors, coalesced=entry.coalesced)

    build.__name__ = "coalesced_" * entry.coalesced + sparsity.layout_name(entry.layout)
    return Assembled(build, (*parts, entry.shape), entry)


def like(entry: SparseEntry) -> Pattern:
    """A pattern with the entry's sizes, and its longest row and column."""

    def find(device: torch.device) -> Places:
        lengths = _lengths(entry, device)
        rows = torch.repeat_interleave(lengths, output_size=entry.entries)
        turn = torch.arange(entry.entries, device=device) - (lengths.cumsum(0) - lengths)[rows]
        # The first column is the longest. Each entry of a row has a share of the others to itself,
        # within which the golden ratio scatters the rows evenly.
        first = int(entry.shape[1] > entry.longest_row)
        room, length = entry.shape[1] - first, lengths[rows]
        share, spare = room // length, room % length
        scatter = (rows.double() * (math.sqrt(5) - 1) / 2 + turn.double() * math.sqrt(2)).frac()
        columns = (
            first + turn * share + turn.minimum(spare) + (scatter * (share + (turn < spare))).long()
        )
        is_crowded = (lengths > 0).cumsum(0) <= entry.longest_column
        return Places(
            rows,
            columns.masked_fill((turn == 0) & is_crowded[rows], 0).clamp(max=entry.shape[1] - 1),
        )

    return Pattern("scattered", entry, find)


def row_pointers(entry: SparseEntry, device: torch.device) -> Tensor:
    """Those of `like(entry)`, for much less than all its places cost."""
    ends = _lengths(entry, device).cumsum(0)
    return torch.cat((ends.new_zeros(1), ends))


def _lengths(entry: SparseEntry, device: torch.device) -> Tensor:
    """Rows in no order, whose lengths fall off from the longest by a power law."""
    rows, longest = entry.shape[0], entry.longest_row
    if rows < 2:
        return torch.full((rows,), entry.entries, device=device)
    rest, ranks = entry.entries - longest, torch.arange(rows - 1, device=device)
    tail = (longest + rest // (1 - rows)) * (ranks + 2).double() ** -0.8
    tail = (tail * min(1, 0.75 * rest / max(float(tail.sum()), 1))).long()
    even, spare = divmod(rest - int(tail.sum()), rows - 1)
    lengths = torch.cat((tail.new_tensor([longest]), tail + even + (ranks < spare)))
    step = next(n for n in itertools.count(round(0.618 * rows)) if math.gcd(n, rows) == 1)
    return lengths[torch.arange(rows, device=device) * step % rows]


def symmetric_like(entry: SparseEntry) -> Pattern:
    """A symmetric pattern with the entry's sizes and even rows, which begins with the diagonal."""

    def find(device: torch.device) -> Places:
        side = max(entry.shape[0], 1)
        pairs = max(entry.entries - side, 0) // 2
        diagonal = torch.arange(entry.entries - 2 * pairs, device=device) % side
        pair = torch.arange(pairs, device=device)
        distance = 1 + (((pair // side + 1) * math.sqrt(2)).frac() * (side // 2 - 1)).long()
        ends = pair % side, (pair + distance) % side
        places = Places(torch.cat((diagonal, *ends)), torch.cat((diagonal, *ends[::-1])))
        return places.sorted(by_column=True).sorted()

    return Pattern("symmetric", entry, find)


def mesh_like(entry: SparseEntry) -> Pattern:
    """A pattern with the entry's sizes, in which each line has the nearest points of a 2-D grid."""

    def find(device: torch.device) -> Places:
        short, long = sorted(max(each, 1) for each in entry.shape)
        number = torch.arange(entry.entries, device=device)
        line, turn = number % long, number // long
        reach = math.isqrt(entry.entries // long) + 1
        steps = torch.cartesian_prod(*[torch.arange(-reach, reach + 1, device=device)] * 2)
        down, across = steps[steps.square().sum(1).argsort(stable=True)].T
        places = line, (line + (down * math.isqrt(short) + across)[turn]) % short
        is_wide = entry.shape[0] < entry.shape[1]
        return Places(*places[:: -1 if is_wide else 1]).sorted(by_column=True).sorted()

    return Pattern("mesh", entry, find)


def dominant_along(pattern: Pattern, partner: Callable[[Tensor, int], Tensor]) -> Values:
    """Values of full rank. Line i of the shorter side has a large one at `partner(i, longer)`."""

    def dominant_off_the_diagonal(fill: Fill) -> Tensor:
        (rows, columns), (height, width) = pattern.places(fill), pattern.entry.shape
        long, short = (rows, columns) if height >= width else (columns, rows)
        raw, lengths = fill.gaussian(), torch.bincount(rows)[rows]
        off = raw / (1 + raw.abs()) / lengths.maximum(torch.bincount(columns)[columns])
        is_large = long == partner(short, max(height, width))
        return torch.where(is_large, (1 + raw.abs().clamp(max=0.5)) * (1 - short % 2 * 2), off)

    return dominant_off_the_diagonal


def dominant(pattern: Pattern, *, hermitian: bool) -> Values:
    """Values for a symmetric pattern, whose positive diagonal outweighs the rest of each row."""

    def diagonally_dominant(fill: Fill) -> Tensor:
        rows, columns = pattern.places(fill)
        side = pattern.entry.shape[0]
        first, second = Fill((2, side), fill.dtype, fill.generator).gaussian()
        if hermitian:
            raw = first[rows.minimum(columns)] * second[rows.maximum(columns)]
            raw = torch.where(rows < columns, raw.conj(), raw)
        else:
            raw = fill.gaussian()
        lengths = torch.bincount(rows, minlength=side)
        off = raw / (1 + raw.abs()) / lengths[rows].maximum(lengths[columns])
        return torch.where(rows == columns, 1 + raw.abs().clamp(max=0.5), off)

    return diagonally_dominant
