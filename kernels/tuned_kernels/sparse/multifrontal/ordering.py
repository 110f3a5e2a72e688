"""A pattern on the host, and an order of its columns that keeps the fill small."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[Any]


class Places(NamedTuple):
    """Distinct places, of a matrix with at least as many rows as columns."""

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
    """A row of its own for as many columns as can have one, and -1 for the others."""
    from scipy.sparse.csgraph import maximum_bipartite_matching

    if numpy.count_nonzero(places.rows == places.columns) == places.shape[1]:
        return numpy.arange(places.shape[1])
    graph = places.as_scipy(numpy.ones(len(places.rows), numpy.int8)).tocsr()
    return numpy.asarray(maximum_bipartite_matching(graph, "row"), numpy.int64)


def column_order(places: Places, matched: Integers) -> Integers:
    """COLAMD's order, as a postorder of its elimination tree.

    SciPy offers it only as a part of a factorisation. So it is given a square matrix of the same
    pattern whose incomplete factors are its diagonal, which takes no time to find. Each unmatched
    row gets a column to itself, and that joins no columns which the row does not join already.
    """
    from scipy.sparse.linalg import spilu

    side, count = places.shape
    spare = numpy.ones(side, bool)
    spare[matched] = False
    rows = inverse(numpy.concatenate((matched, spare.nonzero()[0])))[places.rows]
    is_off, diagonal = rows != places.columns, numpy.arange(side)
    square = Places(
        (side, side),
        numpy.concatenate((diagonal, rows[is_off])),
        numpy.concatenate((diagonal, places.columns[is_off])),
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
    order = inverse(factors.perm_c.astype(numpy.int64))
    return order[order < count]
