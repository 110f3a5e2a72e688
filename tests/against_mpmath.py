"""Points at which to try a special function, and its errors there against mpmath."""

import math

import mpmath as mp
import numpy
import pytest
import torch

BOTH = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
inf, nan = math.inf, math.nan


def spread(low, high, count=40):
    return list(numpy.geomspace(low, high, count))


def evenly(low, high, count=60):
    return list(numpy.random.default_rng(0).uniform(low, high, count))


def beside(*points):
    return [point * (1 + step) for point in points for step in (0, 1e-15, -2e-7, 1e-4, -1e-2)]


def mirrored(points):
    return [*points, *(-each for each in points[::4])]


def errors(function, exact, scale, points, dtype, device):
    """The error at each point, in epsilons of `scale(value, *point)`."""
    limits = torch.finfo(dtype)
    table = torch.tensor(points, dtype=dtype).reshape(len(points), -1)
    got = function(*table.T.contiguous().to(device)).tolist()
    for point, result in zip(table.tolist(), got, strict=True):
        value = exact(*map(mp.mpf, point))
        if abs(value) > limits.max or result == value:
            yield (0 if result == value or result == mp.sign(value) * inf else inf), point
        else:
            unit = limits.eps * max(scale(value, *point), limits.tiny)
            yield inf if math.isnan(result) else float(abs(result - value) / unit), point


def relative(value, *point):
    return abs(value)


def lower_gamma(a, x):
    return mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def upper_gamma(a, x):
    with mp.workdps(350):  # The difference keeps its digits down to the smallest double.
        return 1 - lower_gamma(a, x)


def lower_beta(a, b, x):
    with mp.workdps(70):
        if b * x > 1e6:
            return mp.mpf(1)  # The other tail is below exp(-10^5).
        is_past_mean = x > 0.8 and x * (a + b) > a
        return 1 - beta_series(b, a, 1 - x) if is_past_mean else beta_series(a, b, x)


def beta_series(a, b, x):
    weight = mp.exp(a * mp.log(x) + b * mp.log1p(-x)) / (a * mp.beta(a, b))
    return weight * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**5)
