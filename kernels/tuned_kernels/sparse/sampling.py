"""`sampled_product`, of which a sparse matrix's gradient in a product or a solve is made."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tuned_kernels import elementwise
from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.sparse.entries import Entries, bits_for, entries_for
from tuned_kernels.sparse.matrix import COO, CSC, Matrix, check_dense, operation
from tuned_kernels.sparse.steps import New, Step, summed_as

_OP = "sparse.sampled_product"
_sample = Step(f"{_OP}/sample_product", "sampling.cu")
_sample_sparse = Step(f"{_OP}/sample_sparse_product", "sampling.cu")


def conjugated(tensor: Tensor) -> Tensor:
    return elementwise.conj_physical(tensor) if tensor.is_complex() else tensor


def places_of_gradient(input: Tensor, matrix: Matrix) -> Entries:
    """The entries of `matrix`, which was made of `input`, in the order of its layout."""
    entries = entries_for(input.layout, matrix)
    # A custom autograd function gets the gradient with its indices, and can place it itself.
    is_made_by_torch = not isinstance(input.grad_fn, BackwardCFunction | None)
    if is_made_by_torch and input.layout != COO and entries.values is not matrix.values:
        # torch's constructor would hand each value the gradient of its place in the sorted order.
        raise RuntimeError(
            f"sparse: a CSR or CSC matrix of shape {list(input.shape)} has unsorted or repeated "
            "indices, so PyTorch cannot pass its gradient on to the values that it was made from. "
            "Sort the indices and add the repeats, or make it with torch.sparse_coo_tensor."
        )
    return entries


def as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype is dtype else elementwise.cast(values, dtype)


def _of_dense(entries: Entries, left: Tensor, right: Tensor, diagonals: tuple[int, int]) -> Tensor:
    count, width, dtype = len(entries.keys), left.shape[1], left.dtype
    lane_bits = min(bits_for(width // 4), 5)
    arguments = entries.keys, entries.column_bits, *diagonals, left, right, width, lane_bits
    return _sample(count << lane_bits, arguments, New(dtype, (count,)), types=(summed_as(dtype),))


def _of_sparse(entries: Entries, left: Matrix, right: Matrix, diagonals: tuple[int, int]) -> Tensor:
    count, dtype = len(entries.keys), dtypes.accumulator(left.values.dtype)
    first, second = (
        Entries.of(x._replace(values=as_dtype(x.values, dtype))).as_rows(x.form, torch.int32)
        for x in (left, right)
    )
    arguments = entries.keys, entries.column_bits, *diagonals, *first[:2], *second[:2]
    return as_dtype(_sample_sparse(count, arguments, New(dtype, (count,))), left.values.dtype)


@operation(is_internal=True)
def sampled_product(
    input: Tensor,
    left: Tensor,
    right: Tensor,
    *,
    by_columns: bool = False,
    diagonals: tuple[int, int] | None = None,
) -> Tensor:
    """`left @ right.mH`, or `by_columns` `left.mH @ right`, on the pattern of `input`.

    Both are dense or both are sparse. Entries outside the first and last `diagonals` are zero.
    """
    matrix = Matrix.of(_OP, "input", input, dtypes.INEXACT)
    for name, side, size in (("left", left, input.shape[0]), ("right", right, input.shape[1])):
        if not sparsity.is_sparse(left):
            check_dense(_OP, name, side, (2,))
        matrix.check_partner(name, side)
        if side.shape[:: -1 if by_columns else 1] != (size, left.shape[not by_columns]):
            raise RuntimeError(
                f"{_OP}: {name} has shape {list(side.shape)}, which does not fit that of input, "
                f"{list(input.shape)}, and the other factor"
            )
    lowest, highest = diagonals or (-input.shape[0], input.shape[1])
    entries, is_flipped = places_of_gradient(input, matrix), input.layout == CSC
    order, band = (-1, (-highest, -lowest)) if is_flipped else (1, (lowest, highest))
    if sparsity.is_sparse(left):
        sides = Matrix.of(_OP, "left", left), Matrix.of(_OP, "right", right)
        first, second = (x.transposed() if by_columns else x for x in sides[::order])
        values = _of_sparse(entries, first, second, band)
    else:
        one, other = (x.T if by_columns else x for x in (left, right)[::order])
        values = _of_dense(entries, one, other, band)
    values = conjugated(values) if is_flipped != by_columns else values
    return entries._replace(values=values).tensor(matrix.form, matrix.index_dtype)
