"""A pattern on the host, and an order of its columns that keeps the fill small."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[Any]
_SHORT_ROW, _LONG_COLUMN = 32, 512


class Places(NamedTuple):
    """Distinct places. A matrix that is factored has at least as many rows as columns."""

    shape: tuple[int, int]
    rows: Integers
    columns: Integers

    def as_scipy(self, values: Any) -> Any:
        import scipy.sparse  # It is slow to load, and only these solvers need it.

        indices = self.rows.astype(numpy.intc), self.columns.astype(numpy.intc)
        return scipy.sparse.coo_array((values, indices), self.shape)


def inverse(order: Integers) -> Integers:
    ranks = numpy.empty_like(order)
    ranks[order] = numpy.arange(len(order))
    return ranks


def starts_of(sizes: Integers) -> Integers:
    """Where each of some consecutive pieces starts, and then where the last ends."""
    return numpy.concatenate(([0], sizes.cumsum()))


def matched_rows(places: Places) -> Integers:
    """A row of its own for as many columns as can have one, and -1 for the others.

    It is a flow from the columns to the rows, by Dinic's method. SciPy's own matching can take
    minutes on a mesh whose rows are shuffled.
    """
    from scipy.sparse.csgraph import maximum_flow

    (height, count), rows, columns = places
    if numpy.count_nonzero(rows == columns) == count:
        return numpy.arange(count)
    source, sink = count + height, count + height + 1
    edges = Places(
        (sink + 1, sink + 1),
        numpy.concatenate((numpy.full(count, source), columns, numpy.arange(count, source))),
        numpy.concatenate((numpy.arange(count), count + rows, numpy.full(height, sink))),
    )
    graph = edges.as_scipy(numpy.ones(len(edges.rows), numpy.intc)).tocsr()
    flow = maximum_flow(graph, source, sink, method="dinic").flow[:count].tocoo()
    matched, is_used = numpy.full(count, -1), flow.data > 0
    matched[flow.row[is_used]] = flow.col[is_used] - count
    return matched


def column_order(places: Places, matched: Integers) -> Integers:
    """COLAMD's order, as a postorder of its elimination tree."""
    height, count = places.shape
    if height == count:
        return _colamd(count, inverse(matched)[places.rows], places.columns)
    # A tall matrix becomes [[1, 0], [A, 1]], which joins no columns that A does not. But each new
    # column costs COLAMD the lengths of its row's columns, so long ones are left out and go last.
    (height, _), rows, columns = _with_fewer_rows(places)
    is_long = numpy.bincount(columns, minlength=count) > _LONG_COLUMN
    is_kept = ~is_long[columns]
    order = _colamd(count + height, count + rows[is_kept], columns[is_kept])
    order = order[order < count]
    return order[is_long[order].argsort(stable=True)]


def _with_fewer_rows(places: Places) -> Places:
    """A pattern with the same AᴴA: if that is smaller, short rows become their pairs of columns."""
    (height, count), rows, columns = places
    is_short = numpy.bincount(rows)[rows] <= _SHORT_ROW
    short = Places(places.shape, rows[is_short], columns[is_short])
    matrix = short.as_scipy(numpy.ones(len(short.rows), bool)).tocsr()
    first, second = (matrix.T @ matrix).tocoo().coords
    first, second = first[first < second], second[first < second]
    if 2 * len(first) >= len(short.rows):
        return places
    pairs = height + numpy.arange(len(first))
    return Places(
        (height + len(pairs), count),
        numpy.concatenate((rows[~is_short], pairs, pairs)),
        numpy.concatenate((columns[~is_short], first, second)),
    )


def _colamd(side: int, rows: Integers, columns: Integers) -> Integers:
    """Of a square pattern, to which the diagonal is added.

    SciPy offers it only as a part of a factorisation. So it is given the identity with zeros in the
    other places, whose incomplete factors take no time to find.
    """
    from scipy.sparse.linalg import spilu

    is_off, diagonal = rows != columns, numpy.arange(side)
    square = Places(
        (side, side),
        numpy.concatenate((diagonal, rows[is_off])),
        numpy.concatenate((diagonal, columns[is_off])),
    )
    values = numpy.zeros(len(square.rows), numpy.float32)
    values[:side] = 1
    factors = spilu(
        square.as_scipy(values).tocsc(),
        drop_tol=0.5,
        fill_factor=1,
        drop_rule="basic",
        permc_spec="COLAMD",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
    )
    return inverse(factors.perm_c.astype(numpy.int64))
