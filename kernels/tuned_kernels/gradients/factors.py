"""The gradients of products of many factors: for each factor, the product of the others."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tuned_kernels.elementwise import (
    abs,
    add,
    clamp,
    div,
    eq,
    exp2,
    isinf,
    isnan,
    log2,
    logical_and,
    logical_or,
    lt,
    mul,
    ne,
    reciprocal,
    round,
    sub,
    where,
)
from tuned_kernels.gradients.tensors import as_dtype, refuse_second_gradient
from tuned_kernels.layout import cat, flip
from tuned_kernels.reduce import any as any_true
from tuned_kernels.reduce import prod, sum
from tuned_kernels.runtime.dtypes import promoted
from tuned_kernels.scan import cumprod, cumsum


def of_factors(grad: Tensor, rows: Tensor) -> Tensor:
    """For a matrix whose rows were multiplied. `grad` is a column."""
    # A NaN does to the others' gradients what a zero and an infinity do together.
    is_nan = isnan(rows)
    is_zero, is_infinite = logical_or(eq(rows, 0), is_nan), logical_or(isinf(rows), is_nan)
    is_special = logical_or(is_zero, is_infinite)
    if torch.is_grad_enabled() and rows.requires_grad and any_true(is_special):
        refuse_second_gradient("prod", " where a factor is 0 or not finite")
    signs = 1 if rows.is_complex() else where(lt(rows, 0), -1, 1)
    ordinary = where(is_special, signs, rows.conj())

    product, root = _product_in_range(cat([ordinary, grad], 1))
    meets_zero, meets_infinity = (ne(each, sum(each, 1, True)) for each in (is_zero, is_infinite))
    # A product that underflowed has kept its sign, and its reciprocal shows that.
    signed = add(product.detach(), reciprocal(product.detach()))
    infinite = mul(mul(signed, math.inf), abs(grad.detach()))
    found = mul(mul(div(where(meets_infinity, infinite, product), ordinary), root), root)
    return where(meets_zero, where(meets_infinity, math.nan, 0), found)


def of_running_factors(grad: Tensor, input: Tensor, dim: int) -> Tensor:
    """In double precision, as a product may leave the range where its quotient does not."""
    factors = as_dtype(as_dtype(input, grad.dtype), promoted(grad.dtype, torch.float64))
    is_zero = eq(factors, 0)
    if torch.is_grad_enabled() and input.requires_grad and any_true(is_zero):
        refuse_second_gradient("cumprod", " where a factor is 0")
    zeros_so_far = cumsum(is_zero, dim)
    is_before = eq(zeros_so_far, 0)
    is_first_zero = logical_and(is_zero, eq(zeros_so_far, 1))
    factors = where(is_first_zero, 1, factors).conj()
    terms = mul(grad, cumprod(factors, dim))

    def from_here_on(terms: Tensor) -> Tensor:
        return flip(cumsum(flip(terms, [dim]), dim), [dim])

    before = div(from_here_on(where(is_before, terms, 0)), where(is_before, factors, 1))
    return where(is_first_zero, sum(where(is_before, 0, terms), dim, True), before)


def without_zeros(factors: Tensor) -> tuple[Tensor, Tensor]:
    """The factors with ones for their zeros, and where those were."""
    is_zero = eq(factors, 0)
    return where(is_zero, 1, factors), is_zero


def of_product(op: str, grad: Tensor, factors: Tensor, product: Tensor, zero_count: Any) -> Tensor:
    """Each factor's gradient, from the `product` of those that are not zero."""
    divisors, is_zero = without_zeros(factors)
    if torch.is_grad_enabled() and factors.requires_grad and any_true(is_zero):
        refuse_second_gradient(op, " where a factor is 0")
    return where(eq(is_zero, zero_count), mul(grad, div(product, divisors).conj()), 0)


def _product_in_range(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's product over root², and that root, which is a power of two and mostly 1.

    The quotient lies towards the same end of the range as the product. So dividing it by a factor
    overflows or underflows only if dividing the product would.
    """
    dtype = rows.dtype.to_real()
    most = -math.log2(torch.finfo(dtype).tiny)
    logs = clamp(log2(abs(rows.detach())), max=most + 3)  # A complex modulus may overflow.
    exponent = sum(logs, 1, True, dtype=torch.float64)
    excess = sub(exponent, clamp(exponent, -0.8 * most, 0.8 * most))
    root = as_dtype(exp2(clamp(round(mul(excess, 0.5)), -most, most)), dtype)
    return prod(cat([rows, *[reciprocal(root)] * 2], 1), 1, True), root
