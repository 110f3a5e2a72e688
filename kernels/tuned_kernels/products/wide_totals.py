"""Adding a product of halves to a float32 total, with no rounding between the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.products.cublas import by_cublas
from tuned_kernels.products.problem import Product
from tuned_kernels.products.template import arithmetic, check_dtypes, check_ranks, contract
from tuned_kernels.products.variants import ARITHMETIC_VARIANTS
from tuned_kernels.runtime.layout import lie_alike
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    check_dtype,
    optional_tensor,
    require_tensor,
)
from tuned_kernels.runtime.public import operation


class _IntoTotal(Product):
    def beats_vendor(self, suits: Callable[[str], bool]) -> bool:
        """cuBLAS is the faster at reading the total, unless the halves' rows are unaligned."""
        is_aligned = all(each.alignment(each.is_by_column) >= 8 for each in self.sides)
        return self.is_tiny if is_aligned else super().beats_vendor(suits)


class _AddProduct(Op[Product]):
    optional = ("total",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, total = self.name, optional_tensor(self.name, operands[2])
        a, b = (require_tensor(name, each) for each in operands[:2])
        check_ranks(name, (2, 2), a, b)
        check_dtypes(name, (torch.float16, torch.bfloat16), a, b)
        if total:
            check_dtype(name, total, (torch.float32,))
        problem = contract(
            name,
            a,
            b,
            to,
            kind=_IntoTotal,
            dtype=torch.float32,
            extras={"bias": total},
            vendor=by_cublas(_by_torch, a.dtype),
            **arithmetic(a.dtype),
        )
        in_place = [total.slot] if total and lie_alike(total, problem.output) else []
        return replace(problem, in_place=frozenset(in_place))


def _by_torch(a: Tensor, b: Tensor, total: Tensor | None, **out: Any) -> Tensor:
    if total is None:
        return torch.mm(a, b, out_dtype=torch.float32, **out)
    return torch.addmm(total, a, b, out_dtype=torch.float32, **out)


_add_product = _AddProduct(
    "add_product", operands=("a", "b", "total"), variants=ARITHMETIC_VARIANTS
)


@operation(is_internal=True)
def add_product(
    a: Tensor, b: Tensor, total: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`a @ b + total` in float32, for matrices of a half type. `out` may be `total`."""
    return _add_product.run((a, b, total), (), out)
