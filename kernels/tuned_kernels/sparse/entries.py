"""A matrix as sorted keys with their values: the form in which layouts and patterns are changed.

A key is an entry's row and column in one integer (see `matrix.cuh`). Memory follows the number of
entries, and a row or a matrix may have any length.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tuned_kernels.indexing import nonzero
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.arguments import f64
from tuned_kernels.sorting import SortKeys
from tuned_kernels.sparse.matrix import COO, CSC, CSR, Form, Matrix, Pattern
from tuned_kernels.sparse.steps import TALLY, New, Step, summed_as

KEY = torch.uint64

_list_keys = Step("sparse.coalesce/list_keys", "entries.cu")
_mark_rises = Step("sparse.coalesce/mark_rises", "entries.cu")
_sort = SortKeys("sparse.coalesce/sort")
_take = Step("sparse.coalesce/take", "entries.cu")
_sum_runs = Step("sparse.coalesce/sum_runs", "entries.cu")
_find_starts = Step("sparse.to_dense/find_starts", "scatter.cu")
_compress = Step("sparse.to_csr/compress", "entries.cu")
_list_coordinates = Step("sparse.to_coo/list_coordinates", "entries.cu")
_pick = Step("sparse.to_coo/pick", "entries.cu")
_look_up = Step("sparse.add/look_up", "merge.cu")
_mark_large = Step("sparse.drop_small/mark_large", "dropping.cu")


def bits_for(size: int) -> int:
    return max(size - 1, 0).bit_length()


def keys_of(pattern: Pattern) -> Tensor:
    """In the order in which the entries are stored. Every pointer and index is checked."""
    count, column_bits = len(pattern.minor), bits_for(pattern.form.columns)
    # One key more makes the kernel run, and check the pointers, where there are no entries.
    return _list_keys(pattern.threads, (pattern, column_bits), New(KEY, (count or 1,)))[:count]


def take(source: Tensor, order: Tensor | None) -> Tensor:
    """`source[order]`, or with no order a copy."""
    count = len(source if order is None else order)
    return _take(count, (source, order), New(source.dtype, (count,)))


def marked(marks: Tensor) -> Tensor:
    """Where a vector is true. It waits for the GPU."""
    return nonzero(marks).view(-1)


def _large(values: Tensor, threshold: float) -> Tensor:
    count, marks = values.numel(), New(torch.bool, tuple(values.shape))
    return _mark_large(count, (values, count, values.shape[1], f64(threshold)), marks)


class Entries(NamedTuple):
    """`values` may be the very tensor that the entries were made from."""

    shape: tuple[int, int]
    keys: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: Matrix) -> Entries:
        """In order, with one entry for each place. It waits for the GPU."""
        return cls(matrix.shape, keys_of(matrix.pattern), matrix.values).coalesced()

    @classmethod
    def of_dense(cls, form: Form, dense: Tensor, threshold: float | None = None) -> Entries:
        """The elements that are not zero, or not small. It waits for the GPU."""
        shape = dense.shape[0], dense.shape[1]
        places = nonzero(dense if threshold is None else _large(dense, threshold)).unbind(1)
        keys = keys_of(Pattern(Form(form.op, form.name, COO, *shape), *places))
        return cls(shape, keys, keys).with_values_from(dense)

    @property
    def column_bits(self) -> int:
        return bits_for(self.shape[1])

    def coalesced(self) -> Entries:
        """Entries of one place are added in the order in which they stand."""
        if not self._rises(self.keys)[1].item():
            return self
        keys, order = self._sorted()
        starts = marked(self._rises(keys)[0])
        count, dtype = len(starts), self.values.dtype
        if count == len(keys):
            return Entries(self.shape, keys, take(self.values, order))
        arguments, types = (self.values, order, starts), (summed_as(dtype),)
        sums = _sum_runs(count, arguments, New(dtype, (count,)), types=types)
        return Entries(self.shape, take(keys, starts), sums)

    def above(self, threshold: float) -> Entries:
        """Without the entries that are small. It waits for the GPU."""
        return self.only(_large(self.values[:, None], threshold).view(-1))

    def only(self, marks: Tensor) -> Entries:
        kept = marked(marks)
        return Entries(self.shape, take(self.keys, kept), take(self.values, kept))

    def with_totals(self) -> Entries:
        """Sorted, with no wait. A place's first entry holds its total, and the rest zero."""
        keys, order = self._sorted()
        count, dtype = len(keys), self.values.dtype
        starts = _find_starts(count, (keys,), New(torch.int64, (count,)))
        arguments, types = (self.values, order, starts), (summed_as(dtype),)
        totals = _sum_runs(count, arguments, New(dtype, (count,)), types=types)
        return Entries(self.shape, keys, totals)

    def sorted(self) -> Entries:
        """Entries of one place stay apart, so there is no size to wait for."""
        keys, order = self._sorted()
        return Entries(self.shape, keys, take(self.values, order))

    def with_values_from(self, dense: Tensor) -> Entries:
        count, arguments = len(self.keys), (self.keys, self.column_bits, dense)
        return self._replace(values=_pick(count, arguments, New(dense.dtype, (count,))))

    def values_at(self, keys: Tensor) -> Tensor:
        """Of coalesced entries, with zero for a place that has none."""
        if keys is self.keys:
            return self.values
        found = New(self.values.dtype, (len(keys),))
        return _look_up(len(keys), (keys, self.keys, self.values), found)

    def as_rows(self, like: Form, index_dtype: torch.dtype) -> Matrix:
        """CSR, from sorted keys. Indices are widened where int32 would not hold them."""
        (rows, columns), count = self.shape, len(self.keys)
        dtype = index_dtype if max(count, columns) < 2**31 else torch.int64
        results = New(dtype, (rows + 1,)), New(dtype, (count,))
        indices = _compress(max(rows + 1, count), (self.keys, self.column_bits), *results)
        return Matrix(Pattern(Form(like.op, like.name, CSR, rows, columns), *indices), self.values)

    def as_coordinates(self, like: Form) -> Matrix:
        form = Form(like.op, like.name, COO, *self.shape)
        return Matrix(Pattern(form, *self._coordinates().unbind()), self.values)

    def tensor(self, like: Form, index_dtype: torch.dtype) -> Tensor:
        """In the layout of `like`. For CSC these are the entries of the transpose."""
        if like.layout == COO:
            indices = self._coordinates()
            return sparsity.assemble(COO, self.shape, indices, self.values, coalesced=True)
        _, pointers, indices = self.as_rows(like, index_dtype).pattern
        shape = self.shape[::-1] if like.layout == CSC else self.shape
        return sparsity.assemble(like.layout, shape, pointers, indices, self.values)

    def _coordinates(self) -> Tensor:
        count, arguments = len(self.keys), (self.keys, self.column_bits)
        indices: Tensor = _list_coordinates(count, arguments, New(torch.int64, (2, count)))
        return indices

    def _sorted(self) -> tuple[Tensor, Tensor]:
        return _sort(self.keys, bits_for(self.shape[0]) + self.column_bits)

    @staticmethod
    def _rises(keys: Tensor) -> tuple[Tensor, Tensor]:
        return _mark_rises(len(keys), (keys,), New(torch.bool, (len(keys),)), TALLY)


def entries_for(layout: torch.layout, matrix: Matrix) -> Entries:
    """The entries in the order in which `layout` stores them."""
    return Entries.of(matrix.transposed() if layout == CSC else matrix)


def by_rows(matrix: Matrix) -> Matrix:
    """The matrix as CSR, with no wait. Its rows may still be unsorted, and repeat a column."""
    if matrix.pattern.form.layout is CSR:
        return matrix
    entries = Entries(matrix.shape, keys_of(matrix.pattern), matrix.values)
    in_order = entries if matrix.is_coalesced else entries.sorted()
    return in_order.as_rows(matrix.form, torch.int32)
