"""The special functions against mpmath, at their poles, zeros, seams and tails.

The specs allow for SciPy's own error and for honest kernels that work another way. These bounds
are the ones that `docs/reference/ops/special.md` promises of ours.
"""

import itertools
import math
import pickle

import mpmath as mp
import pytest
import scipy.special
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
    upper_gamma,
)

from conformance.spec import find_spec
from tuned_kernels import special
from tuned_kernels.special import functions


def envelope(value, x):
    """Beside a zero, the error is relative to the height of the waves."""
    return max(abs(value), 0.8 / math.sqrt(abs(x)) if abs(x) > 0.5 else 0)


def reflected(value, x):
    """For a negative x, terms of about this size may cancel."""
    return max(abs(value), math.log(3 - x) * 2 if x < 0 else 0)


def beside_halves(value, x):
    """It has a zero near each negative half."""
    return max(abs(value), x < 0)


def or_pole(function, at_pole):
    return lambda x: at_pole if x <= 0 and x == int(x) else function(x)


def bessel(function, order):
    return lambda x: function(order, x)


WAVES = [*spread(1e-30, 1e30), *evenly(0, 12), *beside(4), 1e-40]
GROWTH = [*spread(1e-30, 700, 20), *evenly(0, 12, 30), *beside(1, 8), 87, 91.8, 102, 713.9, 740]
GAMMAS = [*spread(1e-37, 1e30), *evenly(0, 12), *beside(1, 2, 1.4616321449683623), 35, 171.6]
POLES = [*evenly(-12, 0), *(x for x in beside(-1, -2, -30) if abs(x - round(x)) > 1e-6), -1e-20]
NEAR_ONE = [1 - 2.0**-bits for bits in range(1, 54)]

UNARY = {
    "erf": (mp.erf, mirrored([*spread(1e-40, 7), *evenly(0, 4)]), relative, 2),
    "erfc": (mp.erfc, mirrored([*spread(1e-9, 28), *evenly(0, 10)]), relative, 5),
    "erfinv": (mp.erfinv, mirrored([*spread(1e-40, 1), *evenly(0, 1), *NEAR_ONE]), relative, 3),
    "gamma": (mp.gamma, [*GAMMAS, *POLES], relative, 10),
    "gammaln": (lambda x: mp.loggamma(x).real, [*GAMMAS, *POLES], reflected, 6),
    "digamma": (mp.digamma, [*GAMMAS, *POLES], reflected, 4),
    "trigamma": (lambda x: mp.psi(1, x), [*GAMMAS, *POLES], relative, 5),
    "tetragamma": (lambda x: mp.psi(2, x), [*GAMMAS, *POLES], beside_halves, 10),
    **{
        f"bessel_j{n}": (bessel(mp.besselj, n), mirrored(WAVES + beside(*zeros)), envelope, 6)
        for n in (0, 1)
        for zeros in [scipy.special.jn_zeros(n, 3)]
    },
    **{
        f"bessel_y{n}": (bessel(mp.bessely, n), WAVES + beside(*zeros), envelope, 6)
        for n in (0, 1)
        for zeros in [scipy.special.yn_zeros(n, 3)]
    },
    **{f"i{n}": (bessel(mp.besseli, n), mirrored(GROWTH), relative, 6) for n in (0, 1)},
    **{f"modified_bessel_k{n}": (bessel(mp.besselk, n), GROWTH, relative, 6) for n in (0, 1)},
}


@BOTH
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_argument(name, dtype, device):
    exact, points, scale, bound = UNARY[name]
    worst, point = max(errors(getattr(functions, name), exact, scale, points, dtype, device))
    print(name, dtype, round(worst, 2), point)
    assert worst <= bound, point


def logarithmic(dtype, moved=lambda *point: 0):
    """Doubles lose what an exponential does to its argument's error. Floats are rounded doubles."""
    if dtype is torch.float32:
        return relative
    return lambda value, *point: abs(value) * (64 + 8 * abs(mp.log(abs(value))) + moved(*point))


SHAPES = (1e-12, 0.01, 0.5, 1, 2.5, 9.9, 10, 40, 127.9, 128, 1000, 5000.5)


@BOTH
@pytest.mark.parametrize(("name", "exact"), [("gammainc", lower_gamma), ("gammaincc", upper_gamma)])
def test_incomplete_gamma(name, exact, dtype, device):
    points = [
        (a, x)
        for a in SHAPES
        for x in (*(a + z * a**0.5 for z in (-11, -3, -0.01, 0, 0.5, 5)), 1e-9, 0.99, 1, 2 * a, 80)
        if x > 0
    ]
    function = getattr(special, name)
    worst, point = max(errors(function, exact, logarithmic(dtype), points, dtype, device))
    print(name, dtype, round(worst, 2), point)
    assert worst <= 1, point


@BOTH
def test_incomplete_beta(dtype, device):
    points = []
    for a, b in itertools.product((1e-9, 0.3, 1, 7.5, 127, 128, 2000), (1e-9, 0.6, 12, 128, 1e9)):
        mean, deviation = a / (a + b), math.sqrt(a * b / (a + b + 1)) / (a + b)
        near = [mean + z * deviation for z in (-6, -0.5, 0, 2)]
        points += [(a, b, x) for x in (*near, 1e-12, 0.4, 0.9999) if 0 < x < 1 - 1e-7]
    # This is how far a rounding of (a + b) x moves the result.
    scale = logarithmic(dtype, lambda a, b, x: 2 * abs(b * x - a * (1 - x)) + 2 * min(a, b) ** 0.5)
    worst, point = max(errors(special.betainc, lower_beta, scale, points, dtype, device))
    print("betainc", dtype, round(worst, 2), point)
    assert worst <= 1, point


@BOTH
def test_beta(dtype, device):
    points = list(itertools.product((*SHAPES, 1e15, -0.25, -7.125), repeat=2))
    worst, point = max(errors(special.beta, mp.beta, logarithmic(dtype), points, dtype, device))
    print("beta", dtype, round(worst, 2), point)
    assert worst <= 1, point


def test_vast_shapes_tend_to_the_normal_distribution(device):
    z = torch.tensor([-5, -1, 0, 0.5, 3], dtype=torch.float64, device=device)
    a, normal = torch.full_like(z, 2.0**80), torch.special.ndtr(z)
    close = {"rtol": 1e-9, "atol": 0}
    torch.testing.assert_close(special.gammainc(a, a + z * 2.0**40), normal, **close)
    torch.testing.assert_close(special.betainc(a / 2, a / 2, 0.5 + z * 2.0**-41), normal, **close)


@BOTH
def test_no_arguments_give_a_share_outside_0_to_1(dtype, device):
    limits = torch.finfo(dtype)
    shapes = torch.tensor([limits.tiny, 1e-20, 0.9, 1, 127, 128, 1e20, limits.max], dtype=dtype)
    places = torch.tensor([limits.tiny, 1e-20, 0.3, 0.5, 0.7, 1 - limits.eps], dtype=dtype)
    a, b, x = torch.cartesian_prod(shapes, shapes, places).T.contiguous().to(device)
    lower, upper = special.gammainc(a, b), special.gammaincc(a, b)
    torch.testing.assert_close(lower + upper, torch.ones_like(a))
    for share in (lower, upper, special.betainc(a, b, x)):
        outside = ~((share >= 0) & (share <= 1))
        assert not outside.any(), torch.stack([a, b, x, share], 1)[outside]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("erfinv", [[1, -1, 1.5, -0.0]], [inf, -inf, nan, -0.0]),
        ("gamma", [[0, -0.0, -1, -inf, inf, 5]], [inf, -inf, nan, nan, inf, 24]),
        ("gammaln", [[0, -3, 1, 2, inf]], [inf, inf, 0, 0, inf]),
        ("digamma", [[0, -0.0, -2, inf, -inf]], [-inf, inf, nan, inf, nan]),
        ("bessel_j0", [[0]], [1]),
        ("bessel_y0", [[0, -1]], [-inf, nan]),
        ("bessel_y1", [[0, -1]], [-inf, nan]),
        ("i0", [[0, 1e300]], [1, inf]),
        ("modified_bessel_k0", [[0, -1, inf]], [inf, nan, 0]),
        ("modified_bessel_k1", [[0, -1, inf]], [inf, nan, 0]),
        ("beta", [[0, -1, -3, -2.5, inf], [1, 2, 2, 0.5, 1]], [inf, inf, 1 / 6, 0, 0]),
        ("gammainc", [[0, 0, 1, inf, 1, -1], [0, 1, 0, 1, inf, 1]], [nan, 1, 0, 0, 1, nan]),
        ("betainc", [[1, 1, 1, 0, 1], [1, 1, 1, 1, 0], [0, 1, 2, 0.5, 0.5]], [0, 1, nan, 1, 0]),
    ],
)
def test_poles_and_ends(name, arguments, expected, device):
    tensors = [torch.tensor(each, dtype=torch.float64, device=device) for each in arguments]
    got = getattr(special, name)(*tensors).tolist()
    assert got == pytest.approx(expected, rel=1e-14, abs=0, nan_ok=True)


def test_functions_pickle_by_name():
    assert pickle.loads(pickle.dumps(special.erf)) is special.erf


def test_the_reference_of_gammaincc_is_right_where_scipy_is_not():
    x = torch.linspace(0.5, 1.1, 25, dtype=torch.float64)
    exact = torch.tensor([float(mp.erfc(mp.sqrt(each))) for each in x.tolist()], dtype=x.dtype)
    reference = find_spec("special.gammaincc").reference(torch.full_like(x, 0.5), x)
    torch.testing.assert_close(reference, exact, rtol=32 * 2.0**-52, atol=0)


@pytest.mark.parametrize("order", [0, 1])
def test_the_second_kind_and_its_reference_are_right_at_subnormal_arguments(order):
    name, x = f"modified_bessel_k{order}", torch.tensor([5e-324, 1.5e-323, 1e-308], dtype=float)
    exact = torch.tensor([float(mp.besselk(order, each)) for each in x.tolist()], dtype=float)
    for function in (getattr(special, name), find_spec(f"special.{name}").reference):
        torch.testing.assert_close(function(x), exact, rtol=1e-15, atol=0)


@pytest.mark.parametrize(
    ("name", "right"), [("bessel_j1", 0.5), ("i1", 0.5), ("modified_bessel_k1", -inf)]
)
def test_a_gradient_at_zero_is_its_limit(name, right, device):
    x = torch.zeros(1, device=device, requires_grad=True)
    assert torch.autograd.grad(getattr(special, name)(x), x)[0].item() == right


def test_a_shape_that_requires_a_gradient_is_refused(device):
    with pytest.raises(RuntimeError, match="no backward"):
        special.gammainc(torch.ones(1, device=device, requires_grad=True), 2.0)


def test_the_gradient_of_gammainc_keeps_its_digits_at_vast_shapes(device):
    a = torch.tensor([3, 1001, 1e10, 1e15], dtype=torch.float64, device=device)
    x = (a + a.sqrt()).requires_grad_()
    (found,) = torch.autograd.grad(special.gammainc(a, x).sum(), x)
    points = zip(map(mp.mpf, a.tolist()), x.tolist(), strict=True)
    exact = [float(mp.exp((k - 1) * mp.log(at) - at - mp.loggamma(k))) for k, at in points]
    assert found.tolist() == pytest.approx(exact, rel=2e-8, abs=0)
