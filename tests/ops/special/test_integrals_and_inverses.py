"""The Airy functions, the elliptic and Fresnel integrals and the inverses, against mpmath."""

import itertools

import mpmath as mp
import pytest
import torch
from against_mpmath import (
    BOTH,
    beside,
    errors,
    evenly,
    inf,
    lower_beta,
    lower_gamma,
    mirrored,
    nan,
    relative,
    spread,
)

from tuned_kernels import special


def airy_scale(is_slope, dtype):
    """In double precision, the exponent or the phase is rounded. Waves count by their height."""

    def scale(value, x):
        height = abs(x) ** (0.25 if is_slope else -0.25) / 1.77 if x < -0.5 else 0
        return max(abs(value), height) * (1 if dtype is torch.float32 else 16 + 2 * abs(x) ** 1.5)

    return scale


@BOTH
@pytest.mark.parametrize("number", range(4))
def test_airy(number, dtype, device):
    def exact(x):
        return (mp.airyai, mp.airybi)[number // 2](x, derivative=number % 2)

    points = [*mirrored(spread(1e-30, 104, 20)), *evenly(-13, 13), *beside(1, 10, -10), 0, 107]
    points += [-each for each in spread(10, 2**18, 12)]
    scale = airy_scale(number % 2, dtype)
    found = errors(lambda x: special.airy(x)[number], exact, scale, points, dtype, device)
    worst, point = max(found)
    assert worst <= 1, point


@BOTH
@pytest.mark.parametrize(("number", "exact"), [(0, mp.fresnels), (1, mp.fresnelc)], ids="SC")
def test_fresnel(number, exact, dtype, device):
    points = mirrored([*spread(1e-12, 1e19), *evenly(0, 8), *beside(1.25)])
    with mp.workdps(80):
        found = errors(lambda x: special.fresnel(x)[number], exact, relative, points, dtype, device)
        worst, point = max(found)
    assert worst <= 4, point


@BOTH
@pytest.mark.parametrize(("name", "bound"), [("ellipk", 4), ("ellipe", 32)])
def test_elliptic_integrals(name, bound, dtype, device):
    points = [*(-each for each in spread(1e-30, 1e38)), *evenly(-2, 1), 0, -3e38]
    points += [1 - 2.0**-bits for bits in range(1, 54)]
    with mp.workdps(100):
        found = errors(getattr(special, name), getattr(mp, name), relative, points, dtype, device)
        worst, point = max(found)
    assert worst <= bound, point


SHAPES = (1e-6, 0.03, 0.5, 1, 7.5, 127, 128, 3000)
SHARES = (1e-300, 1e-30, 1e-4, 0.3, 0.5, 0.8, 1 - 2**-20, 1 - 2**-52)


def misplaced(function, forward, points, end, dtype, device):
    """The points whose results are not 2 ulp from where the share is met, to the forward bound."""
    limits, table = torch.finfo(dtype), torch.tensor(points, dtype=dtype)
    found = function(*table.T.contiguous().to(device)).tolist()
    for (*shapes, share), x in zip(table.tolist(), found, strict=True):
        if 0 < share < 1:
            tail, shapes = min(share, 1 - share), list(map(mp.mpf, shapes))
            slack = (
                mp.mpf(tail)
                * limits.eps
                * (1 if dtype is torch.float32 else 200 - 8 * mp.log(tail))
            )
            step = 2 * limits.eps * max(mp.mpf(x), limits.tiny)
            below = forward(*shapes, x - step) if x > step else 0
            above = forward(*shapes, x + step) if x + step < end else 1
            if not below - slack <= share <= above + slack:
                yield *shapes, share, x


@BOTH
def test_gammaincinv(dtype, device):
    points = list(itertools.product(SHAPES, SHARES))
    assert not list(misplaced(special.gammaincinv, lower_gamma, points, inf, dtype, device))


@BOTH
def test_betaincinv(dtype, device):
    points = list(itertools.product(SHAPES, (1e-3, 0.6, 12, 500), SHARES))
    assert not list(misplaced(special.betaincinv, lower_beta, points, 1, dtype, device))


@pytest.mark.parametrize("share", [1e-50, 1 - 1e-9])
def test_a_number_is_not_rounded_to_the_dtype_of_a_tensor(share, device):
    a = torch.tensor([30.0, 70], device=device)
    torch.testing.assert_close(
        special.gammaincinv(a, share), special.gammaincinv(a.double(), share).float()
    )


def test_a_vast_second_shape_gives_the_gamma_distribution(device):
    a, b, y = torch.tensor([[1, 30], [1e306] * 2, [1 - 1e-12] * 2], dtype=torch.float64).to(device)
    found, limit = special.betaincinv(a, b, y) * b, special.gammaincinv(a, y)
    torch.testing.assert_close(found, limit, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("gammaincinv", [[128, 1e10], [5e-324, 1e-320]], [[nan, nan]]),
        ("ellipk", [[1, 2, -inf, inf, nan]], [[inf, nan, 0, nan, nan]]),
        ("ellipe", [[1, 2, -inf, inf, nan]], [[1, nan, inf, nan, nan]]),
        ("fresnel", [[inf, -inf, 0, nan]], [[0.5, -0.5, 0, nan]] * 2),
        ("airy", [[inf, -1e6, -inf, nan]], [[end, nan, nan, nan] for end in (0, 0, inf, inf)]),
        ("gammaincinv", [[1, 1, 1, 0, inf], [0, 1, 2, 0.5, 0.5]], [[0, inf, nan, nan, nan]]),
        ("betaincinv", [[1, 1, 1, 0], [1, 1, 1, 1], [0, 1, -1, 0.5]], [[0, 1, nan, nan]]),
    ],
)
def test_ends_and_what_is_out_of_reach(name, arguments, expected, device):
    tensors = [torch.tensor(each, dtype=torch.float64, device=device) for each in arguments]
    found = getattr(special, name)(*tensors)
    for got, right in zip(found if expected[1:] else [found], expected, strict=True):
        assert got.tolist() == pytest.approx(right, abs=0, nan_ok=True)
