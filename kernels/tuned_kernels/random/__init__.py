"""Random numbers: generators, distributions and low-discrepancy sequences."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.random.basic import bernoulli, rand, randint, randn, randperm
from tuned_kernels.random.categories import multinomial
from tuned_kernels.random.distributions import (
    beta,
    binomial,
    chi2,
    dirichlet,
    exponential,
    f,
    gamma,
    laplace,
    poisson,
    student_t,
)
from tuned_kernels.random.dropouts import dropout
from tuned_kernels.random.generators import pcg64, philox, threefry, xoshiro256
from tuned_kernels.random.sequences import halton, latin_hypercube, sobol
from tuned_kernels.random.shares import multinomial_counts

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "chi2",
    "dirichlet",
    "dropout",
    "exponential",
    "f",
    "gamma",
    "halton",
    "laplace",
    "latin_hypercube",
    "multinomial",
    "multinomial_counts",
    "pcg64",
    "philox",
    "poisson",
    "rand",
    "randint",
    "randn",
    "randperm",
    "sobol",
    "student_t",
    "threefry",
    "xoshiro256",
]
