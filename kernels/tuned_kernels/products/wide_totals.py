"""Adding a product to a total that is never of a half type, with no rounding between the two."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.products.cublas import by_cublas
from tuned_kernels.products.problem import Product
from tuned_kernels.products.template import arithmetic, contract
from tuned_kernels.products.variants import ARITHMETIC_VARIANTS
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Operand, optional_tensor, require_tensor


class _AddProduct(Op[Product]):
    """`total + a @ b`, of matrices. `out` may be `total`."""

    optional = ("total",)

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, total = self.operation, optional_tensor(self.operation, operands[2])
        a, b = (require_tensor(name, each) for each in operands[:2])
        problem = contract(
            name,
            a,
            b,
            to,
            dtype=dtypes.accumulator(a.dtype),
            extras={"bias": total},
            vendor=by_cublas(_by_torch, a.dtype),
            **arithmetic(a.dtype, *options),
        )
        return replace(problem, in_place=frozenset([total.slot] if total else []))


def _by_torch(a: Tensor, b: Tensor, total: Tensor | None, **out: Tensor) -> Tensor:
    how: dict[str, Any] = {"out_dtype": torch.float32, **out} if a.dtype.itemsize == 2 else out
    return torch.mm(a, b, **how) if total is None else torch.addmm(total, a, b, **how)


add_product = _AddProduct(
    "linear_cross_entropy/total",
    operands=("a", "b", "total"),
    options=("precision",),
    variants=ARITHMETIC_VARIANTS,
)
