"""Specs for the Airy functions, the elliptic and Fresnel integrals, and the two inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.draw import Draw
from conformance.recipes import Arguments, call
from conformance.spec import Cases
from conformance.specs.elementwise.cases import NOT_A_TENSOR, mismatched
from conformance.specs.special.common import (
    Slack,
    by_scipy,
    cases_around,
    declare,
    in_double,
    shape_parameters,
    shares,
    small_matrix_shape,
)

_FARTHEST_WAVE = -(2.0**18)


def _around(*points: float) -> dict[str, Any]:
    return {"cases": cases_around(*points), "errors": {"number": NOT_A_TENSOR}}


def _each_result(function: Callable[[Tensor], Tensor], count: int) -> Callable[[Tensor], Any]:
    def reference(input: Tensor) -> tuple[Tensor, ...]:
        return tuple(in_double(lambda x, n=n: function(x)[n], input) for n in range(count))

    return reference


def _airy(x: Tensor) -> Tensor:
    """SciPy's Bi overflows before the result does, so its scaled form is used on the right."""
    found, right = by_scipy("airy", x.where(x.abs() <= -_FARTHEST_WAVE, math.nan)), x > 10
    far = x[right].clamp(max=200)
    half = (x.new_tensor([-1, -1, 1, 1])[:, None] * far**1.5 / 3).exp()
    found[:, right] = half * by_scipy("airye", far) * half
    return found


def _airy_epsilons(x: Tensor) -> Tensor:
    return 256 + 4 * x.abs() ** 1.5


def _airy_waves(power: float, exact: Tensor, x: Tensor) -> Tensor:
    return torch.where(x < -0.5, x.abs() ** power * _airy_epsilons(x), 0)


declare(
    "airy",
    _each_result(_airy, 4),
    [partial(_airy_waves, power) for power in (-0.25, 0.25) * 2],
    ", + eps·(256 + 4·|x|^1.5)·(the result + the height of its waves)",
    _airy_epsilons,
    out=False,
    **_around(0, 1, 10, -10, -2.338107410459767, 26, 104, -500),
)
declare(
    "fresnel",
    _each_result(lambda x: by_scipy("fresnel", x.clamp(-1e20, 1e20)), 2),  # Its square must fit.
    lambda exact, x: 2 * x.abs().clamp(max=2.0**26) * (x.abs() > 1),
    ", + eps·2·|x|, for a phase that is rounded",
    out=False,
    **_around(0, 1.25, -1.6, 40, 1e5),
)
for _name, _epsilons in (("ellipk", 0), ("ellipe", 32)):
    declare(
        _name,
        lambda input, name=_name: in_double(partial(by_scipy, name), input),
        lambda exact, m, epsilons=_epsilons: epsilons * exact.abs(),
        f", + {_epsilons}·eps·result" if _epsilons else "",
        **_around(0, 1, 0.5, -1, -1e6),
    )


def _inverse_cases(*parameters: str) -> Cases:
    def cases(draw: Draw) -> Arguments:
        shape = small_matrix_shape(draw)
        own = shape[-1:] if draw.flag("a parameter for each column") else shape
        given = [draw.tensor(name, own, values=shape_parameters) for name in parameters]
        return call(*given, draw.tensor("y", shape, values=shares, lead=True))

    return cases


def _by_the_forward_error(x: Tensor, y: Tensor, log_density: Tensor, size: Tensor) -> Tensor:
    """The error of the nearer tail, over the density. `size` is that of the shapes."""
    tail = torch.minimum(y, 1 - y)
    return 16 * x + tail * (256 + 4 * size - 8 * tail.log()) / log_density.exp()


def _of_gamma(x: Tensor, a: Tensor, y: Tensor) -> Tensor:
    return _by_the_forward_error(x, y, (a - 1) * x.log() - x - a.lgamma(), a)


def _log_beta_density(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (a - 1) * x.log() + (b - 1) * (-x).log1p() - by_scipy("betaln", a, b)


def _of_beta(x: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return _by_the_forward_error(x, y, _log_beta_density(x, a, b), a + b)


def _betaincinv(a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    """SciPy's may be a hundred ulp off. Where its forward function disagrees, mpmath decides."""
    import mpmath

    x = by_scipy("betaincinv", a, b, y)
    lower, upper = (by_scipy(name, a, b, x) for name in ("betainc", "betaincc"))
    density = _log_beta_density(x, a, b).exp()
    step = (torch.where(y > 0.5, upper - (1 - y), y - lower) / density).abs()
    is_doubtful = (step > 2.0**-53 * _of_beta(x, a, b, y)) & (step < 1e-9 * x * (1 - x))
    given = torch.stack([each[is_doubtful] for each in (a, b, x, y)], 1).tolist()
    with mpmath.workdps(40):
        misses = [float(share - mpmath.betainc(p, q, 0, at, True)) for p, q, at, share in given]
    x[is_doubtful] += x.new_tensor(misses) / density[is_doubtful]
    return x


def _inverse(name: str, function: Callable[..., Tensor], slack: Slack, *parameters: str) -> None:
    declare(
        name,
        partial(in_double, function),
        slack,
        ", + what the error of the forward function moves the result by",
        cases=_inverse_cases(*parameters),
        fill=lambda y, **others: {"y": shares, **dict.fromkeys(others, shape_parameters)},
        errors={"shapes": mismatched(*parameters, "y")},
    )


_inverse("gammaincinv", partial(by_scipy, "gammaincinv"), _of_gamma, "a")
_inverse("betaincinv", _betaincinv, _of_beta, "a", "b")
