"""The length of a matrix's longest row, learnt once. With the mean it gives the skew.

It only ever chooses among kernels that are right for any matrix. So it is kept for as long as the
indices' memory lives, and a write to them that torch does not tell us of can cost only time.
"""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.sparse.matrix import CSC, Matrix, Pattern
from tuned_kernels.sparse.steps import TALLY, Step

_MOST_MATRICES_PER_STORAGE = 1024
_MOST_THREADS = 1 << 15
_known: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, int]] = WeakKeyDictionary()
_find_longest = Step("sparse.spgemm/find_longest", "row_lengths.cu")


def measure(rows: Pattern, starts: Tensor | None = None) -> int:
    """The longest row of a CSR pattern. It waits for the GPU."""
    return _find_longest(min(rows.form.rows, _MOST_THREADS), (rows, starts), TALLY).item()


def longest_row(matrix: Matrix, as_rows: Matrix) -> int:
    """`as_rows` is the matrix as CSR. Only the first call for a matrix waits for the GPU."""
    known, key = _place(matrix)
    if (longest := known.get(key)) is not None:
        return longest
    if matrix.values.is_cuda and torch.cuda.is_current_stream_capturing():
        return len(matrix.values)  # A graph cannot wait, and so it is ready for the worst.
    with planned_by(None):  # `explain` and the tuner are to see the same calls every time.
        longest = measure(as_rows.pattern)
    remember(matrix, longest)
    return longest


def remember(matrix: Matrix, longest: int) -> None:
    known, key = _place(matrix)
    if len(known) >= _MOST_MATRICES_PER_STORAGE:
        known.clear()
    known[key] = longest


def _place(matrix: Matrix) -> tuple[dict[Hashable, int], Hashable]:
    """Matrices that share the tensor which gives their rows share this, whatever their values."""
    form, major, minor = matrix.pattern
    source = minor if form.layout == CSC else major
    storage = source.untyped_storage()
    if (known := _known.get(storage)) is None:
        known = _known[storage] = {}
    return known, (source.storage_offset(), form.layout, form.rows, minor.numel())
