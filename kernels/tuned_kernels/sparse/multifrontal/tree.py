"""The elimination tree of AᴴA, found without that product, and its division into fronts.

Columns are numbered in the order of their elimination, and each subtree is a range of them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy

from tuned_kernels.sparse.multifrontal.ordering import Integers, starts_of

# Two fronts become one if that stores no more zeros than so many, and this share of the rest.
_FREE_ZEROS, _SHARE_OF_ZEROS = 256, 0.06


class Paths(NamedTuple):
    """Column `column` of R has an entry in each row from `start` up the tree, short of `stop`.

    The paths of one column do not overlap, and they leave out the diagonal.
    """

    column: Integers
    start: Integers
    stop: Integers


class Tree(NamedTuple):
    """A root's parent is the number of columns. `lengths` are those of R's rows."""

    parents: Integers
    firsts: Integers  # Of each subtree.
    paths: Paths
    lengths: Integers

    @classmethod
    def of(cls, pointers: Integers, leftmost: Integers) -> Tree:
        """Takes a CSC pattern in which each entry is the first column of its row, in order."""
        count = len(pointers) - 1
        parents, firsts = _parents(leftmost[pointers[:-1]])
        column = numpy.arange(count).repeat(numpy.diff(pointers))
        following = numpy.append(leftmost[1:], 0)
        following[pointers[1:] - 1] = numpy.arange(count)
        is_new = leftmost < following
        column, start, following = column[is_new], leftmost[is_new], following[is_new]
        # A path ends where it meets the next: at the highest parent of the columns between them.
        paths = Paths(column, start, _range_maxima(parents, start, following))
        changes = numpy.bincount(start, minlength=count)
        changes -= numpy.bincount(paths.stop, minlength=count)
        return cls(parents, firsts, paths, 1 + _subtree_sums(firsts, changes))

    def front_starts(self, own_rows: Integers) -> Integers:
        """The first column of each front. `own_rows` counts the rows that begin at each column."""
        count, others = len(self.parents), self.lengths - 1
        # What a pivot stores beside itself: its row of U, and its column of L.
        borders = others + numpy.minimum(_subtree_sums(self.firsts, own_rows - 1), others)
        needed = starts_of(1 + borders)
        is_last = numpy.ones(count, bool)
        is_last[:-1] = (self.parents[:-1] != numpy.arange(1, count)) | (others[:-1] <= others[1:])
        lasts = is_last.nonzero()[0]
        pieces = lasts + 1, self.parents[lasts], borders[lasts], needed[lasts + 1]

        fronts: list[tuple[int, int, int]] = []  # Start, parent, and what is needed before it.
        start = before = 0
        for end, parent, border, until in zip(*(each.tolist() for each in pieces), strict=True):
            while fronts and fronts[-1][1] < end:
                earlier, _, since = fronts[-1]
                pivots = end - earlier
                allowed = (until - since) * (1 + _SHARE_OF_ZEROS) + _FREE_ZEROS
                if pivots * (pivots + border) > allowed:
                    break
                start, _, before = fronts.pop()
            fronts.append((start, parent, before))
            start, before = end, until
        return numpy.array([each[0] for each in fronts])


def _parents(lowest: Integers) -> tuple[Integers, Integers]:
    """A column's parent is the next that shares a row with it or with an earlier one.

    That makes a valid tree of any order, and the elimination tree of a postorder.
    """
    parents, firsts, roots = [len(lowest)] * len(lowest), [], [-1]
    for column, reach in enumerate(lowest.tolist()):
        while roots[-1] >= reach:
            parents[roots.pop()] = column
        firsts.append(roots[-1] + 1)
        roots.append(column)
    return numpy.array(parents), numpy.array(firsts)


def _subtree_sums(firsts: Integers, values: Integers) -> Integers:
    sums = starts_of(values)
    return sums[1:] - sums[firsts]


def _range_maxima(values: Integers, begins: Integers, ends: Integers) -> Integers:
    """Two windows whose length is a power of two cover each range."""
    exponents = (numpy.frexp(ends - begins)[1] - 1).astype(numpy.int8)
    maxima, windows = numpy.empty_like(begins), values
    for exponent in range(exponents.max(initial=-1) + 1):
        chosen, length = (exponents == exponent).nonzero()[0], 1 << exponent
        maxima[chosen] = numpy.maximum(windows[begins[chosen]], windows[ends[chosen] - length])
        windows = numpy.maximum(windows[:-length], windows[length:])
    return maxima
