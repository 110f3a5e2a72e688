"""The error, gamma, beta, Bessel and Airy functions, and the elliptic and Fresnel integrals."""

from __future__ import annotations

from torch import Tensor

from tuned_kernels.elementwise.declare import Unary
from tuned_kernels.special.template import Special, Unrounded, operation, unary


def _fitted(name: str, function: str, meaning: str) -> Unary:
    doc = f"{meaning}, as `torch.special.{name}`."
    return unary(name, f"Fitted<T>::{function}", doc, "fitted.cuh")


def _bessel(name: str, letter: str, order: int, kind: str) -> Unary:
    return _fitted(name, f"bessel_{letter}<{order}>", f"The {kind} of order {order}")


erf = unary("erf", "erf", "The error function, as `torch.special.erf`.")
erfc = unary("erfc", "erfc", "`1 - erf(input)` without the cancellation, as `torch.special.erfc`.")
erfinv = _fitted("erfinv", "erfinv", "The inverse of `erf`")
gamma = unary("gamma", "tgamma", "The gamma function. It is NaN at the negative integers.")
gammaln = unary("gammaln", "lgamma", "`log(abs(gamma(input)))`, as `torch.special.gammaln`.")
digamma = _fitted("digamma", "digamma", "The derivative of `gammaln`")

_FIRST, _SECOND = "Bessel function of the first kind", "Bessel function of the second kind"
bessel_j0 = _bessel("bessel_j0", "j", 0, _FIRST)
bessel_j1 = _bessel("bessel_j1", "j", 1, _FIRST)
bessel_y0 = _bessel("bessel_y0", "y", 0, _SECOND)
bessel_y1 = _bessel("bessel_y1", "y", 1, _SECOND)
i0 = _bessel("i0", "i", 0, f"modified {_FIRST}")
i1 = _bessel("i1", "i", 1, f"modified {_FIRST}")
modified_bessel_k0 = _bessel("modified_bessel_k0", "k", 0, f"modified {_SECOND}")
modified_bessel_k1 = _bessel("modified_bessel_k1", "k", 1, f"modified {_SECOND}")


trigamma = unary(
    "trigamma",
    "Polygamma<T>::trigamma",
    "The derivative of `digamma`, as `torch.special.polygamma(1, input)`.",
    "polygamma.cuh",
)
_tetragamma = Special("tetragamma", "Polygamma<T>::tetragamma(input)", "polygamma.cuh", "input")


@operation(is_internal=True)
def tetragamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The derivative of `trigamma`."""
    return _tetragamma.run((input,), (), out)


def _incomplete(name: str, formula: str, *operands: str) -> Special:
    return Unrounded(name, f"Incomplete<T>::{formula}", "incomplete.cuh", *operands)


_beta = _incomplete("beta", "beta(a, b)", "a", "b")
_betainc = _incomplete("betainc", "beta_tails(a, b, x).lower", "a", "b", "x")
_gammainc = _incomplete("gammainc", "gamma_tails(input, other).lower", "input", "other")
_gammaincc = _incomplete("gammaincc", "gamma_tails(input, other).upper", "input", "other")


@operation
def beta(a: Tensor | float, b: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """`gamma(a) * gamma(b) / gamma(a + b)`, as `scipy.special.beta`."""
    return _beta.run((a, b), (), out)


@operation
def betainc(
    a: Tensor | float, b: Tensor | float, x: Tensor | float, *, out: Tensor | None = None
) -> Tensor:
    """The share of the beta distribution of shapes `a` and `b` that lies below `x`.

    It is the regularised incomplete beta function, as `scipy.special.betainc`.
    """
    return _betainc.run((a, b, x), (), out)


@operation(gradient="special.GAMMAINC")
def gammainc(input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The share of the gamma distribution of shape `input` that lies below `other`.

    It is the regularised lower incomplete gamma function, as `torch.special.gammainc`.
    """
    return _gammainc.run((input, other), (), out)


@operation(gradient="special.GAMMAINCC")
def gammaincc(input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """`1 - gammainc(input, other)` without the cancellation, as `torch.special.gammaincc`."""
    return _gammaincc.run((input, other), (), out)


_gammaincinv = Unrounded("gammaincinv", "Inverses<T>::gamma(a, y)", "inverses.cuh", "a", "y")
_betaincinv = Unrounded("betaincinv", "Inverses<T>::beta(a, b, y)", "inverses.cuh", "a", "b", "y")
_ellipk = Special("ellipk", "Elliptic<T>::first_kind(input)", "elliptic.cuh", "input")
_ellipe = Special("ellipe", "Elliptic<T>::second_kind(input)", "elliptic.cuh", "input")
_FRESNEL, _AI, _BI = "Fresnel<T>::integrals(input)", "Airy<T>::ai(input)", "Airy<T>::bi(input)"
_fresnel = Special("fresnel", f"{_FRESNEL}.im", "fresnel.cuh", "input", c=f"{_FRESNEL}.re")
_OF_AIRY = {"aip": f"{_AI}.slope", "bi": f"{_BI}.value", "bip": f"{_BI}.slope"}
_airy = Special("airy", f"{_AI}.value", "airy.cuh", "input", **_OF_AIRY)


@operation
def gammaincinv(a: Tensor | float, y: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The x at which `gammainc(a, x)` is `y`, as `scipy.special.gammaincinv`."""
    return _gammaincinv.run((a, y), (), out)


@operation
def betaincinv(
    a: Tensor | float, b: Tensor | float, y: Tensor | float, *, out: Tensor | None = None
) -> Tensor:
    """The x at which `betainc(a, b, x)` is `y`, as `scipy.special.betaincinv`."""
    return _betaincinv.run((a, b, y), (), out)


@operation
def ellipk(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The complete elliptic integral of the first kind K(m), as `scipy.special.ellipk`."""
    return _ellipk.run((input,), (), out)


@operation
def ellipe(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The complete elliptic integral of the second kind E(m), as `scipy.special.ellipe`."""
    return _ellipe.run((input,), (), out)


@operation
def fresnel(input: Tensor) -> tuple[Tensor, Tensor]:
    """The Fresnel integrals S and C, as `scipy.special.fresnel`."""
    return _fresnel.every_form(input)


@operation
def airy(input: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Ai, its derivative, Bi and its derivative, as `scipy.special.airy`."""
    return _airy.every_form(input)
