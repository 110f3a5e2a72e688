"""Writes the Chebyshev series and the quadrature rule that `kernels.special` evaluates:

python -m tools.fit_special_functions | clang-format > kernels/tuned_kernels/special/fits.cuh
"""

from typing import Any

import mpmath as mp

mp.mp.dps = 60
NODES, QUADRATURE_POINTS = 56, 24
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)

HEAD = """// Written by `tools/fit_special_functions.py`. Each series takes t from -1 to 1.
#pragma once

#include "math.cuh"

template <typename T>
struct Fits : Math<> {
  // A truncated Chebyshev series is all but the best of its degree, so floats use the first terms.
  template <int FLOAT_TERMS, int COUNT>
  static INLINE T chebyshev(T t, const T (&terms)[COUNT]) {
    T next = 0, after = 0;
#pragma unroll
    for (int n = (sizeof(T) == 4 ? FLOAT_TERMS : COUNT) - 1; n > 0; --n) {
      const T own = 2 * t * next + (terms[n] - after);
      after = next;
      next = own;
    }
    return terms[0] + (t * next - after);
  }
"""


def erfinv_over_x(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def hankel(order: Any, x: Any) -> Any:
    """P + iQ, the slowly varying factor of J + iY."""
    phase = x - (2 * order + 1) * mp.pi / 4
    return mp.sqrt(mp.pi * x / 2) * mp.hankel1(order, x) * mp.expj(-phase)


def scaled_i(order: Any) -> Any:
    return lambda x: mp.sqrt(x) * mp.exp(-x) * mp.besseli(order, x)


def scaled_k(order: Any) -> Any:
    return lambda x: mp.sqrt(x) * mp.exp(x) * mp.besselk(order, x)


def y_less_logarithm(order: Any, x: Any) -> Any:
    return mp.bessely(order, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(order, x) - order / x)


# How t is made from x, and x from t.
NEAR = "x^2 / 8 - 1", lambda t: mp.sqrt(8 * (t + 1))
FAR = "32 / x^2 - 1", lambda t: mp.sqrt(32 / (t + 1))
I_FAR = "16 / x - 1", lambda t: 16 / (t + 1)
K_NEAR = "2 x^2 - 1", lambda t: mp.sqrt((t + 1) / 2)
K_FAR = "2 / x - 1", lambda t: 2 / (t + 1)

FITS = {
    "erfinv_centre": (
        "erfinv(x) / x, with w = -log(1 - x^2)",
        ("w / 3.125 - 1", lambda t: 3.125 * (t + 1)),
        erfinv_over_x,
    ),
    "erfinv_tail": (
        "The same",
        ("(sqrt(w) - 4.5) / 2", lambda t: (2 * t + 4.5) ** 2),
        erfinv_over_x,
    ),
    "digamma_near": (
        "digamma(x) / (x - its root)",
        ("2 x - 3", lambda t: (t + 3) / 2),
        lambda x: mp.digamma(x) / (x - DIGAMMA_ROOT),
    ),
    "digamma_far": (
        "x^2 (log(x) - 1 / (2 x) - digamma(x))",
        ("8 / x^2 - 1", lambda t: mp.sqrt(8 / (t + 1))),
        lambda x: x * x * (mp.log(x) - 1 / (2 * x) - mp.digamma(x)),
    ),
    "j0_near": ("(1 - J0) / x^2", NEAR, lambda x: (1 - mp.besselj(0, x)) / x**2),
    "j1_near": ("J1 / x", NEAR, lambda x: mp.besselj(1, x) / x),
    "y0_near": ("Y0 - 2 / pi log(x) J0", NEAR, lambda x: y_less_logarithm(0, x)),
    "y1_near": (
        "(Y1 - 2 / pi (log(x) J1 - 1 / x)) / x",
        NEAR,
        lambda x: y_less_logarithm(1, x) / x,
    ),
    "p0": ("Hankel's P0", FAR, lambda x: hankel(0, x).real),
    "q0": ("x Q0", FAR, lambda x: x * hankel(0, x).imag),
    "p1": ("P1", FAR, lambda x: hankel(1, x).real),
    "q1": ("x Q1", FAR, lambda x: x * hankel(1, x).imag),
    "i0_far": ("sqrt(x) exp(-x) I0", I_FAR, scaled_i(0)),
    "i1_far": ("sqrt(x) exp(-x) I1", I_FAR, scaled_i(1)),
    "k0_near": (
        "K0 + log(x) I0",
        K_NEAR,
        lambda x: mp.besselk(0, x) + mp.log(x) * mp.besseli(0, x),
    ),
    "k1_near": (
        "x (K1 - log(x) I1)",
        K_NEAR,
        lambda x: x * (mp.besselk(1, x) - mp.log(x) * mp.besseli(1, x)),
    ),
    "k0_far": ("sqrt(x) exp(x) K0", K_FAR, scaled_k(0)),
    "k1_far": ("sqrt(x) exp(x) K1", K_FAR, scaled_k(1)),
}


def chebyshev_terms(function: Any) -> Any:
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    samples = [(angle, function(mp.cos(angle))) for angle in angles]
    sums = [mp.fsum(y * mp.cos(n * angle) for angle, y in samples) for n in range(NODES)]
    return [total * (2 if n else 1) / NODES for n, total in enumerate(sums)]


def terms_needed(terms: Any, bits: Any) -> int:
    limit = abs(terms[0]) / 2 ** (bits + 2)
    return next(n for n in range(NODES - 4) if mp.fsum(map(abs, terms[n:])) < limit)


def listed(numbers: Any) -> str:
    return "{" + ", ".join(repr(float(each)) for each in numbers) + "}"


def main() -> None:
    print(HEAD)
    for name, (meaning, (variable, to_x), function) in FITS.items():
        terms = chebyshev_terms(lambda t, f=function, to_x=to_x: f(to_x(t)))
        print(f"// {meaning}, at t = {variable}.\nstatic INLINE T {name}(T t) {{")
        print(f"constexpr T TERMS[] = {listed(terms[: terms_needed(terms, 53)])};")
        print(f"return chebyshev<{terms_needed(terms, 24)}>(t, TERMS); }}\n")
    nodes, weights = mp.gauss_quadrature(QUADRATURE_POINTS, "legendre01")
    print("// The integral from 0 to 1, by the rule of Gauss and Legendre.")
    print("template <typename Integrand> static INLINE T integral(Integrand integrand) {")
    print(f"static const T NODES[] = {listed(nodes)};")
    print(f"static const T WEIGHTS[] = {listed(weights)};\nT sum = 0;\n#pragma unroll 1")
    print(f"for (int i = 0; i < {len(nodes)}; ++i) sum += WEIGHTS[i] * integrand(NODES[i]);")
    print("return sum; } };")


if __name__ == "__main__":
    main()
