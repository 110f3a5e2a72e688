"""Specs for products with a sparse matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Answer
from conformance.draw import Draw
from conformance.recipes import Arguments, Assembled, call
from conformance.spec import Invalid, StrictGradient, built_in
from conformance.specs.sparse import cases as cases
from conformance.specs.sparse import triples
from conformance.specs.sparse.reference import (
    added,
    array,
    dense,
    index_dtype_of,
    ones_at,
    summed_up,
    to_scipy,
    to_torch,
    values_at,
)
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.dtypes import COMPLEX, REALS

_SOME = (torch.float32, torch.bfloat16, torch.int32, torch.complex128)
_SMALL = cases.ROWS[:6], cases.COLUMNS[:7]  # A gradient's reference is dense.


def _stays_on_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _times_dense(input: Tensor, other: Tensor) -> Tensor:
    if _stays_on_device(input):
        if sparsity.is_sparse(input):
            return triples.times_dense(input, other, transposed=False)
        return triples.times_dense(other, input.t(), transposed=True).t()
    if sparsity.is_sparse(input):
        return dense(to_scipy(input).tocsr() @ array(other), input.dtype, input.device)
    return dense(to_scipy(other).T.tocsr() @ array(input).T, input.dtype, input.device).t()


def _line_lengths(answer: Answer, input: Tensor, other: Tensor) -> Tensor:
    """Of the row or column that gives each element of the result."""
    is_left = sparsity.is_sparse(input)
    matrix, partner = (input, other) if is_left else (other, input)
    counts = triples.line_lengths(matrix, of_rows=is_left)
    return counts[:, None] if is_left and partner.ndim == 2 else counts


def _dense_cases(widths: Sequence[int], draw: Draw, *, for_gradient: bool = False) -> Arguments:
    rows, inner = cases.shape(draw, *_SMALL if for_gradient else ())
    width = [draw.size("width", widths, least=0, most=max(widths))] if widths else []
    is_flipped = draw.flag("dense first", one_in=4)
    size = (inner, rows) if is_flipped else (rows, inner)
    names = ("other", "input") if is_flipped else ("input", "other")
    sparse = cases.matrix(
        draw, names[0], size, cases.FINITE if for_gradient else cases.SUMMED, repeated=cases.FINITE
    )
    shape, kind = (
        (inner, *width)[:: -1 if is_flipped else 1],
        draw.choice("values", (*cases.FINITE, values.spike)),
    )
    other = draw.tensor(names[1], shape, values=kind, along=-is_flipped, lead=draw.layout != "far")
    return call(other, sparse) if is_flipped else call(sparse, other)


def _dense_typical(widths: Sequence[int], draw: Draw, rows: int, width: int) -> Arguments:
    side = rows * width // 128
    other = draw.tensor("other", (side, *widths[:1]), layout="contiguous")
    return call(cases.typical(draw, "input", side, side, 16), other)


def _dense_errors(widths: Sequence[int]) -> dict[str, Invalid]:
    def using(draw: Draw, input: Assembled, inner: int = 3, dtype: Any = None) -> Arguments:
        return call(input, draw.tensor("other", (inner, *widths[:1]), dtype))

    def mismatched(**change: Any) -> Invalid:
        return Invalid(
            lambda draw: using(draw, cases.valid(draw, "input"), **change),
            RuntimeError,
            names="other",
        )

    sizes, dtypes = mismatched(inner=4), mismatched(dtype=torch.int16 if widths else torch.bool)
    return {**cases.bad_matrices("input", using), "inner sizes": sizes, "dtypes": dtypes}


for _name, _widths, _dtypes in (
    ("spmv", (), (*REALS, *COMPLEX)),
    ("spmm", (16, 1, 2, 3, 8, 33, 64, 136, 0), _SOME),
):
    built_in(
        f"sparse.{_name}",
        reference=_times_dense,
        baseline=torch.matmul,
        cases=partial(_dense_cases, _widths),
        gradient_cases=partial(_dense_cases, _widths, for_gradient=True),
        dense_reference=torch.matmul,
        strict_gradient=StrictGradient(()),
        dtypes=_dtypes,
        judge=added(_line_lengths),
        errors=_dense_errors(_widths),
        typical=partial(_dense_typical, _widths),
        light=True,
    )


def _spgemm(input: Tensor, other: Tensor) -> Tensor:
    if _stays_on_device(input):
        return triples.times_sparse(input, other)
    left, right = (to_scipy(each).tocsr() for each in (input, other))
    product, pattern = left @ right, ones_at(left) @ ones_at(right)
    if product.nnz < pattern.nnz:
        pattern = summed_up(pattern)
        product = pattern._with_data(values_at(product, pattern))
    return to_torch(product, input.layout, input.dtype, index_dtype_of(input, other), input.device)


def _spgemm_cases(draw: Draw) -> Arguments:
    """In a lopsided one, a row has far more products than the others, or than a block holds."""
    is_lopsided = draw.flag("lopsided", one_in=3)
    rows, columns = cases.shape(
        draw, (300, 70) if is_lopsided else (7, 1, 2, 33, 70, 0), (9, 1, 3, 32, 100, 0)
    )
    inner = cases.side(draw, "inner", (1500, 5000) if is_lopsided else (8, 1, 5, 40, 130, 0))
    patterns = ("huge row",) if is_lopsided else cases.PATTERNS
    return call(
        cases.matrix(
            draw, "input", (rows, inner), cases.FINITE, repeated=cases.FINITE, patterns=patterns
        ),
        cases.matrix(draw, "other", (inner, columns), cases.FINITE, repeated=cases.FINITE),
    )


def _spgemm_typical(draw: Draw, rows: int, width: int) -> Arguments:
    side = rows * width // 256
    return call(*(cases.typical(draw, name, side, side) for name in ("input", "other")))


built_in(
    "sparse.spgemm",
    reference=_spgemm,
    baseline=torch.matmul,
    cases=_spgemm_cases,
    dense_reference=torch.matmul,
    strict_gradient=StrictGradient(()),
    dtypes=_SOME,
    judge=added(),
    errors={
        **cases.bad_matrices("input", lambda draw, bad: call(bad, cases.valid(draw, "other"))),
        **cases.bad_matrices("other", lambda draw, bad: call(cases.valid(draw, "input"), bad)),
        "inner sizes": Invalid(
            lambda draw: call(cases.valid(draw, "input"), cases.matrix(draw, "other", (4, 3))),
            RuntimeError,
            names="other",
        ),
    },
    typical=_spgemm_typical,
    light=True,
)


def _sampled(
    input: Tensor,
    left: Tensor,
    right: Tensor,
    *,
    by_columns: bool = False,
    diagonals: tuple[int, int] | None = None,
) -> Tensor:
    pattern = summed_up(to_scipy(input))
    rows, columns = pattern.tocoo().coords
    first, second = (to_scipy(x).tocsr() for x in (left, right))
    first, second = (
        (first.T.conj().tocsr(), second.T.tocsr()) if by_columns else (first, second.conj())
    )
    lowest, highest = diagonals or (-math.inf, math.inf)
    is_read = (lowest <= columns - rows) & (columns - rows <= highest)
    sums = first[rows].multiply(second[columns]).sum(1) * is_read
    index_dtype = index_dtype_of(input)
    return to_torch(pattern._with_data(sums), input.layout, input.dtype, index_dtype, input.device)


def _sampled_cases(draw: Draw) -> Arguments:
    size, depth = cases.shape(draw, *_SMALL), cases.side(draw, "depth", (3, 1, 9, 40, 130, 0))
    by_columns, is_sparse = draw.flag("by_columns"), draw.flag("sparse factors")
    sides: list[object] = []
    for name, side in zip(("left", "right"), size, strict=True):
        shape = (depth, side) if by_columns else (side, depth)
        sides.append(
            cases.matrix(draw, name, shape, cases.FINITE) if is_sparse else draw.tensor(name, shape)
        )
    diagonals = draw.choice("diagonals", (None, (0, 1000), (-1000, -1)))
    input = cases.matrix(draw, "input", size, cases.FINITE)
    return call(input, *sides, by_columns=by_columns, diagonals=diagonals)


def _sampled_typical(draw: Draw, rows: int, width: int) -> Arguments:
    sides = draw.tensor("left", (rows, 32)), draw.tensor("right", (width, 32))
    return call(cases.typical(draw, "input", rows, width), *sides)


built_in(
    "sparse.sampled_product",
    reference=_sampled,
    cases=_sampled_cases,
    dtypes=(torch.float32, torch.complex128),
    judge=added(),
    typical=_sampled_typical,
    light=True,
)
