"""All that a factorisation needs to know of a pattern: its fronts, their order and their memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy

from tuned_kernels.sparse.multifrontal.ordering import (
    Integers,
    Places,
    column_order,
    inverse,
    starts_of,
)
from tuned_kernels.sparse.multifrontal.stretching import stretched
from tuned_kernels.sparse.multifrontal.tree import Paths, Tree

PANEL = 16  # As in `fronts.cuh`.
Array = TypeVar("Array")


class Fronts(NamedTuple):
    """The members of `Front` in `fronts.cuh`, which explains them, each for all the fronts."""

    pivots: Integers
    steps: Integers
    height: Integers
    width: Integers
    own_rows: Integers
    passed_rows: Integers
    first_pivot: Integers
    first_step: Integers
    first_row: Integers
    first_column: Integers
    first_strip: Integers
    stored_at: Integers
    matrix_at: Integers
    vector_at: Integers
    parent: Integers
    row_in_parent: Integers
    children_begin: Integers
    children_end: Integers
    level_begin: Integers
    level_end: Integers


class Sizes(NamedTuple):
    """`rows` and `columns` are those after stretching. The last three count elements."""

    rows: int
    columns: int
    empty_rows: int
    fronts: int
    strips: int
    steps: int
    tallest: int
    stored: int
    matrix_workspace: int
    vector_workspace: int


class Tables(NamedTuple, Generic[Array]):
    """The members of `Structure` in `fronts.cuh`, and then the entries of each column."""

    fronts: Array
    owners: Array
    front_columns: Array
    row_order: Array
    column_order: Array
    pointers: Array
    indices: Array
    sources: Array
    column_pointers: Array
    column_sources: Array


def analyse(
    places: Places, matched: Integers, *, stretches: bool, admit: Callable[[Sizes], None]
) -> tuple[Sizes, Tables[Integers]]:
    """`admit` may raise. Until it has been called, memory and time follow the number of entries."""
    sources = numpy.arange(len(places.rows))
    if stretches:
        places, matched, sources = stretched(places, matched)
    (height, count), order = places.shape, column_order(places, matched)
    ordered = places._replace(columns=inverse(order)[places.columns]).as_scipy(sources).tocsr()
    leftmost, is_used = numpy.full(height, count), numpy.diff(ordered.indptr) > 0
    leftmost[is_used] = ordered.indices[ordered.indptr[:-1][is_used]]
    row_order = leftmost.argsort(stable=True)
    ordered, leftmost = ordered[row_order], leftmost[row_order]

    by_columns = ordered.tocsc()
    tree = Tree.of(by_columns.indptr, leftmost[by_columns.indices])
    own_rows = numpy.bincount(leftmost, minlength=count + 1)[:count]
    starts = numpy.append(tree.front_starts(own_rows), count)
    front_of = numpy.arange(len(starts)).repeat(numpy.append(numpy.diff(starts), 1))
    parents = front_of[tree.parents[starts[1:] - 1]]
    fronts, sizes = _laid_out(
        starts, parents, tree.lengths[starts[1:] - 1] - 1, starts_of(own_rows)[starts], height
    )
    admit(sizes)
    strips = numpy.diff(fronts.first_strip, append=sizes.strips)
    lists = (
        numpy.arange(sizes.fronts).repeat(strips),
        _other_columns(tree.paths, front_of, parents),
        row_order,
        order,
        ordered.indptr,
        ordered.indices,
        ordered.data,
        by_columns.indptr,
        by_columns.data,
    )
    table = numpy.stack(fronts, 1, dtype=numpy.int64).ravel()
    return sizes, Tables(table, *(each.astype(numpy.int32, copy=False) for each in lists))


def _laid_out(
    starts: Integers, parents: Integers, others: Integers, first_rows: Integers, rows: int
) -> tuple[Fronts, Sizes]:
    """Takes the fronts in postorder, and sorts them by level, the furthest from a root first.

    A front then passes rows only to the next level, so two levels' workspace serves all of them.
    """
    count, pivots, own_rows = len(parents), numpy.diff(starts), numpy.diff(first_rows)
    height, passed, row_in_parent = _heights(parents, pivots, others, own_rows)
    depths = _depths(parents)
    order = numpy.argsort(-depths, stable=True)
    first_column = starts_of(others)[order]
    pivots, others, height, passed, depths = (
        each[order] for each in (pivots, others, height, passed, depths)
    )
    parent = numpy.append(inverse(order), count)[parents[order]]
    width, numbers = pivots + others, numpy.arange(count)
    steps = numpy.where(pivots + passed < height, width, pivots)
    strips = -(-steps // PANEL) - (-(width - steps) // PANEL)
    level_begin, level_end = (numpy.searchsorted(-depths, -depths, x) for x in ("left", "right"))

    def alternating(needs: Integers) -> tuple[Integers, int]:
        before, is_odd = starts_of(needs), depths % 2
        totals = before[level_end] - before[level_begin]
        even, odd = (int(totals[is_odd == each].max(initial=0)) for each in (0, 1))
        return before[:-1] - before[level_begin] + is_odd * even, even + odd

    matrix_at, matrix_workspace = alternating(height * strips * PANEL)
    vector_at, vector_workspace = alternating(numpy.maximum(height, width))
    first_step, first_strip = starts_of(steps), starts_of(strips)
    stored_at = starts_of(height * steps + pivots * (width - steps))
    fronts = Fronts(
        pivots=pivots,
        steps=steps,
        height=height,
        width=width,
        own_rows=own_rows[order],
        passed_rows=passed,
        first_pivot=starts[order],
        first_step=first_step[:-1],
        first_row=first_rows[order],
        first_column=first_column,
        first_strip=first_strip[:-1],
        stored_at=stored_at[:-1],
        matrix_at=matrix_at,
        vector_at=vector_at,
        parent=parent,
        row_in_parent=row_in_parent[order],
        children_begin=numpy.searchsorted(parent, numbers, "left"),
        children_end=numpy.searchsorted(parent, numbers, "right"),
        level_begin=level_begin,
        level_end=level_end,
    )
    return fronts, Sizes(
        rows=rows,
        columns=int(starts[-1]),
        empty_rows=rows - int(first_rows[-1]),
        fronts=count,
        strips=int(first_strip[-1]),
        steps=int(first_step[-1]),
        tallest=int(height.max()),
        stored=int(stored_at[-1]),
        matrix_workspace=matrix_workspace,
        vector_workspace=vector_workspace,
    )


def _heights(
    parents: Integers, pivots: Integers, others: Integers, own_rows: Integers
) -> tuple[Integers, Integers, Integers]:
    """Each front's rows, those that it passes on, and where they start in its parent.

    Only in a tall matrix can a front have more rows left than columns. If it has far more, QR goes
    on to reduce them to a triangle.
    """
    heights, passed, places = [*own_rows.tolist(), 0], [], []
    listed = zip(parents.tolist(), pivots.tolist(), others.tolist(), strict=True)
    for front, (parent, taken, columns) in enumerate(listed):
        left = heights[front] - taken
        passed.append(columns if 2 * left > 3 * columns else left)
        places.append(heights[parent])
        heights[parent] += passed[-1]
    return numpy.array(heights[:-1]), numpy.array(passed), numpy.array(places)


def _depths(parents: Integers) -> Integers:
    """By pointer jumping."""
    count = len(parents)
    above, depths = numpy.append(parents, count), numpy.append(parents < count, 0)
    while (above < count).any():
        above, depths = above[above], depths + depths[above]
    return depths[:-1]


def _other_columns(paths: Paths, front_of: Integers, parents: Integers) -> Integers:
    """The columns of each front after its pivots, in order, with the fronts in postorder."""
    columns, at, stop = paths.column, front_of[paths.start], front_of[paths.stop]
    keys = [columns[:0]]
    while len(going := (at < stop).nonzero()[0]):
        columns, at, stop = columns[going], at[going], stop[going]
        keys.append(at << 32 | columns)
        at = parents[at]
    return numpy.sort(numpy.concatenate(keys)) & 0xFFFFFFFF
