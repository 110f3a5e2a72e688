"""`matmul` and its special cases, and products over other semirings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.products.cublas import by_cublas
from tuned_kernels.products.problem import Product, Ring
from tuned_kernels.products.template import (
    MULTIPLIED,
    arithmetic,
    check_dtypes,
    check_ranks,
    contract,
    refusal,
)
from tuned_kernels.products.variants import (
    DIRECTLY,
    FEW_ROWS,
    GEMV,
    MATMUL_VARIANTS,
    REGISTERS,
    VENDOR,
    built_from,
)
from tuned_kernels.runtime import dtypes, sparsity
from tuned_kernels.runtime.flags import matmul_precision
from tuned_kernels.runtime.layout import lie_alike
from tuned_kernels.runtime.op import Op
from tuned_kernels.runtime.operands import Destination, Number, Operand, ScalarInfo, require_tensor
from tuned_kernels.runtime.parsing import number, number_encoder
from tuned_kernels.runtime.promotion import kind
from tuned_kernels.runtime.public import operation
from tuned_kernels.runtime.registry import OPERATIONS

_DENSE = torch.strided
_SEMIRINGS = {
    "min_plus": "Semiring<Extreme<false>, Sum, {}>",
    "max_plus": "Semiring<Largest, Sum, {}>",
    "max_min": "Semiring<Largest, Extreme<false>, {}>",
    "min_max": "Semiring<Extreme<false>, Largest, {}>",
    "plus_max": "Semiring<Sum, Largest, {}>",
    "or_and": "OrAnd<{}>",
}
_OF_INTEGERS = {
    **_SEMIRINGS,
    "min_plus": "Semiring<Extreme<false>, PathLength<false>, {}>",
    "max_plus": "Semiring<Largest, PathLength<true>, {}>",
}


class _Matmul(Op[Product]):
    """With `ranks` it takes only operands of those, and broadcasts none."""

    def __init__(self, name: str, second: str, ranks: Sequence[int] = ()) -> None:
        variants = (FEW_ROWS, GEMV, VENDOR, DIRECTLY) if 1 in ranks else MATMUL_VARIANTS
        super().__init__(
            name, operands=("input", second), options=("precision",), variants=variants
        )
        self._ranks = ranks

    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, (a, b) = self.name, (require_tensor(self.name, each) for each in operands)
        if self._ranks:
            check_ranks(name, self._ranks, a, b)
            if a.shape[:-2] != b.shape[:-2]:
                raise refusal(name, "the batch sizes differ", a, b)
        check_dtypes(name, MULTIPLIED, a, b)
        vendor = by_cublas(getattr(torch, name), a.dtype)
        return contract(name, a, b, to, vendor=vendor, **arithmetic(a.dtype, *options))


class _Addmm(Op[Product]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        input, a, b = (require_tensor("addmm", each) for each in operands[:3])
        (beta, alpha), (precision, ignores_input, is_scaled) = operands[3:], options
        assert isinstance(beta, ScalarInfo)
        assert isinstance(alpha, ScalarInfo)
        check_ranks("addmm", (2, 2), a, b)
        check_dtypes("addmm", MULTIPLIED, a, b, input)
        for each in (beta, alpha):
            if kind(each.dtype) == 3 and kind(a.dtype) < 3:
                raise refusal("addmm", f"{each.name} is complex, and the matrices are not", a, b)

        extras: dict[str, Operand] = {"bias": input}
        extras |= {"alpha": alpha, "beta": beta} if is_scaled else {}
        value = dtypes.accumulator(a.dtype)
        # In halves, cuBLAS may round the product before it adds anything but a plain bias.
        is_bias = (input.shape, input.strides) == (b.shape[1:], (1,)) and not is_scaled
        is_half = a.dtype in (torch.float16, torch.bfloat16)
        rounds_once = is_bias or ignores_input or not is_half
        problem = contract(
            "addmm",
            a,
            b,
            to,
            extras=extras,
            encoders={each.slot: number_encoder("addmm", each, value) for each in (beta, alpha)},
            vendor=by_cublas(_torch_addmm, a.dtype) if rounds_once else None,
            **arithmetic(a.dtype, precision),
        )
        if ignores_input:  # Not even a NaN in it counts.
            problem = replace(problem, extras={"alpha": alpha})
        in_place = frozenset([input.slot] if lie_alike(input, problem.output) else [])
        return replace(problem, in_place=in_place)


def _torch_addmm(
    input: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number, **out: Tensor
) -> Tensor:
    return torch.addmm(input, a, b, beta=beta, alpha=alpha, **out)


class _SemiringMatmul(Op[Product]):
    def prepare(
        self, operands: Sequence[Operand], options: Sequence[Any], to: Destination
    ) -> Product:
        name, (semiring,) = self.name, options
        a, b = (require_tensor(name, each) for each in operands)
        if not isinstance(semiring, str) or semiring not in _SEMIRINGS:
            raise ValueError(
                f"{name}: semiring is {semiring!r}, and must be one of {', '.join(_SEMIRINGS)}"
            )
        # Narrower integers are computed in 32 bits, where they would neither wrap nor end alike.
        logical = (torch.bool, torch.uint8) if semiring == "or_and" else ()
        check_dtypes(name, (*dtypes.FLOATS, torch.int32, torch.int64, *logical), a, b)
        template = (_SEMIRINGS if a.dtype.is_floating_point else _OF_INTEGERS)[semiring]
        return contract(name, a, b, to, ring=Ring(template, dtypes.accumulator(a.dtype)))


_matmul, _mm = _Matmul("matmul", "other"), _Matmul("mm", "mat2", (2, 2))
_bmm, _mv = _Matmul("bmm", "mat2", (3, 3)), _Matmul("mv", "vec", (2, 1))
_addmm = _Addmm(
    "addmm",
    operands=("input", "mat1", "mat2", "beta", "alpha"),
    options=("precision", "ignores_input", "is_scaled"),
    variants=MATMUL_VARIANTS,
)
_semiring_matmul = _SemiringMatmul(
    "semiring_matmul",
    operands=("a", "b"),
    options=("semiring",),
    variants=built_from("paths.cu", GEMV, REGISTERS, DIRECTLY),
)


def _sparse_product(input: Tensor, other: Tensor, out: Tensor | None) -> Tensor:
    """That family builds on this one, so its operations are found by name."""
    if out is not None:
        raise NotImplementedError("matmul: out cannot be given with a sparse operand")
    if (name := sparsity.product_of(input, other)) is None:
        return _matmul.run((input, other), (matmul_precision(),))  # It names the layout's fault.
    return OPERATIONS[name](input, other)


@operation(gradient="products.MATMUL")
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of vectors, matrices or broadcast batches of them, as `torch.matmul`.

    With a sparse operand it is `sparse.spmv`, `sparse.spmm` or `sparse.spgemm`.
    """
    if (
        getattr(input, "layout", _DENSE) is not _DENSE
        or getattr(other, "layout", _DENSE) is not _DENSE
    ):
        return _sparse_product(input, other, out)
    return _matmul.run((input, other), (matmul_precision(),), out)


@operation(gradient="products.MM", aten="mm")
def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of two matrices, as `torch.mm`."""
    return _mm.run((input, mat2), (matmul_precision(),), out)


@operation(gradient="products.MM", aten="bmm")
def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The products of two equally long batches of matrices, as `torch.bmm`."""
    return _bmm.run((input, mat2), (matmul_precision(),), out)


@operation(gradient="products.MV", aten="mv")
def mv(input: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of a matrix and a vector, as `torch.mv`."""
    return _mv.run((input, vec), ("ieee",), out)


def _fit(a: object, b: object) -> bool:
    """Whether they are dense matrices that can be multiplied. If not, the op says why."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.layout is b.layout is _DENSE):
        return False
    return a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]


@operation(gradient="products.ADDMM", aten="addmm")
def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`, as `torch.addmm`. `out` may be `input`."""
    beta, alpha = number("addmm", "beta", beta), number("addmm", "alpha", alpha)
    if alpha != 1 and _fit(mat1, mat2):
        if alpha == 0:  # Not even a NaN in the matrices counts.
            mat1, mat2 = mat1[:, :0], mat2[:0]
        elif not mat2.shape[0] and alpha - alpha != 0:  # Nor an infinite alpha, with no terms.
            alpha = type(alpha)(0)
    options = matmul_precision(), beta == 0, beta != 1 or alpha != 1
    return _addmm.run((input, mat1, mat2, beta, alpha), options, out)


@operation(gradient="distances.SEMIRING_MATMUL")
def semiring_matmul(a: Tensor, b: Tensor, semiring: str, *, out: Tensor | None = None) -> Tensor:
    """`matmul` with other operations: "min_plus" is the minimum over k of `a[i, k] + b[k, j]`.

    The others are "max_plus", "max_min", "min_max", "plus_max" and "or_and". Among integers, "no
    edge" is the dtype's largest value for "min_plus" and its smallest for "max_plus", and those
    two saturate.
    """
    return _semiring_matmul.run((a, b), (semiring,), out)
