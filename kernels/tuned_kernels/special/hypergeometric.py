"""The hypergeometric and Legendre functions, and the spherical harmonics."""

from __future__ import annotations

import torch
from torch import Tensor

from tuned_kernels.elementwise.rules import Rules, at_least_float
from tuned_kernels.runtime.dtypes import INTEGERS, promoted
from tuned_kernels.special.template import Iterated, operation


def _at_least_single(dtype: torch.dtype) -> torch.dtype:
    return promoted(at_least_float(dtype), torch.float32)


class _Harmonic(Iterated):
    rules = Rules(lift=_at_least_single, result=torch.dtype.to_complex)
    result_ctype = "Complex<T>"


def _legendre(name: str, arguments: str, *operands: str) -> Iterated:
    whole = f"Legendre<T>::of_whole_degree({arguments})"
    return Iterated(name, f"Legendre<T>::of({arguments})", "legendre.cuh", *operands, whole=whole)


def _form(degree: Tensor | float) -> tuple[str, ...]:
    is_whole = degree.dtype in INTEGERS if isinstance(degree, Tensor) else isinstance(degree, int)
    return ("whole",) if is_whole else ()


_HEADER = "hypergeometric.cuh"
_hyp1f1 = Iterated("hyp1f1", "Hypergeometric<T>::confluent(a, b, x)", _HEADER, "a", "b", "x")
_hyp2f1 = Iterated("hyp2f1", "Hypergeometric<T>::gauss(a, b, c, x)", _HEADER, "a", "b", "c", "x")
_eval_legendre = _legendre("eval_legendre", "0, n, x", "n", "x")
_lpmv = _legendre("lpmv", "m, v, x", "m", "v", "x")
_sph_harm_y = _Harmonic(
    "sph_harm_y",
    "Harmonics<T>::spherical(n, m, theta, phi)",
    "harmonics.cuh",
    *("n", "m", "theta", "phi"),
)


@operation
def hyp1f1(
    a: Tensor | float, b: Tensor | float, x: Tensor | float, *, out: Tensor | None = None
) -> Tensor:
    """Kummer's confluent hypergeometric function, as `scipy.special.hyp1f1` of real numbers.

    It is NaN where no method can show that it meets the function's bound.
    """
    return _hyp1f1.run((a, b, x), (), out)


@operation
def hyp2f1(
    a: Tensor | float,
    b: Tensor | float,
    c: Tensor | float,
    x: Tensor | float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Gauss's hypergeometric function, as `scipy.special.hyp2f1` of real numbers.

    It is NaN where it is not real, and where no method can show that it meets the function's bound.
    """
    return _hyp2f1.run((a, b, c, x), (), out)


@operation
def eval_legendre(n: Tensor | float, x: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The Legendre polynomial or function of degree `n`, as `scipy.special.eval_legendre`."""
    return _eval_legendre.run((n, x), _form(n), out)


@operation
def lpmv(
    m: Tensor | float, v: Tensor | float, x: Tensor | float, *, out: Tensor | None = None
) -> Tensor:
    """The Legendre function of whole order `m` and real degree `v`, as `scipy.special.lpmv`."""
    return _lpmv.run((m, v, x), _form(v), out)


@operation
def sph_harm_y(
    n: Tensor | int,
    m: Tensor | int,
    theta: Tensor | float,
    phi: Tensor | float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The complex spherical harmonic of degree `n` and order `m`, as `scipy.special.sph_harm_y`.

    `theta` is the angle from the pole, and `phi` the azimuth.
    """
    return _sph_harm_y.run((n, m, theta, phi), (), out)
