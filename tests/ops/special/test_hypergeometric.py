"""The hypergeometric and Legendre functions, and the spherical harmonics, against mpmath."""

import itertools
import math

import mpmath as mp
import numpy
import pytest
import torch
from against_mpmath import BOTH, errors, inf, nan, relative

from tuned_kernels import special

BOUNDS = {torch.float32: 1, torch.float64: 256}


def parameters(random, reach, count):
    """With whole numbers, halves and their neighbours, at which the usual formulas break down."""
    plain = random.uniform(-reach, reach, count)
    beside = plain.round() + random.normal(size=count) * 10 ** random.uniform(-6, -2, count)
    kinds = [plain.round(), plain.round() + 0.5, beside, plain * 1e-3, *[plain] * 4]
    return numpy.choose(random.integers(len(kinds), size=count), kinds)


def thoroughly(function):
    """With a negative lower parameter, mpmath may stop at terms that are about to grow again."""

    def exact(*point):
        with mp.workdps(40 if point[-2] > -20 else 200):
            return function(*point, zeroprec=2000)

    return exact


def without_poles(points, dtype):
    rounded = torch.tensor(points, dtype=dtype).tolist()
    return [point for point in rounded if point[-2] > 0 or point[-2] % 1]


def require_within(bound, function, exact, points, dtype, device, scale=relative):
    worst, point = max(errors(function, exact, scale, points, dtype, device))
    assert worst <= bound, point


@BOTH
def test_hyp1f1(dtype, device):
    random, points = numpy.random.default_rng(0), []
    for reach in (4, 40):
        a, b = (parameters(random, reach, 120) for _ in range(2))
        x = random.choice([-1, 1], 120) * 10 ** random.uniform(-2, 2.8, 120)
        points += zip(a, b, x, strict=True)
    points += [(0.3, 1.7, -(10.0**power)) for power in (3, 9, 38)]
    points += [(1e-30, 1, 90), (1, 1e-30, 0.5), (1e20, 2, -1e-19), (2, 1e6, -1e5), (0.5, 2, 1e30)]
    points += [(-300, 1, 40), (-300, 1, 1500), (-2000.5, 3, 7), (301, 1, -30), (-3, 2, 1e30)]
    points += [(-128.5, -398.4, 229.5), (1, -450.5, 130), (900, 1000, 50), (2.5, 2.5, -80)]
    points = without_poles(points, dtype)
    require_within(BOUNDS[dtype], special.hyp1f1, thoroughly(mp.hyp1f1), points, dtype, device)


@BOTH
def test_hyp2f1(dtype, device):
    random, points = numpy.random.default_rng(0), []
    for reach in (3, 20):
        a, b, c = (parameters(random, reach, 120) for _ in range(3))
        c[::5] = (a + b)[::5] + random.integers(-3, 4, 24)  # The function has a logarithm at 1.
        x = [1 - 10 ** random.uniform(-7, 0, 40), -(10 ** random.uniform(-2, 12, 40))]
        points += zip(a, b, c, numpy.concatenate([*x, random.uniform(-1, 1, 40)]), strict=True)
    points += [(1, 1, 2, -3e38), (0.5, 100, 3, -3e38), (0.5, 0.25, 2, 1), (-40, 3.5, 1.25, 1)]
    points += [(-200, 201, 1, 0.3), (-30, 2.5, 4, 7), (2, 3, 1, 5), (1, 2, 1e6, 0.9999)]
    points += [(1e10, 1, 2, 1e-10), (300.5, -200.25, 40, 0.4), (1e-30, 3, 1e-30, 0.5)]
    if dtype is torch.float64:
        points += [(0.5, 0.5, 1, 1 - 2**-53), (0.25, 100.1, 3, -1.7e308), (0.5, 0.5, 1, -1e200)]
    points = without_poles(points, dtype)
    require_within(BOUNDS[dtype], special.hyp2f1, thoroughly(mp.hyp2f1), points, dtype, device)


@pytest.mark.parametrize(
    ("name", "given", "start"), [("hyp1f1", (-7.3, 1.5), 2.9), ("hyp2f1", (-6.2, 7.1, 1.5), 0.5)]
)
def test_the_doubles_beside_a_zero_are_in_reach(name, given, start, device):
    def exact(*point):
        return getattr(mp, name)(*point)

    zero = mp.findroot(lambda x: exact(*given, x), start)
    slope = abs(mp.diff(lambda x: exact(*given, x), zero)) * zero
    points = [(*given, float(zero) * (1 + step * 2.0**-52)) for step in range(-2, 3)]
    function, scale = getattr(special, name), lambda value, *point: abs(value) + slope / 2**30
    require_within(256, function, exact, points, torch.float64, device, scale)


def test_a_hard_point_is_right_or_is_nan(device):
    """Here every method may cancel by more than 106 bits."""
    points = list(itertools.product((95.5, 181.25), (-97.25, -188.75), (-20, -52.5, -70, -150)))
    exact = thoroughly(mp.hyp1f1)
    found = special.hyp1f1(*torch.tensor(points, dtype=torch.float64, device=device).T.contiguous())
    assert 0 < found.isnan().sum() < len(points)
    for point, got in zip(points, found.tolist(), strict=True):
        assert math.isnan(got) or abs(got / exact(*point) - 1) < 256 * 2.0**-52, point


def ferrers(m, v, x):
    if v % 1 == 0 and abs(m) <= (n := max(v, -1 - v)):
        m, before, value = int(m), 0, (-1) ** int(m) * mp.fac2(2 * abs(m) - 1)
        value *= (1 - x * x) ** (mp.mpf(abs(m)) / 2) if m else 1
        for k in range(abs(m), int(n)):
            after = ((2 * k + 1) * x * value - (k + abs(m)) * before) / (k + 1 - abs(m))
            before, value = value, after
        return value if m >= 0 else (-1) ** m * value * mp.fac(n + m) / mp.fac(n - m)
    return mp.legenp(v, m, x) if v % 1 or m < 0 else mp.mpf(0)


def with_waves(value, m, v, x):
    """(1 - x²) times the derivative over the degree, which at a zero is below the waves' height."""
    slope = (v + 1) * x * value - (v - m + 1) * ferrers(m, mp.mpf(v) + 1, mp.mpf(x))
    return abs(value) + (abs(slope) / (abs(v) + 1) if abs(x) < 1 else 0)


@BOTH
def test_whole_degrees(dtype, device):
    cosines = (-1, -0.9999, -0.3, 0, 1e-30, 0.5773502691896257, 0.99, 1 - 2**-24)
    pairs = [(0, 0), (1, 1), (0, 2), (-2, 7), (3, -9), (30, 30), (-25, 90), (140, 160), (5, 4)]
    points = [(*pair, x) for pair in pairs for x in cosines]
    points += [(2, 1024, 0.99999), (0, 3001, 0.3), (0, 1025, 1 - 2**-24)]
    points += [(0, 3, -1e35), (0, 5, 1e7), (0, 60, 1.5), (0, 3, 1e-40)]
    require_within(3, special.lpmv, ferrers, points, dtype, device, with_waves)


@BOTH
def test_other_degrees(dtype, device):
    cosines = (-0.99999, -0.4, 0.1, 0.9999)
    pairs = [(0, 0.5), (0, -3.25), (1, 1e-6), (-2, 3.001), (3, 1.5), (-4, 2.5), (12, 70.3)]
    points = [(*pair, x) for pair in pairs for x in cosines]
    points += [(0, 0.5, 3), (0, 2.25, 1e10), (0, 0.5, 1), (1, 400.5, 0.3)]
    require_within(BOUNDS[dtype], special.lpmv, ferrers, points, dtype, device)


def test_eval_legendre_is_lpmv_of_order_zero(device):
    n, x = torch.tensor([[0, 7, -8, 2.5, 2000], [0.1, -3, 0.9, 4, 0.7]], device=device).double()
    assert special.eval_legendre(n, x).equal(special.lpmv(0 * n, n, x))


@BOTH
def test_sph_harm_y(dtype, device):
    pairs = [(0, 0), (1, -1), (6, 3), (40, -40), (200, 170), (1024, 1), (1500, -700)]
    angles = [(1e-4, 0.3), (0.7, -1e6), (math.pi / 2, 2), (3.1, 40), (-5, 1)]
    points = [(*pair, *both) for pair in pairs for both in angles]
    table, limits = torch.tensor(points, dtype=dtype), torch.finfo(dtype)
    found = special.sph_harm_y(*table.T.contiguous().to(device))
    for (n, m, theta, phi), got in zip(table.tolist(), found.tolist(), strict=True):
        x, norm = mp.cos(theta), mp.sqrt((2 * n + 1) / (4 * mp.pi) * mp.fac(n - m) / mp.fac(n + m))
        value = ferrers(m, n, x)
        size = norm * with_waves(value, m, n, x) + limits.tiny
        miss = abs(got - norm * value * mp.expj(mp.mpf(m) * phi)) / size / limits.eps
        assert miss <= (1 if dtype is torch.float32 else 4 + 2 * n), (n, m, theta, phi)


def test_a_degree_is_not_rounded_to_the_result_s_dtype(device):
    x = torch.full((1,), -1, dtype=torch.bfloat16, device=device)
    assert special.eval_legendre(257, x).item() == -1
    assert special.lpmv(1, torch.tensor([257], device=device), 0 * x).item() == pytest.approx(
        float(ferrers(1, 257, 0)), rel=2**-8
    )


ENDS = {
    "hyp1f1": [
        *[(1, -2, 1, inf), (-3, -2, 2, inf), (-1, -1, 2, 3), (-1, 2, 2, 0), (0, 3, 1e300, 1)],
        *[(1, 2, 0, 1), (1, 2, 800, inf), (-0.5, 2, 1e300, -inf), (3, 1, -1e300, 0)],
        *[(1, 2, -inf, nan), (nan, 1, 0, nan), (1e300, 1, 1, nan), (1e7, 1, 1e7, nan)],
    ],
    "hyp2f1": [
        *[(1, 1, -1, 0.5, inf), (1, 1, -1, 0, 1), (-1, 1, -1, 0.5, 1.5), (1, -2, -3, -3, 2)],
        *[(1, 1, 2, 1, inf), (-0.5, 3, 2, 1, -inf), (-2, 3, 3, 1, 0), (3, -1.5, 2, 1, 0)],
        *[(1, 1, 1, 2, -1), (1, 1, 2, 2, nan), (0.5, 1, 1, 2, nan), (1, 1, 2, -inf, nan)],
    ],
    "lpmv": [
        *[
            (0.5, 2, 0.5, nan),
            (-3, 2, 0.5, nan),
            (2, 2, 2, nan),
            (0, 2, -inf, inf),
            (0, 0, inf, 1),
            (0, 0, nan, nan),
        ],
        *[(0, 0.5, -1, -inf), (1, 2.5, -1, -inf), (1, 2.5, 1, 0), (0, 0.5, -2, nan)],
        *[(0, 2**17, -1, 1), (0, 2**17 + 1, 0.5, nan), (0, 1e9 + 0.5, 0.5, nan), (1, inf, 0, nan)],
    ],
    "sph_harm_y": [
        *[(1, 2, 1, 1, 0), (-2, 0, 1, 1, 0), (3, 1, 0, 1, 0), (1.5, 0, 1, 1, nan)],
        *[(2, 0.5, 1, 1, nan), (1, 0, inf, 0, nan), (1, 0, 1, nan, nan), (2**17 + 1, 0, 1, 1, nan)],
    ],
}


@pytest.mark.parametrize("name", ENDS)
def test_ends_and_what_is_out_of_reach(name, device):
    *arguments, right = torch.tensor(ENDS[name], dtype=torch.float64, device=device).T.contiguous()
    found = getattr(special, name)(*arguments).real
    assert found.tolist() == pytest.approx(right.tolist(), rel=1e-15, abs=1e-30, nan_ok=True)
