"""Casts and unary functions on every 8-bit and 16-bit pattern. `-rP` shows the worst errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import pytest
import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance.bounds import Answer, Inputs
from conformance.comparison import compare
from conformance.spec import find_spec
from conformance.specs.common import EVERY_DTYPE
from conformance.specs.elementwise.unary import ELEMENTARY
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.planning.introspection import capture

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = (torch.float16, torch.bfloat16)
# Half an ulp is the final rounding. The rest is what computing in float32 may add.
WORST_ULPS = 0.52

EXACT = ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "isnan", "isinf", "logical_not")
ROUNDED = (
    *ELEMENTARY,
    *("cbrt", "square", "reciprocal", "angle", "relu", "sigmoid", "silu", "leaky_relu", "elu"),
    "softplus",
)


def every_pattern(dtype: torch.dtype) -> Tensor:
    if dtype is torch.bool:
        return torch.tensor([False, True])
    carrier = torch.uint8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(256**dtype.itemsize).to(carrier).view(dtype)


def run_all(functions: Iterable[Callable[[Tensor], Tensor]], x: Tensor) -> list[Tensor]:
    """Each function's result, with their kernels built in one batch."""
    functions, x = list(functions), x.to(DEVICE)
    calls = [capture(function, x) for function in functions]
    calls[0].backend.build(kernel for call in calls for kernel in call.plan(call.choose()).kernels)
    return [function(x).cpu() for function in functions]


# PyTorch's own formulas cancel in the lower tail, even in double precision.
def gelu(x: Tensor) -> Tensor:
    return x * torch.special.erfc(-x * 0.5**0.5) / 2


def tanh_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))


@pytest.mark.parametrize("dtype", HALVES, ids=dtypes.name)
def test_functions_are_all_but_correctly_rounded(dtype: torch.dtype) -> None:
    pairs = {name: (getattr(kernels, name), find_spec(name).reference) for name in ROUNDED}
    pairs["gelu"] = kernels.gelu, gelu
    pairs["gelu, tanh"] = partial(kernels.gelu, approximate="tanh"), tanh_gelu
    x = every_pattern(dtype)
    results = run_all((ours for ours, _ in pairs.values()), x)
    for (name, (_, reference)), got in zip(pairs.items(), results, strict=True):
        exact = reference(x.double())
        ulp = Answer(exact, dtype, Inputs(reference, (x,), {}), 0).ulp
        errors = (got.double() - exact).abs() / ulp
        print(f"{name}: {errors[got.isfinite()].max():.4f} ulp")
        compare(got, exact, WORST_ULPS * ulp, name=name, rule=f"{WORST_ULPS} ulp")


def test_float32_gelu_keeps_its_relative_accuracy() -> None:
    """The exponential magnifies the rounding of its argument, x² / 2."""
    x = torch.linspace(-12, 8, 50_001)
    exact, eps = gelu(x.double()), torch.finfo(x.dtype).eps
    allowed = (4 + x.clamp(max=0) ** 2) * eps * exact.abs()
    compare(kernels.gelu(x.to(DEVICE)).cpu(), exact, allowed, name="gelu", rule="relative")


@pytest.mark.parametrize("dtype", HALVES, ids=dtypes.name)
def test_exact_functions_give_pytorchs_bits(dtype: torch.dtype) -> None:
    x = every_pattern(dtype)
    results = run_all((getattr(kernels, name) for name in EXACT), x)
    for name, got in zip(EXACT, results, strict=True):
        compare(got, getattr(torch, name)(x), name=name)


def expected_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's cast, with the saturation that it has from 2.13 on."""
    if dtype is torch.float8_e4m3fn:
        x = x.float().clamp(-448, 448)
    return x.to(dtype)


@pytest.mark.parametrize(
    "source", [dtype for dtype in EVERY_DTYPE if dtype.itemsize <= 2], ids=dtypes.name
)
def test_casts_of_every_pattern(source: torch.dtype) -> None:
    x = every_pattern(source)
    results = run_all((partial(kernels.cast, dtype=dtype) for dtype in EVERY_DTYPE), x)
    for dtype, got in zip(EVERY_DTYPE, results, strict=True):
        expected = expected_cast(x, dtype)
        if source.is_floating_point and dtype in (*dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED):
            limits, whole = torch.iinfo(dtype), x.double().trunc()
            lowest = -limits.max if dtype is torch.uint8 else limits.min
            is_defined = (whole >= lowest) & (whole < float(limits.max + 1))
            got, expected = got[is_defined], expected[is_defined]
        compare(got, expected, name=f"casts to {dtypes.name(dtype)}")


@pytest.mark.parametrize("dtype", [*HALVES, *dtypes.FLOAT8], ids=dtypes.name)
@pytest.mark.parametrize("source", [torch.float32, torch.float64], ids=dtypes.name)
def test_casts_at_and_around_every_tie(source: torch.dtype, dtype: torch.dtype) -> None:
    numbers = every_pattern(dtype).double()
    steps = numbers[numbers.isfinite() & ~numbers.signbit()]
    steps = torch.cat([steps, 2 * steps[-1:] - steps[-2:-1]])  # The first that overflows.
    ties = ((steps[:-1] + steps[1:]) / 2).to(source)
    x = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    x = torch.cat([x, -x])
    compare(kernels.cast(x.to(DEVICE), dtype).cpu(), expected_cast(x, dtype))


def test_a_cast_to_the_same_dtype_keeps_the_payload_of_a_nan() -> None:
    x = every_pattern(torch.float16).to(DEVICE)
    assert torch.equal(kernels.cast(x, torch.float16).view(torch.int16), x.view(torch.int16))
