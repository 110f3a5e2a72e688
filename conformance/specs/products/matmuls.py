"""Specs for products of matrices, over arithmetic and over other semirings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import shapes, values
from conformance.bounds import (
    SUM_RULE,
    Answer,
    Inputs,
    Verify,
    drift,
    growth,
    sum_error,
    summed,
    ulps,
    within,
)
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Invalid, built_in
from conformance.specs.common import dense, huge_matrix
from conformance.specs.products.common import (
    MOST_TERMS,
    mismatch,
    on_dense,
    operands,
    product_error,
)
from tuned_kernels.runtime.dtypes import COMPLEX, FLOATS, NUMBERS, REALS

_MULTIPLIED = (*REALS, *COMPLEX)
_SUMMED = within(
    lambda answer, input, *rest, **named: product_error(answer, input.shape[-1]), SUM_RULE
)


def _huge_product(draw: Draw) -> Arguments:
    input = huge_matrix(draw, "input")
    input = replace(
        input, dtype=min(draw.dtypes, key=lambda each: (not each.is_floating_point, each.itemsize))
    )
    return Arguments(
        (input, draw.tensor("other", (input.shape[1], 40), input.dtype, layout="contiguous")),
        split=(input,),
    )


built_in(
    "matmul",
    reference=on_dense(torch.matmul),
    baseline=torch.matmul,
    cases=lambda draw: call(*operands(draw)[:2]),
    dtypes=_MULTIPLIED,
    judge=_SUMMED,
    out=True,
    errors={"shapes": mismatch(("input", "other"), (2, 3), (4, 5))},
    huge={"rows": _huge_product},
    light=True,
)


def _special_case(
    name: str, second: str, form: str, *bad_shapes: tuple[int, ...], **fields: Any
) -> None:
    names = "input", second
    built_in(
        name,
        reference=on_dense(getattr(torch, name)),
        baseline=getattr(torch, name),
        cases=lambda draw: call(*operands(draw, names, [form])[:2]),
        dtypes=_MULTIPLIED,
        judge=_SUMMED,
        out=True,
        errors={"shapes": mismatch(names, *bad_shapes)},
        light=True,
        **fields,
    )


_special_case("mm", "mat2", "matrices", (2, 3), (4, 5))
_special_case(
    "bmm",
    "mat2",
    "batches",
    (3, 2, 2),
    (4, 2, 2),
    typical=lambda draw, rows, width: call(
        *dense(draw, input=(8, width // 4, 64), mat2=(8, 64, rows // 4))
    ),
)
_special_case("mv", "vec", "matrix by vector", (2, 3), (4,))


def _addmm_cases(draw: Draw) -> Arguments:
    a, b, kind = operands(draw, ("mat1", "mat2"), ["matrices"])
    m, n = a.shape[0], b.shape[1]
    shape = draw.choice("input shape", {"whole": (m, n), "row": (n,), "column": (m, 1), "0-d": ()})
    is_integer = not (draw.dtype.is_floating_point or draw.dtype.is_complex)
    factors = (1, 1, 2, 0) if is_integer else (1, 1, -2, 0, 0.3)
    beta, alpha = (
        draw.choice("beta", factors),
        draw.choice("alpha", [each for each in factors if each]),
    )
    input = draw.tensor("input", shape, values=kind if beta else values.some_nan)
    return call(input, a, b, beta=beta, alpha=alpha)


def _addmm_allowance(
    answer: Answer, input: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    """As tensors, the two factors count among the terms' magnitudes."""

    def of_tensors(input: Tensor, a: Tensor, b: Tensor, factors: Tensor) -> Tensor:
        return factors[0] * input + factors[1] * (a @ b)

    factors = torch.tensor([beta, alpha], dtype=a.dtype, device=a.device)
    args = input if beta else torch.zeros_like(input), a, b, factors
    return product_error(replace(answer, inputs=Inputs(of_tensors, args, {})), a.shape[1] + 1)


built_in(
    "addmm",
    reference=on_dense(torch.addmm),
    cases=_addmm_cases,
    dtypes=_MULTIPLIED,
    judge=within(_addmm_allowance, SUM_RULE),
    out=True,
    errors={
        "input": Invalid(
            lambda draw: call(*map(draw.tensor, ("input", "mat1", "mat2"), ((5,), (2, 3), (3, 4)))),
            RuntimeError,
            names="input",
        )
    },
    baseline=torch.addmm,
    light=True,
)

_SEMIRINGS = ("min_plus", "max_plus", "max_min", "min_max", "plus_max", "or_and")
_INNER: dict[str, Any] = {
    "plus": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.logical_and,
    "size": lambda a, b: torch.maximum(a, b).abs(),  # For the bound of "plus_max".
}


def _path_length(outer: str, a: Tensor, b: Tensor) -> Tensor:
    """A sum of integers that saturates. The value that never wins is no edge, and stays so."""
    limits, total = torch.iinfo(a.dtype), a + b
    total = total.masked_fill((a > 0) & (b > 0) & (total < 0), limits.max)
    total = total.masked_fill((a < 0) & (b < 0) & (total >= 0), limits.min)
    none = limits.max if outer == "min" else limits.min
    return total.masked_fill((a == none) | (b == none), none)


def _semiring_matmul(a: Tensor, b: Tensor, semiring: str) -> Tensor:
    if min(a.ndim, b.ndim) > 1 and a.shape[-2] > 1 and a.numel() * b.shape[-1] > MOST_TERMS:
        return torch.cat([_semiring_matmul(half, b, semiring) for half in a.chunk(2, -2)], -2)
    outer, inner = semiring.split("_")
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    is_path = inner == "plus" and not a.is_floating_point()
    combine = partial(_path_length, outer) if is_path else _INNER[inner]
    terms = combine(left[..., :, None, :], right.mT[..., None, :, :])
    if outer in ("plus", "or"):
        totals = terms.sum(-1) if outer == "plus" else terms.any(-1)
    else:
        ends = (
            (-math.inf, math.inf)
            if a.is_floating_point()
            else (torch.iinfo(a.dtype).min, torch.iinfo(a.dtype).max)
        )
        identity = terms.new_full((*terms.shape[:-1], 1), ends[outer == "min"])
        totals = getattr(torch.cat([identity, terms], -1), f"a{outer}")(-1)
    lost = [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1)
    return totals.squeeze(lost).to(a.dtype).contiguous()


def _semiring_cases(draw: Draw) -> Arguments:
    a, b, _ = operands(draw, ("a", "b"))
    if a.shape[-1] and a.numel * b.numel // a.shape[-1] > 4 * shapes.MOST_ELEMENTS:
        a = replace(a, shape=(*a.shape[:-2], *[min(n, 40) for n in a.shape[-2:-1]], a.shape[-1]))
    if draw.dtype.is_floating_point and draw.flag("missing edges", one_in=4):
        a = replace(a, values=values.some_infinite)
    is_logical = draw.dtype in (torch.bool, torch.uint8)
    is_integer = not (is_logical or draw.dtype.is_floating_point)
    if draw.extended and is_integer and draw.flag("missing edges"):
        a, b = (replace(each, values=values.special) for each in (a, b))
    return call(a, b, "or_and" if is_logical else draw.choice("semiring", _SEMIRINGS))


def _maxima_allowance(answer: Answer, a: Tensor, b: Tensor, semiring: str) -> Tensor:
    count, total = a.shape[-1], _semiring_matmul(a, b, "plus_size")
    return sum_error(answer, growth(count), answer.accumulator, drift(count), total)


def _semiring_judge(inputs: Inputs) -> Verify:
    """The least or greatest of terms that are rounded once is itself rounded once."""
    is_sum = inputs.args[2] == "plus_max"
    return (within(_maxima_allowance, SUM_RULE) if is_sum else ulps(0.5))(inputs)


built_in(
    "semiring_matmul",
    reference=_semiring_matmul,
    cases=_semiring_cases,
    dtypes=(*FLOATS, torch.int32, torch.int64, torch.bool, torch.uint8),
    judge=_semiring_judge,
    typical=lambda draw, rows, width: call(
        *dense(draw, a=(rows // 4, 256), b=(256, width // 4)), "min_plus"
    ),
    out=True,
    errors={
        "shapes": mismatch("ab", (2, 3), (4, 5), "or_and"),
        "semiring": Invalid(
            lambda draw: call(draw.tensor("a", (2, 2), lead=True), draw.tensor("b", (2, 2)), "max"),
            ValueError,
            names="semiring",
        ),
    },
    light=True,
)


def _kronecker_cases(draw: Draw, names: Sequence[str], *, by_column: bool) -> Arguments:
    ranks = (
        (2, 2) if by_column else (draw.rank((2, 2, 1, 3, 0)), draw.choice("other rank", (2, 1, 0)))
    )
    first, second = (
        [
            draw.size(f"{name} size {n}", (4, 1, 3, 8, 17, *[0] * (n == 0)), least=0, most=17)
            for n in range(rank)
        ]
        for name, rank in zip(names, ranks, strict=True)
    )
    second = [second[0], first[1]] if by_column else second
    return call(draw.tensor(names[0], first, lead=True), draw.tensor(names[1], second))


built_in(
    "kron",
    reference=on_dense(torch.kron),
    cases=lambda draw: _kronecker_cases(draw, ("input", "other"), by_column=False),
    dtypes=NUMBERS,
    judge=summed(lambda *operands: 1),
    out=True,
    baseline=torch.kron,
    typical=lambda draw, rows, width: call(
        *dense(draw, input=(rows // 8, width // 16), other=(8, 16))
    ),
    light=True,
)
built_in(
    "khatri_rao",
    reference=lambda a, b: (a[:, None] * b).flatten(0, 1).contiguous(),
    cases=lambda draw: _kronecker_cases(draw, "ab", by_column=True),
    dtypes=NUMBERS,
    judge=summed(lambda *operands: 1),
    out=True,
    errors={"columns": mismatch("ab", (2, 3), (2, 4))},
    typical=lambda draw, rows, width: call(*dense(draw, a=(rows // 8, width), b=(8, width))),
    light=True,
)
