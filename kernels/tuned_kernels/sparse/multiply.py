"""`spmv` and `spmm`: a sparse matrix times a dense operand, on either side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.runtime.gradient import NoRules
from tuned_kernels.runtime.layout import dense_strides
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, optional_tensor, require_tensor
from tuned_kernels.runtime.parsing import detached
from tuned_kernels.sparse.entries import by_rows
from tuned_kernels.sparse.gradients import Operator, Term
from tuned_kernels.sparse.matrix import Matrix, check_dense, check_rank, operation
from tuned_kernels.sparse.multiply_variants import (
    BalancedMatrix,
    BalancedVector,
    Multiplication,
    RowPerThread,
    RowPerWarp,
)
from tuned_kernels.sparse.row_lengths import longest_row

MULTIPLIED = dtypes.NUMBERS_BUT_BOOL


class Multiply(Op[Multiplication]):
    """With no dense operand, it sums each row. The caller has checked that the operands fit."""

    optional = ("other",)

    def __init__(self, name: str, *, by_matrix: bool = False) -> None:
        super().__init__(
            name,
            operands=("pointers", "indices", "values", "other"),
            options=("form", "longest", "dtype"),
            variants=(
                RowPerThread(),
                RowPerWarp(),
                BalancedMatrix() if by_matrix else BalancedVector(),
            ),
        )

    def __call__(self, matrix: Matrix, dense: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows = by_rows(matrix)
        form, pointers, indices = rows.pattern
        options = form, longest_row(matrix, rows), dtype
        return self.run((pointers, indices, rows.values, dense), options)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Multiplication:
        pointers, indices, values = (require_tensor(self.name, each) for each in operands[:3])
        dense, (form, longest, dtype) = optional_tensor(self.name, operands[3]), options
        shape = (form.rows, *(dense.shape[1:] if dense else ()))
        return Multiplication(
            output=to.describe(shape, dense_strides(shape), dtype, values.device),
            form=form,
            pointers=pointers,
            indices=indices,
            values=values,
            dense=dense,
            longest=longest,
        )


multiply_vector = Multiply("sparse.spmv")
_multiply_matrix = Multiply("sparse.spmm", by_matrix=True)


def check_inner_sizes(op: str, input: Tensor, other: Tensor) -> None:
    if input.shape[-1] != other.shape[0]:
        raise RuntimeError(
            f"{op}: shapes {list(input.shape)} (input) and {list(other.shape)} (other) cannot be "
            f"multiplied: their inner sizes are {input.shape[-1]} and {other.shape[0]}"
        )


@dataclass(frozen=True, kw_only=True)
class Product(Operator):
    """M times a vector or a matrix."""

    @property
    def solves(self) -> bool:
        return False

    def apply(self, dense: Tensor) -> Tensor:
        op = multiply_vector if dense.ndim == 1 else _multiply_matrix
        return op(self.oriented, dense, dense.dtype)

    def terms(self, dense: Tensor, result: Tensor, grad: Tensor, of_dense: Tensor) -> list[Term]:
        return [(grad, dense)]


def _product(op: Multiply, rank: int, input: Tensor, other: Tensor) -> Tensor:
    """Dense times sparse is the transpose of sparse times dense."""
    if not sparsity.is_sparse(input) and sparsity.is_sparse(other):
        matrix = Matrix.of(op.name, "other", other, MULTIPLIED, has_gradient=True)
        check_dense(op.name, "input", detached(input), (rank,))
        matrix.check_partner("input", input)
        check_inner_sizes(op.name, input, other)
        return Product(matrix=matrix, is_transposed=True)(input.t(), other).t()
    matrix = Matrix.of(op.name, "input", input, MULTIPLIED, has_gradient=True)
    check_rank(op.name, "other", other, (rank,))  # The op checks the rest, once for each plan.
    matrix.check_partner("other", other)
    if matrix.pattern.form.columns != other.shape[0]:
        check_inner_sizes(op.name, input, other)
    if input.requires_grad or other.requires_grad:
        return Product(matrix=matrix)(other, input)
    return op(matrix, other, other.dtype)


@operation(gradient=NoRules.COMPOSED)
def spmv(input: Tensor, other: Tensor) -> Tensor:
    """A sparse matrix times a dense vector, or a dense vector times a sparse matrix.

    The first call for a matrix waits for the GPU, to learn how its rows are spread.
    """
    return _product(multiply_vector, 1, input, other)


@operation(gradient=NoRules.COMPOSED)
def spmm(input: Tensor, other: Tensor) -> Tensor:
    """A sparse matrix times a dense one, or a dense one times a sparse one. The result is dense.

    The first call for a matrix waits for the GPU, to learn how its rows are spread.
    """
    return _product(_multiply_matrix, 2, input, other)
