"""Special functions, as `torch.special`."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.special.functions import (
    bessel_j0,
    bessel_j1,
    bessel_y0,
    bessel_y1,
    beta,
    betainc,
    digamma,
    erf,
    erfc,
    erfinv,
    gamma,
    gammainc,
    gammaincc,
    gammaln,
    i0,
    i1,
    modified_bessel_k0,
    modified_bessel_k1,
)

__all__ = [
    "bessel_j0",
    "bessel_j1",
    "bessel_y0",
    "bessel_y1",
    "beta",
    "betainc",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammaln",
    "i0",
    "i1",
    "modified_bessel_k0",
    "modified_bessel_k1",
]
