"""Specs for products of matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import SUM_RULE, Answer, drift, growth, sum_error, within
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from tuned_kernels.runtime.dtypes import COMPLEX, REALS

# Around the sizes of tiles.
_SIDES = (16, 1, 2, 3, 7, 8, 15, 17, 32, 33, 64, 65, 128, 129, 257)
_DEPTHS = (32, 1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 128, 257, 1000, 1025)
# More rows of 128-wide tiles than the eight that a swizzled grid commonly groups.
_MANY_TILES = 9 * 128
# The batch dimensions of the two operands. None is a vector.
_FORMS = {
    "matrices": ((), ()),
    "batches": ((3,), (3,)),
    "batch by matrix": ((2,), ()),
    "matrix by batch": ((), (2,)),
    "broadcast batches": ((2, 1), (3,)),
    "matrix by vector": ((), None),
    "vector by matrix": (None, ()),
    "vectors": (None, None),
}
_VALUES = (values.normal, values.small_integers, values.ones, values.spike, values.some_nan)
# TF32 keeps the mantissa of float16.
_TF32_EPS = torch.finfo(torch.float16).eps


def _matmul_cases(draw: Draw) -> Arguments:
    left, right = _FORMS[draw.choice("form", (*["matrices"] * 6, *_FORMS))]
    extent = draw.choice(
        "extent", (*["small"] * 14, *["long"] * 3, *["broad"] * 2, "many batches", "empty")
    )
    empty = draw.choice("empty size", "kmn") if extent == "empty" else None
    if extent == "many batches":
        left = right = (draw.size("batches", (shapes.MANY_ROWS,), most=shapes.MANY_ROWS),)
        m = k = n = 2
    elif extent == "broad":
        left = right = ()
        k = draw.size("k", (64, 64, 33), most=1025)
        m = draw.size("m", (*shapes.BROAD_SIZES, _MANY_TILES), most=_MANY_TILES)
        n = draw.size("n", shapes.BROAD_SIZES, most=max(shapes.BROAD_SIZES))
    else:
        k = draw.size("k", (4096, 4097, 8200) if extent == "long" else _DEPTHS, most=10_000)
        m = shapes.size_within(draw, "m", _SIDES, k // 2)
        n = shapes.size_within(draw, "n", _SIDES, max(k // 2, m, k * m // 128))
        m, k, n = (
            0 if name == empty else size for name, size in zip("mkn", (m, k, n), strict=True)
        )

    kind = draw.choice("values", _VALUES)
    other_kind = {values.spike: values.small_integers, values.some_nan: values.normal}.get(
        kind, kind
    )
    input = draw.tensor("input", (k,) if left is None else (*left, m, k), values=kind, lead=True)
    other = draw.tensor("other", (k,) if right is None else (*right, k, n), values=other_kind)
    return call(input, other)


def _matmul_allowance(answer: Answer, input: Tensor, other: Tensor) -> Tensor:
    epsilons = growth(input.shape[-1])
    is_single = answer.dtype in (torch.float32, torch.complex64)
    if is_single and torch.backends.cuda.matmul.fp32_precision == "tf32":
        epsilons += 2 * _TF32_EPS / answer.accumulator.eps
    return sum_error(answer, epsilons, answer.accumulator, drift(input.shape[-1]))


built_in(
    "matmul",
    reference=torch.matmul,
    cases=_matmul_cases,
    dtypes=(*REALS, *COMPLEX),
    judge=within(_matmul_allowance, SUM_RULE),
    errors={
        "shapes": Invalid(
            lambda draw: call(
                draw.tensor("input", (2, 3), lead=True), draw.tensor("other", (4, 5))
            ),
            RuntimeError,
            names="other",
            mentions="3.*4",
        ),
    },
)
