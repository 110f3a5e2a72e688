"""Answers that fit, though a step on the way to them may not, against mpmath."""

import math

import mpmath
import pytest
import torch

import tuned_kernels as kernels

# Each is an op, its meaning, and from the dtype's largest number M, operands and a gradient.
CASES = {
    "square": (lambda x: x * x, lambda M: ([M], 0.25)),
    "exp": (mpmath.exp, lambda M: ([math.log(M) + 5], 1e-3)),
    "exp2": (lambda x: 2**x, lambda M: ([-1.5 * math.log2(M)], M)),
    "cosh": (mpmath.cosh, lambda M: ([-math.log(M) - 5], 1e-3)),
    "atan": (mpmath.atan, lambda M: ([M**0.6], M**0.5)),
    "div": (lambda a, b: a / b, lambda M: ([1, M**-0.6], M**-0.5)),
    "pow": (mpmath.power, lambda M: ([0.1 / M, 2.0**-10], 1)),
    "atan2": (mpmath.atan2, lambda M: ([M, M], M)),
    "mul_add": (lambda a, b, c: a * b + c, lambda M: ([M, 1.5, -M], 0.5)),
    "add_mul": (lambda a, b, c: (a + b) * c, lambda M: ([M, M, 0.25], 0.25)),
    "silu_mul": (lambda a, b: a * b / (1 + mpmath.exp(-a)), lambda M: ([-20, M], 1000)),
}
COMPLEX_CASES = {
    "mul": (lambda a, b: a * b, lambda M: [(M, M * 0.4), (1.05, 0.4)]),
    "div": (lambda a, b: a / b, lambda M: [(M, M), (M, M)]),
    "reciprocal": (lambda a: 1 / a, lambda M: [(M * 0.55, M * 0.5)]),
}
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.fixture(autouse=True)
def _enough_digits():
    with mpmath.workdps(60):
        yield


def assert_near(got, exact):
    limits = torch.finfo(got.dtype)
    if not got.is_complex() and abs(exact) > limits.max:
        assert got.item() == math.copysign(math.inf, exact)
    else:
        assert abs(got.item() - exact) <= 32 * limits.eps * (abs(exact) + limits.tiny)


@both_dtypes
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype, device):
    meaning, case = CASES[name]
    numbers, incoming = case(torch.finfo(dtype).max)
    *operands, grad = torch.tensor([*numbers, incoming], dtype=dtype, device=device)[:, None]
    operands = [each.clone().requires_grad_() for each in operands]
    exact = [mpmath.mpf(each.item()) for each in operands]
    result = getattr(kernels, name)(*operands)
    assert_near(result, meaning(*exact))
    with mpmath.workdps(700):
        for place, found in enumerate(torch.autograd.grad(result, operands, grad)):
            step = exact[place] * mpmath.mpf(10) ** -30
            moved = [each + step * (n == place) for n, each in enumerate(exact)]
            assert_near(found, grad.item() * (meaning(*moved) - meaning(*exact)) / step)


@both_dtypes
def test_complex_arithmetic(dtype, device):
    def tensor(parts):
        return torch.tensor([complex(*parts)], dtype=dtype.to_complex(), device=device)

    largest = torch.finfo(dtype).max
    for name, (meaning, case) in COMPLEX_CASES.items():
        operands = list(map(tensor, case(largest)))
        exact = meaning(*(mpmath.mpc(each.item()) for each in operands))
        assert_near(getattr(kernels, name)(*operands), exact)
    z = tensor((largest, largest)).requires_grad_()
    assert_near(torch.autograd.grad(kernels.abs(z), z)[0], (1 + 1j) * 0.5**0.5)


@both_dtypes
def test_scaled_sums_softplus_and_rounding(dtype, device):
    x = torch.tensor([torch.finfo(dtype).max], dtype=dtype, device=device)
    assert kernels.add(-x, x, alpha=2) == x == kernels.sub(-x, x, alpha=-2)
    assert kernels.softplus(x, threshold=math.inf) == x == kernels.round(x, decimals=400)
    assert kernels.round(x, decimals=-400) == 0


def test_a_float16_gradient_is_summed_over_a_broadcast_before_it_is_rounded(device):
    x = torch.tensor([300, -299], dtype=torch.float16, device=device)
    weight = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    assert torch.autograd.grad(kernels.mul(x, weight), weight, torch.full_like(x, 300))[0] == 300
