"""Ops that reduce any set of dimensions to one value, all on one kernel template."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.reduce.extremes import amax, amin, argmax, argmin, max, min
from tuned_kernels.reduce.moments import kurtosis, logsumexp, skew, std, var
from tuned_kernels.reduce.totals import all, any, count_nonzero, dot, mean, prod, sum, trace

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "dot",
    "kurtosis",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "skew",
    "std",
    "sum",
    "trace",
    "var",
]
