"""The complex square root, exponential, logarithm and power, where the specs leave them open."""

import cmath
import itertools

import mpmath as mp
import numpy
import pytest
import torch
from against_mpmath import inf, nan

import tuned_kernels as kernels

NAMES = pytest.mark.parametrize("name", ["sqrt", "exp", "log"])


@NAMES
def test_zeros_infinities_and_nans_are_those_of_c(name, device):
    parts = (0.0, -0.0, 2.0, -2.0, inf, -inf, nan)
    z = numpy.array([complex(*each) for each in itertools.product(parts, parts)])
    with numpy.errstate(all="ignore"):
        right = getattr(numpy, name)(z)
    got = getattr(kernels, name)(torch.from_numpy(z).to(device)).numpy(force=True)
    # C leaves some signs open beside a NaN or an infinite phase.
    is_signed = ~numpy.isnan(z) & (numpy.isfinite(z.imag) | (name != "exp"))
    for own, wanted in ((got.real, right.real), (got.imag, right.imag)):
        numpy.testing.assert_allclose(abs(own), abs(wanted), rtol=1e-15)
        agrees = (numpy.signbit(own) == numpy.signbit(wanted)) | numpy.isnan(wanted)
        assert agrees[is_signed].all()


@NAMES
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=["c64", "c128"])
def test_no_step_leaves_the_range(name, dtype, device):
    limits = torch.finfo(dtype)
    sizes = (3 * limits.tiny * limits.eps, limits.tiny, 1e-5, 0.6, 0.8, 1, limits.max)
    points = [complex(sign * x, y) for sign in (1, -1) for x in sizes for y in sizes]
    if name == "exp":
        points = [each for each in points if each.real < 2]
        points.append(complex(cmath.log(limits.max).real + 0.3, 0.8))
    z = torch.tensor(points, dtype=dtype, device=device)
    with mp.workdps(40):
        for point, got in zip(z.tolist(), getattr(kernels, name)(z).tolist(), strict=True):
            right = getattr(mp, name)(mp.mpc(point))
            assert abs(got - right) <= 4 * limits.eps * max(abs(right), limits.tiny), point


def test_powers_that_have_exact_values(device):
    cases = [
        (1j, 2, -1),
        (1 + 1j, -2, -0.5j),
        (-4, 0.5, 2j),
        (0, 0, 1),
        (nan, 0, 1),
        (0, 1 + 1j, 0),
    ]
    base, exponent, right = torch.tensor(cases, dtype=torch.complex64, device=device).T.contiguous()
    assert kernels.pow(base, exponent).equal(right)
    assert kernels.pow(base, 2)[0] == -1
