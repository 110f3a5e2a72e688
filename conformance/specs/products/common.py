"""What the specs of all products share: their operands, their bound and their errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import Answer, drift, growth, sum_error
from conformance.draw import Draw
from conformance.recipes import Recipe, call
from conformance.spec import Invalid
from conformance.values import Values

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
MOST_TERMS = 1 << 26  # That a reference holds at once.
# TF32 keeps the mantissa of float16.
_TF32_EPS = torch.finfo(torch.float16).eps


class Operands(NamedTuple):
    """`values` keep a sum exact, if the operands' do."""

    first: Recipe
    second: Recipe
    values: Values


def operands(
    draw: Draw,
    names: Sequence[str] = ("input", "other"),
    forms: Sequence[str] = (*["matrices"] * 6, *_FORMS),
    *,
    by_rows: bool = False,
    dtype: torch.dtype | None = None,
) -> Operands:
    """Two operands of `matmul`. The second is transposed if `by_rows`, and may have a `dtype`."""
    left, right = _FORMS[draw.choice("form", forms)]
    extent = draw.choice(
        "extent",
        (
            *["small"] * 14,
            *["long"] * 3,
            *["broad"] * 2,
            *["many batches"] * ("batches" in forms),
            "empty",
        ),
    )
    empty = draw.choice("empty size", "kmn") if extent == "empty" else None
    if extent == "many batches":
        left = right = (draw.size("batches", (shapes.MANY_ROWS,), most=shapes.MANY_ROWS),)
        m = k = n = 2
    elif extent == "broad":
        left, right = ((), ()) if "matrices" in forms else (left, right)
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
    if draw.extended and extent != "many batches" and draw.flag("aligned sizes"):
        m, k, n = (-(-size // 16) * 16 for size in (m, k, n))  # As TMA needs them.

    kind = draw.choice("values", _VALUES)
    other_kind = {values.spike: values.small_integers, values.some_nan: values.normal}.get(
        kind, kind
    )
    first = (k,) if left is None else (*left, m, k)
    second = (k,) if right is None else (*right, n, k) if by_rows else (*right, k, n)
    return Operands(
        draw.tensor(names[0], first, values=kind, lead=True),
        draw.tensor(names[1], second, dtype, other_kind),
        other_kind,
    )


def on_dense(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch's own products go wrong on vast strides, and keep some layouts of an addend."""

    def reference(*args: Any, **kwargs: Any) -> Tensor:
        dense = (
            each.clone(memory_format=torch.contiguous_format) if isinstance(each, Tensor) else each
            for each in args
        )
        return function(*dense, **kwargs).contiguous()

    return reference


def product_error(answer: Answer, terms: int, precision: str | None = None) -> Tensor:
    """`precision` is torch's setting for float32, and by default that of `matmul`."""
    epsilons = growth(terms)
    is_single = answer.dtype in (torch.float32, torch.complex64)
    if is_single and (precision or torch.backends.cuda.matmul.fp32_precision) == "tf32":
        epsilons += 2 * _TF32_EPS / answer.accumulator.eps
    return sum_error(answer, epsilons, answer.accumulator, drift(terms))


def mismatch(
    names: Sequence[str], first: tuple[int, ...], second: tuple[int, ...], *rest: Any
) -> Invalid:
    """Operands of shapes that do not fit, which hold a 3 and then a 4."""
    return Invalid(
        lambda draw: call(
            draw.tensor(names[0], first, lead=True), draw.tensor(names[1], second), *rest
        ),
        RuntimeError,
        names=names[1],
        mentions="3.*4",
    )
