"""Gradients of the special functions, each from others of them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tuned_kernels import special
from tuned_kernels.elementwise import (
    add,
    div,
    eq,
    exp,
    gt,
    log,
    log1p,
    mul,
    neg,
    square,
    sub,
    where,
)
from tuned_kernels.gradients.tensors import as_dtype, wide
from tuned_kernels.layout import full
from tuned_kernels.runtime.gradient import Gradient, by_operand
from tuned_kernels.special.functions import tetragamma

Unary = Callable[[Tensor], Tensor]
_BELL = 2 / math.sqrt(math.pi)
_LARGE_SHAPE = 1000.0  # From here on, two terms of Stirling's series are exact.


def _by(derivative: Unary) -> Gradient:
    return by_operand(input=lambda grad, input: mul(grad, derivative(wide(input))))


def _of_order_one(zeroth: Unary, first: Unary, at_zero: float) -> Unary:
    """`zeroth - first / x`, as for each kind of Bessel function."""

    def derivative(x: Tensor) -> Tensor:
        is_zero = eq(x, 0)
        beside = where(is_zero, 1, x)  # Or a second gradient would be NaN there.
        return where(is_zero, at_zero, sub(zeroth(beside), div(first(beside), beside)))

    return derivative


def _negated(function: Unary) -> Unary:
    return lambda x: neg(function(x))


ERF = _by(lambda x: mul(exp(neg(square(x))), _BELL))
ERFC = _by(lambda x: mul(exp(neg(square(x))), -_BELL))
ERFINV = _by(lambda x: div(exp(square(special.erfinv(x))), _BELL))
GAMMA = _by(lambda x: mul(special.gamma(x), special.digamma(x)))
GAMMALN = _by(special.digamma)
DIGAMMA = _by(special.trigamma)
TRIGAMMA = _by(tetragamma)
BESSEL_J0 = _by(_negated(special.bessel_j1))
BESSEL_J1 = _by(_of_order_one(special.bessel_j0, special.bessel_j1, 0.5))
BESSEL_Y0 = _by(_negated(special.bessel_y1))
BESSEL_Y1 = _by(_of_order_one(special.bessel_y0, special.bessel_y1, math.inf))
I0 = _by(special.i1)
I1 = _by(_of_order_one(special.i0, special.i1, 0.5))
MODIFIED_BESSEL_K0 = _by(_negated(special.modified_bessel_k1))
MODIFIED_BESSEL_K1 = _by(
    _of_order_one(_negated(special.modified_bessel_k0), special.modified_bessel_k1, -math.inf)
)


def _log_density_by_stirling(a: Tensor, x: Tensor) -> Tensor:
    """About the mean, so that no two terms of size a log(a) cancel."""
    excess = sub(x, a)
    bell = sub(mul(sub(a, 1), log1p(div(excess, a))), excess)
    series = div(sub(1 / 12, div(1 / 360, square(a))), a)
    return sub(bell, add(mul(add(log(a), math.log(2 * math.pi)), 0.5), series))


def _gamma_density(grad: Tensor, shape: Tensor | float, x: Tensor) -> Tensor:
    """In double precision, as the terms of its exponent cancel."""
    if not isinstance(shape, Tensor) or shape.device != grad.device:
        shape = full((), float(shape), dtype=torch.float64, device=grad.device)
    a, x = (as_dtype(each, torch.float64) for each in (shape, x.to(grad.device)))
    power = where(eq(a, 1), 0, mul(sub(a, 1), log(x)))
    plain, is_large = sub(power, add(x, special.gammaln(a))), gt(a, _LARGE_SHAPE)
    # Where it is not used it gets harmless arguments, or a second gradient could be NaN.
    by_stirling = _log_density_by_stirling(*(where(is_large, each, 1) for each in (a, x)))
    return mul(grad, exp(where(is_large, by_stirling, plain)))


GAMMAINC = by_operand(other=lambda grad, input, other: _gamma_density(grad, input, other))
GAMMAINCC = by_operand(other=lambda grad, input, other: neg(_gamma_density(grad, input, other)))
