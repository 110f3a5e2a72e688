"""What the pointwise specs leave open, because PyTorch's answer differs between devices."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Sequence

import numpy
import pytest
import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance.comparison import compare
from conformance.spec import find_spec
from tuned_kernels.runtime.faults import synchronous

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tensor(numbers: Sequence[complex], dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device=DEVICE)


def every_pair(numbers: Sequence[float], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    firsts, seconds = zip(*itertools.product(numbers, repeat=2), strict=True)
    return tensor(firsts, dtype), tensor(seconds, dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32, torch.float64], ids=str)
def test_floor_division_and_remainder_agree_with_numpy(dtype: torch.dtype) -> None:
    if dtype.is_floating_point:
        real = torch.finfo(dtype)
        sizes = [0.0, 0.1, 1.0, 7.5, 1e10, real.tiny, real.max, torch.inf, torch.nan]
        numbers = [*sizes, *(-size for size in sizes)]
    else:
        numbers = [torch.iinfo(dtype).min, -7, -2, -1, 0, 1, 2, 7, torch.iinfo(dtype).max]
    a, b = every_pair(numbers, dtype)
    if not dtype.is_floating_point:
        a, b = a[b != 0], b[b != 0]
    with numpy.errstate(all="ignore"):
        quotient, left = map(torch.from_numpy, numpy.divmod(a.cpu().numpy(), b.cpu().numpy()))
    compare(kernels.div(a, b, rounding_mode="floor"), quotient)
    compare(kernels.remainder(a, b) + 0, left + 0)  # NumPy gives a zero the divisor's sign.


@pytest.mark.parametrize("name", ["sinh", "cosh"])
def test_hyperbolic_functions_and_their_references_do_not_overflow_early(name: str) -> None:
    x = tensor([710.0] * 64, torch.float64)
    for result in (getattr(kernels, name)(x), find_spec(name).reference(x)):
        assert result.tolist() == pytest.approx([math.cosh(710)] * 64, rel=1e-15)


def test_a_0d_scale_on_the_cpu_is_not_rounded_to_half() -> None:
    scale = torch.tensor(2.0**17)
    assert kernels.mul(tensor([2**-10], torch.float16), scale).tolist() == [128]
    assert kernels.div(tensor([128], torch.float16), scale).tolist() == [2**-10]


def test_the_lowest_integer_over_minus_one_wraps() -> None:
    a, b = tensor([-7, -(2**31)], torch.int32), tensor([2, -1], torch.int32)
    assert kernels.div(a, b, rounding_mode="trunc").tolist() == [-3, -(2**31)]


def test_zeros_written_over_the_divisors_are_no_division_by_zero() -> None:
    for step in (1, 2):
        a, b = tensor([6] * 70, torch.int32)[::step], tensor([3] * 70, torch.int32)[::step]
        assert not kernels.remainder(a, b, out=b).any()


def test_a_number_that_wraps_to_zero_is_no_divisor() -> None:
    with pytest.raises(ZeroDivisionError, match="other"), synchronous():
        kernels.div(tensor([5], torch.int8), 256, rounding_mode="trunc")
    assert not kernels.remainder(tensor([], torch.int8), 0).numel()


@pytest.mark.parametrize(
    "convert",
    [
        lambda z: kernels.cast(z, torch.float32),
        lambda z: kernels.copy_(z.real.clone(), z),
        lambda z: kernels.fill_(z.real.clone(), z[0]),
        lambda z: kernels.slice_scatter(z.real, z),
        lambda z: kernels.sum(z, dtype=torch.float32),
        lambda z: kernels.cumsum(z, 0, out=z.real.clone()),
        lambda z: kernels.softmax(z, 0, dtype=torch.float32),
    ],
)
def test_each_call_that_drops_an_imaginary_part_warns(convert) -> None:
    for _ in range(3):
        with pytest.warns(UserWarning, match="^Casting complex values to real discards"):
            convert(tensor([1 + 2j, 3j], torch.complex64))


@pytest.mark.filterwarnings("error:Casting complex")
def test_a_bool_and_a_real_gradient_drop_nothing() -> None:
    x, z = tensor([1.0, 2.0], torch.float32).requires_grad_(), tensor([1 + 2j, 3j], torch.complex64)
    assert kernels.cast(z, torch.bool).all()
    assert torch.autograd.grad(kernels.mul(x, z), x, z)[0].tolist() == [5, 9]


def test_a_number_is_rounded_to_half_for_a_comparison_and_not_for_arithmetic() -> None:
    x = tensor([0.1], torch.float16)
    assert kernels.eq(x, 0.1).item()
    assert kernels.mul(x, 100_000.0).item() == 10_000


def test_functions_of_integers_follow_the_default_dtype() -> None:
    x = tensor([4])
    assert kernels.sqrt(x).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert kernels.sqrt(x).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_complex_division_and_magnitude_do_not_overflow_early() -> None:
    z = tensor([3e30 + 4e30j, 4e-30 + 3e-30j])
    torch.testing.assert_close(kernels.div(z, z), torch.ones_like(z))
    torch.testing.assert_close(kernels.abs(z), tensor([5e30, 5e-30]), atol=0, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_halves_make_a_complex32() -> None:
    z = kernels.complex(tensor([1.5], torch.float16), tensor([-2], torch.float16))
    assert (z.dtype, torch.view_as_real(z).tolist()) == (torch.complex32, [[1.5, -2]])


@pytest.mark.parametrize("name", ["silu", "leaky_relu", "elu"])
def test_inplace(name: str) -> None:
    x = tensor([-1.0, 2.0])
    expected = getattr(torch.nn.functional, name)(x)
    assert getattr(kernels, name)(x, inplace=True) is x
    torch.testing.assert_close(x, expected)
    with pytest.raises(TypeError, match=f"^{name}: .* not both"):
        getattr(kernels, name)(x, inplace=True, out=x)


def test_declared_functions_pickle_by_name() -> None:
    assert pickle.loads(pickle.dumps(kernels.sin)) is kernels.sin


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_angle_of_a_transposed_tensor_has_pytorchs_strides(device, dtype):
    x = torch.ones(3, 5, dtype=dtype, device=device).T
    assert kernels.angle(x).stride() == torch.angle(x).stride()


def test_numpy_s_integers_count_as_python_s() -> None:
    assert kernels.round(tensor([14.0]), decimals=numpy.int64(-1)).item() == 10
    with pytest.raises(RuntimeError, match="negative integer exponent -1"):
        kernels.pow(tensor([2, 3]), numpy.int64(-1))
