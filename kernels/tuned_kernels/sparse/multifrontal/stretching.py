"""Cutting long rows into short ones, so that one of them cannot make LU's fronts dense.

The equation `a + b + c = r` becomes `a + y = r`, `b - y + z = 0` and `c - z = 0`, with new unknowns
y and z (Grcar's matrix stretching). The inverse of the matrix is the leading block of the inverse
of the stretched one. Partial pivoting ignores a column's scale, so the new entries can be ±1.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy

from tuned_kernels.sparse.multifrontal.ordering import (
    Integers,
    Places,
    column_order,
    inverse,
    matched_rows,
    starts_of,
)

# What stands for a new entry among the numbers of the matrix's own. `factor.cu` reads them.
_PLUS_ONE, _MINUS_ONE = -1, -2
_PIECE = 8
_LONG, _TIMES_THE_MEAN = 48, 8


class Stretched(NamedTuple):
    """`sources` has the number of the matrix's entry that belongs in each place."""

    places: Places
    matched: Integers
    sources: Integers


def stretched(places: Places, matched: Integers) -> Stretched:
    """Of a square matrix, all of whose columns are matched."""
    (side, _), rows, columns = places
    sources, lengths = numpy.arange(len(rows)), numpy.bincount(rows, minlength=side)
    is_long = lengths > max(_LONG, _TIMES_THE_MEAN * len(rows) // side)
    if not is_long.any():
        return Stretched(places, matched, sources)

    # A piece takes columns that would be eliminated together if there were no long rows.
    is_cut = is_long[rows]
    rest = Places(places.shape, rows[~is_cut], columns[~is_cut])
    cut, ranks = sources[is_cut], inverse(column_order(rest, matched))
    cut = cut[(rows[cut] * side + ranks[columns[cut]]).argsort()]
    long_rows, lengths = is_long.nonzero()[0], lengths[is_long]
    firsts = side + starts_of((lengths - 1) // _PIECE)
    pieces = (numpy.arange(len(cut)) - starts_of(lengths)[:-1].repeat(lengths)) // _PIECE
    rows = rows.copy()
    rows[cut] = numpy.where(pieces, firsts[:-1].repeat(lengths) + pieces - 1, rows[cut])

    new = numpy.arange(side, firsts[-1])
    before = new - 1
    before[firsts[:-1] - side] = long_rows
    longer = Places(
        (side + len(new),) * 2,
        numpy.concatenate((rows, before, new)),
        numpy.concatenate((columns, new, new)),
    )
    signs = numpy.repeat((_PLUS_ONE, _MINUS_ONE), len(new))
    return Stretched(longer, matched_rows(longer), numpy.concatenate((sources, signs)))
