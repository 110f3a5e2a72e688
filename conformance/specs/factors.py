"""Values to multiply, and the error of their product, for `prod` and `cumprod`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from conformance import values
from conformance.bounds import Answer
from conformance.specs.ranges import times_two_to
from conformance.values import Fill

PRODUCT_RULE = "1 ulp + n/2·eps·|result|, for n factors other than ±1"


def near_one(fill: Fill) -> Tensor:
    """Of either sign, with a product that stays in range at any length. Integers are odd."""
    signs = 1 - 2 * fill.integers(0, 2)
    if not fill.is_inexact:
        return (2 * fill.integers(0, 4) + 1) * (signs if fill.dtype.is_signed else 1)
    return signs * (fill.gaussian() / math.sqrt(fill.width + 1)).exp()


def one_factor(fill: Fill) -> Tensor:
    """Ones but for one element in each row, so that the answer rests on that one alone."""
    return torch.where(fill.one_per_row(), fill.integers(0, 6), 1)


def one_special_factor(fill: Fill) -> Tensor:
    return torch.where(fill.one_per_row(), values.special(fill), near_one(fill))


PRODUCT_VALUES = (near_one, near_one, one_factor, one_special_factor, values.normal)


def out_and_back(fill: Fill) -> Tensor:
    """A product that leaves the range, at either end, and returns by the end of the row."""
    if not fill.is_inexact:
        return near_one(fill)
    outwards = fill.integers(0, math.frexp(torch.finfo(fill.dtype).max)[1] - 8)
    outwards = outwards * (2 * fill.columns() < fill.width) * (1 - 2 * fill.one_in(2, per_row=True))
    exponents = outwards - outwards.flip(-1) if fill.shape else outwards
    return near_one(fill) * exponents.double().exp2()


def zero_among_twos(fill: Fill) -> Tensor:
    """The product of the others overflows."""
    return 2 * ~fill.one_per_row()


# For our own ops, which give a product wherever it fits.
FAR_PRODUCT_VALUES = (out_and_back, out_and_back, zero_among_twos, values.widely_spread)


def running_product(factors: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The `cumprod` of doubles, as numbers near 1 and their exponents."""
    if not factors.ndim:
        return factors, torch.zeros_like(factors, dtype=torch.int64)
    totals = exponents(factors, torch.finfo(torch.float64)).cumsum(dim).round().long()
    steps = totals.diff(dim=dim, prepend=torch.zeros_like(totals.sum(dim, keepdim=True)))
    return times_two_to(factors, -steps).cumprod(dim), totals


def cumprod_in_range(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if input.dtype not in (torch.float64, torch.complex128):
        return input.cumprod(dim, dtype=dtype)
    return times_two_to(*running_product(input, dim))


def roundings(factors: Tensor) -> Tensor:
    """Each factor other than ±1 rounds once, and a complex one three times."""
    return ((factors != 1) & (factors != -1)) * (3 if factors.is_complex() else 1)


def exponents(factors: Tensor, limits: torch.finfo) -> Tensor:
    """How far each factor moves a product through the range, in powers of two."""
    sizes = factors.abs().double().clamp(max=limits.max).where(factors.isfinite(), 1)
    return sizes.log2().nan_to_num(0.0, 0.0, 0.0)


def product_error(answer: Answer, count: Tensor) -> Tensor:
    each = (answer.accumulator.eps + torch.finfo(torch.float64).eps) / 2  # The reference's too.
    # In this order, neither a subnormal result underflows nor a complex modulus overflows.
    return answer.ulp + (count.double() * each * answer.exact).abs().nan_to_num(0.0, 0.0)
