"""Between torch's sparse tensors and SciPy's, and the bound on a sum of entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance.bounds import SUM_RULE, Answer, Judge, sum_error, within
from conformance.comparison import widened
from tuned_kernels.runtime import sparsity


def scipy_sparse() -> Any:
    """Imported on demand, as every worker loads every spec."""
    import scipy.sparse.linalg

    return scipy.sparse


def widest(tensor: Tensor) -> Tensor:
    """In double precision, or as int64."""
    return widened(tensor) if tensor.is_floating_point() or tensor.is_complex() else tensor.long()


def array(tensor: Tensor) -> Any:
    return numpy.ascontiguousarray(widest(tensor).numpy(force=True)).reshape(tensor.shape)


def dense(result: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    made = torch.from_numpy(numpy.asarray(result))
    return torch.empty(made.shape, dtype=dtype, device=device).copy_(made.to(device))


def to_scipy(tensor: Tensor) -> Any:
    """The entries as they are stored, perhaps in the tensor's own memory."""
    if tensor.layout == torch.strided:
        return scipy_sparse().coo_array(array(tensor))
    *indices, values = map(array, sparsity.parts(tensor))
    build = getattr(scipy_sparse(), f"{sparsity.layout_name(tensor.layout)}_array")
    parts = (tuple(indices[0]),) if tensor.is_sparse else indices[::-1]
    return build((values, *parts), shape=tuple(tensor.shape))


def summed_up(matrix: Any, format: str = "csr") -> Any:
    """A sorted copy with one entry for each place. Zeros stay."""
    found = matrix.asformat(format, copy=True)
    found.sum_duplicates()
    return found


def ones_at(matrix: Any) -> Any:
    """SciPy's arithmetic drops zeros from its results, so patterns are worked out from ones."""
    return matrix._with_data(numpy.ones(matrix.nnz, dtype=numpy.float32))


def values_at(matrix: Any, pattern: Any) -> Any:
    """The elements at the places of a sorted CSR pattern."""
    return summed_up(matrix)[pattern.tocoo().coords] if pattern.nnz else matrix.data[:0]


def index_dtype_of(*tensors: Tensor) -> torch.dtype:
    """int32 if all of them have that."""
    found = {sparsity.parts(x)[0].dtype if sparsity.is_sparse(x) else None for x in tensors}
    return torch.int32 if found == {torch.int32} else torch.int64


def to_torch(
    matrix: Any,
    layout: torch.layout,
    dtype: torch.dtype,
    index_dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    found = summed_up(matrix, "csc" if layout == torch.sparse_csc else "csr")
    if layout == torch.sparse_coo:
        indices = [dense(numpy.stack(found.tocoo().coords), torch.int64, device)]
    else:
        indices = [dense(each, index_dtype, device) for each in (found.indptr, found.indices)]
    values = dense(found.data, dtype, device)
    return sparsity.assemble(layout, found.shape, *indices, values, coalesced=True)


def count_terms(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
    """How many terms each element of a result adds up: the result if all entries were ones."""

    def ones(tensor: Tensor) -> Tensor:
        if sparsity.is_sparse(tensor):
            return sparsity.with_values(tensor, torch.ones_like)
        return (tensor != 0).to(tensor.dtype)

    return answer.rerun(ones).abs()


def added(terms: Callable[..., Tensor] = count_terms, *, only_moves: bool = False) -> Judge:
    """The bound on sums, by each element's own terms. With `only_moves`, a lone one is exact."""

    def allowance(answer: Answer, *args: Any, **kwargs: Any) -> Tensor:
        count = terms(answer, *args, **kwargs)
        allowed = sum_error(answer, 4 + 2 * count.sqrt(), answer.accumulator, count / 2)
        return allowed.masked_fill(count <= 1, 0) if only_moves else allowed

    return within(allowance, SUM_RULE)
