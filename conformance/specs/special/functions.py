"""Specs for `kernels.special`. The references are SciPy's, and the bounds leave room for its error.

`tests/ops/special/test_special.py` holds our own kernels to tighter ones, against mpmath.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from conformance import shapes, values
from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import StrictGradient
from conformance.specs.elementwise.cases import (
    NOT_A_TENSOR,
    lead,
    mismatched,
    operand,
    unsupported,
)
from conformance.specs.special.common import (
    NUMBERS,
    Slack,
    by_scipy,
    cases_around,
    declare,
    in_double,
    shape_parameters,
    shares,
)
from tuned_kernels.runtime.dtypes import FLOATS


def _sloped(derivative: Callable[..., Tensor], *constants: Any) -> Callable[[Tensor], Tensor]:
    """Only its derivative matters. SciPy's functions have none, and PyTorch's are rough."""

    def line(x: Tensor) -> Tensor:
        given = (torch.as_tensor(each, dtype=torch.float64) for each in (*constants, x.detach()))
        return x * derivative(*torch.broadcast_tensors(*given))

    return line


def _by_order(name: str, order: int) -> Callable[[Tensor], Tensor]:
    return lambda x: by_scipy(name, torch.tensor(order), x)


def _bell(x: Tensor) -> Tensor:
    return 2 / math.sqrt(math.pi) * (-x * x).exp()


def _trigamma(x: Tensor) -> Tensor:
    """SciPy's takes time in proportion to a negative x."""
    positive = by_scipy("polygamma", torch.tensor(1), torch.where(x < 0, 1 - x, x))
    return torch.where(
        x < 0, (math.pi / (math.pi * (x - x.round())).sin()) ** 2 - positive, positive
    )


def _tetragamma(x: Tensor) -> Tensor:
    positive = by_scipy("polygamma", torch.tensor(2), torch.where(x < 0, 1 - x, x))
    past_pole = x - x.round()
    cosine = (math.pi * (0.5 - past_pole.abs())).sin()
    poles = 2 * cosine * (math.pi / (math.pi * past_pole).sin()) ** 3
    return torch.where(x < 0, positive - poles, positive)


_DERIVATIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "erf": _bell,
    "erfc": lambda x: -_bell(x),
    "erfinv": lambda x: 1 / _bell(by_scipy("erfinv", x)),
    "gamma": lambda x: by_scipy("gamma", x) * by_scipy("psi", x),
    "gammaln": lambda x: by_scipy("psi", x),
    "digamma": _trigamma,
    "trigamma": _tetragamma,
    **{f"bessel_{c}{n}": _by_order(f"{c}vp", n) for c in "jy" for n in (0, 1)},
    **{f"i{n}": _by_order("ivp", n) for n in (0, 1)},
    **{f"modified_bessel_k{n}": _by_order("kvp", n) for n in (0, 1)},
}
_DOMAINS = {"erfinv": values.between(-0.99, 0.99)}
_DOMAINS |= {x: values.between(0.01, 20) for x in _DERIVATIVES if x[-2] in "yk" or "gamma" in x}


def _unary(
    name: str,
    function: str | Callable[[Tensor], Tensor],
    points: tuple[float, ...],
    slack: Slack = lambda exact, x: 0.0,
    rule: str = "",
    **fields: Any,
) -> None:
    def reference(input: Tensor) -> Tensor:
        return in_double(
            lambda x: function(x) if callable(function) else by_scipy(function, x), input
        )

    def gradient_cases(draw: Draw) -> Arguments:
        kind = _DOMAINS.get(name, values.between(-20, 20))
        return call(draw.tensor("input", shapes.shape(draw), values=kind, lead=True))

    if derivative := _DERIVATIVES.get(name):
        fields["strict_gradient"] = StrictGradient((), _sloped(derivative))
        fields["gradient_cases"] = gradient_cases
    cases = cases_around(*points)
    errors = {"number": NOT_A_TENSOR, "complex": unsupported(torch.complex64, "input")}
    declare(
        name, reference, slack, rule and f", + eps·{rule}", cases=cases, errors=errors, **fields
    )


def _gamma(x: Tensor) -> Tensor:
    """SciPy's answer at a pole depends on its version."""
    result = torch.where(x == 0, 1 / x, by_scipy("gamma", x))
    return result.masked_fill((x < 0) & (x == x.floor()), math.nan)


def _modified_first_kind(order: int) -> Callable[[Tensor], Tensor]:
    """SciPy's own overflows before the result does."""
    return lambda x: (x.abs() / 2).exp() * by_scipy(f"i{order}e", x) * (x.abs() / 2).exp()


def _modified_second_kind(order: int) -> Callable[[Tensor], Tensor]:
    """SciPy halves a subnormal x, and so loses bits. The series has only one term there."""

    def function(x: Tensor) -> Tensor:
        first_term = 1 / x if order else math.log(2) - numpy.euler_gamma - x.log()
        return torch.where((x > 0) & (x < 1e-300), first_term, by_scipy(f"k{order}", x))

    return function


def _reflection(exact: Tensor, x: Tensor) -> Tensor:
    return 8 * (3 + x.abs()).log() * (x < 3)


def _cotangent(exact: Tensor, x: Tensor) -> Tensor:
    """Beside a pole, this is what comes of rounding pi times the fraction of x."""
    return _reflection(exact, x) + 4 * exact.square() * (x < -0.5)


def _growth(exact: Tensor, x: Tensor) -> Tensor:
    return 4 * (exact * x).abs()


def _waves(exact: Tensor, x: Tensor) -> Tensor:
    """A wave's height, times the error in a phase that is rounded."""
    return (8 + x.abs()) / x.abs().sqrt() * (x.abs() > 0.5)


_POLES = (0, -1, -2, -7, 1, 2, 1.4616321449683622, -0.5040830082644554, 35.0, 171.5)
_unary("erf", torch.erf, (0, 1, 4, -6), dtypes=(*FLOATS, torch.int32))
_unary("erfc", torch.erfc, (0, -4, 4, 9, 26))
_unary("erfinv", "erfinv", (0, 1, -1, 0.5, 0.99903))
_unary("gamma", _gamma, _POLES, _growth, "4·|x·result|")
_unary("gammaln", torch.lgamma, _POLES, _reflection, "8·log(3 + |x|) below 3")
_unary("digamma", "psi", _POLES, _cotangent, "(8·log(3 + |x|) below 3, + 4·result² below -1/2)")
_unary("trigamma", _trigamma, _POLES, lambda exact, x: 8 * exact.abs(), "8·|result|")
_unary(
    "tetragamma",
    _tetragamma,
    _POLES,
    lambda exact, x: 12 * exact.abs() + 12 * (x < 0),
    "(12·|result|, + 12 below 0)",
    dtypes=(torch.float32, torch.float64),
)
_ZEROS = (0, 4, 0.8935769662791675, 2.197141326031017, 2.404825557695773, 3.831705970207512, 1e4)
for _name in ("j0", "j1", "y0", "y1"):
    _unary(f"bessel_{_name}", _name, _ZEROS, _waves, "(8 + |x|)/√|x|")
for _order in (0, 1):
    _unary(f"i{_order}", _modified_first_kind(_order), (0, 8, -8, 91, 713), _growth, "4·|x·result|")
    _second_kind = _modified_second_kind(_order)
    _unary(f"modified_bessel_k{_order}", _second_kind, (0, 1, 2, 80, 700), _growth, "4·|x·result|")


def _alike(fill: values.Fill) -> Tensor:
    """Near one another, where a large shape's distribution has its weight."""
    return 150 + 20 * fill.gaussian().clamp(-7, 7)


def _ends(fill: values.Fill) -> Tensor:
    return fill.among(torch.tensor([0, 1, 0.5, 2, 200, -1, math.inf, math.nan]))


def _pair(first: str, second: str, *kinds: values.Values) -> Callable[[Draw], Arguments]:
    def cases(draw: Draw) -> Arguments:
        shape, kind = shapes.shape(draw), draw.choice("values", (shape_parameters, _alike, *kinds))
        one = lead(draw, shape, kind, first)
        return call(one, operand(draw, second, shape, kind, draw.dtypes, NUMBERS))

    return cases


def _betainc_cases(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), draw.choice("values", (shape_parameters, _alike, _ends))
    a = draw.tensor("a", shape, values=kind, lead=True)
    b = draw.tensor("b", shape[-1:] if draw.flag("b is a row") else shape, values=kind)
    return call(a, b, draw.tensor("x", shape, values=_ends if kind is _ends else shares))


def _beta(a: Tensor, b: Tensor) -> Tensor:
    return by_scipy("beta", a, b)


def _beta_share(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """SciPy loses digits, or gives 0, where x^a underflows and the result does not."""
    import mpmath

    result = by_scipy("betainc", a, b, x)
    power = a * x.log()
    first_term = power + b * (-x).log1p() - a.log() - by_scipy("betaln", a, b)  # Its logarithm.
    is_doubtful = (power < -700) & (first_term > -750) & (result < 1e-200)
    given = torch.stack([each[is_doubtful] for each in (a, b, x)], 1).tolist()
    with mpmath.workdps(30):
        exact = [float(mpmath.betainc(p, q, 0, end, regularized=True)) for p, q, end in given]
    result[is_doubtful] = result.new_tensor(exact)
    return result


def _betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """With the limits for a shape of 0 or infinity, which older versions of SciPy lack."""
    at_0, at_1 = (a == 0) | b.isinf(), (b == 0) | a.isinf()
    result = torch.where(at_0 | at_1, at_0.double(), _beta_share(a, b, x))
    result = torch.where((x == 0) | (x == 1), x, result)
    is_defined = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_0 & (a == b))
    return result.masked_fill(~is_defined, math.nan)


def _exponent(exact: Tensor, a: Tensor, b: Tensor, *x: Tensor) -> Tensor:
    """The result is the exponential of a sum of terms such as a log(b)."""
    terms = (a.abs() + b.abs()) * (1 + a.abs().log().abs() + b.abs().log().abs())
    return exact.abs() * (64 + 4 * (terms + exact.abs().log().abs()))


_RULE = ", + eps·|result|·(64 + 4·the size of its exponent's terms)"
declare(
    "beta",
    lambda a, b: in_double(_beta, a, b),
    _exponent,
    _RULE,
    cases=_pair("a", "b"),
    fill=lambda a, b: {"a": shape_parameters, "b": shape_parameters},
    errors={"shapes": mismatched("a", "b")},
)
declare(
    "betainc",
    lambda a, b, x: in_double(_betainc, a, b, x),
    _exponent,
    _RULE,
    cases=_betainc_cases,
    fill=lambda a, b, x: {"a": shape_parameters, "b": shape_parameters, "x": shares},
    errors={"shapes": mismatched("a", "b", "x")},
)


def _upper_gamma(a: Tensor, x: Tensor) -> Tensor:
    """Near a shape of 1/2 and an x of 1 SciPy is off by up to 260 ulp, so a + 1 stands in."""
    stepped_down = by_scipy("gammaincc", a + 1, x) - x**a * (-x).exp() / by_scipy("gamma", a + 1)
    is_doubtful = ((a - 0.5).abs() < 0.1) & (x <= 1.1)
    return torch.where(is_doubtful & (x > 0), stepped_down, by_scipy("gammaincc", a, x))


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return (by_scipy("xlogy", a - 1, x) - x - by_scipy("gammaln", a)).exp()


def _of_a_constant_shape(draw: Draw) -> Arguments:
    shape, kind = shapes.shape(draw), values.between(0.01, 30)
    constant = replace(draw.tensor("input", shape[-1:], values=kind), frozen=True)
    x = draw.tensor("other", shape, values=kind, lead=True)
    return call(draw.choice("input", {"a tensor": constant, **NUMBERS}), x)


def _incomplete_gamma(name: str, function: Callable[[Tensor, Tensor], Tensor], sign: int) -> None:
    declare(
        name,
        lambda input, other: in_double(function, input, other),
        _exponent,
        _RULE,
        cases=_pair("input", "other", _ends),
        fill=lambda input, other: {"input": shape_parameters, "other": shape_parameters},
        errors={"shapes": mismatched("input", "other")},
        gradient_cases=_of_a_constant_shape,
        strict_gradient=StrictGradient((), lambda a, x: sign * _sloped(_gamma_density, a)(x)),
    )


_incomplete_gamma("gammainc", lambda a, x: by_scipy("gammainc", a, x), 1)
_incomplete_gamma("gammaincc", _upper_gamma, -1)
