"""Autograd for products and solves, which are linear in their dense operand.

A sparse matrix's gradient is the dense one on its pattern, as in `torch.sparse.mm`. It is
coalesced, and has the matrix's layout. The engine in `gradients/` sees only an op's dense operands.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.layout import cat
from tuned_kernels.runtime.public import never_compiled
from tuned_kernels.sparse.matrix import Matrix
from tuned_kernels.sparse.sampling import conjugated, sampled_product

# (left, right) stands for `left @ right.mH`.
Term = tuple[Tensor, Tensor]


def needs_gradient(*operands: Any) -> bool:
    return torch.is_grad_enabled() and compat.any_requires_grad(*operands)


def refuse_second_gradient(op: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{op}: the gradient of a sparse matrix has no backward, so create_graph=True cannot "
            "be used while one requires grad"
        )


@dataclass(frozen=True, kw_only=True)
class Operator(ABC):
    """A linear function of a dense operand, made from a matrix M.

    M is `matrix`, transposed and conjugated as the flags say.
    """

    matrix: Matrix
    is_transposed: bool = False
    is_conjugated: bool = False

    @abstractmethod
    def apply(self, dense: Tensor) -> Tensor:
        """As if it were not conjugated, or with `applies_conjugate` as if it were."""

    @abstractmethod
    def terms(self, dense: Tensor, result: Tensor, grad: Tensor, of_dense: Tensor) -> list[Term]:
        """The gradient of M, given that of the result and, if it `solves`, that of `dense`."""

    @property
    def solves(self) -> bool:
        return True

    @property
    def applies_conjugate(self) -> bool:
        return False

    @property
    def diagonals(self) -> tuple[int, int] | None:
        """The first and the last that it reads of `matrix`, unless it reads all."""
        return None

    @property
    def oriented(self) -> Matrix:
        return self.matrix.transposed() if self.is_transposed else self.matrix

    def adjoint(self) -> Self:
        return replace(
            self, is_transposed=not self.is_transposed, is_conjugated=not self.is_conjugated
        )

    def __call__(self, dense: Tensor, source: Tensor | None = None) -> Tensor:
        """`source` is the sparse tensor of `matrix`, if autograd is to reach it."""
        if needs_gradient(dense, source):
            return _Applied.apply(self, dense, source)  # type: ignore[no-untyped-call]
        if self.is_conjugated == self.applies_conjugate:
            return self.apply(dense)
        return conjugated(self.apply(conjugated(dense)))

    def gradient(self, source: Tensor, terms: Sequence[Term]) -> Tensor:
        """That of the sparse tensor, from that of M."""
        left, right = (_side_by_side(each) for each in zip(*terms, strict=True))
        if self.is_transposed != self.is_conjugated:
            left, right = conjugated(left), conjugated(right)
        pair = (right, left) if self.is_transposed else (left, right)
        return sampled_product(source, *pair, diagonals=self.diagonals)


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    matrices = [each if each.ndim == 2 else each[:, None] for each in tensors]
    return cat(matrices, 1) if matrices[1:] else matrices[0]


class _Applied(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: Operator, dense: Tensor, source: Tensor | None) -> Tensor:
        result = operator(dense)
        context.operator, is_read = operator, context.needs_input_grad[2]
        kept = dense if is_read else None, result if is_read and operator.solves else None
        context.save_for_backward(source, *kept)
        return result

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operator, (source, dense, result) = context.operator, context.saved_tensors
        _, needs_dense, needs_matrix = context.needs_input_grad
        if needs_matrix:
            refuse_second_gradient(operator.matrix.form.op)
        of_dense = operator.adjoint()(grad) if needs_dense or operator.solves else None
        if not needs_matrix:
            return None, of_dense, None
        of_matrix = operator.gradient(source, operator.terms(dense, result, grad, of_dense))
        return None, of_dense if needs_dense else None, of_matrix
