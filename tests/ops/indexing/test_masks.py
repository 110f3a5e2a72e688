"""What the specs of `nonzero`, `masked_select` and `bincount` cannot say, or reach only by luck."""

from __future__ import annotations

from collections.abc import Iterator

import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.plan import Plan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


@pytest.fixture
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(before)


@pytest.mark.parametrize("length", [8191, 8192, 8193, 3 * 8192 + 5])
@pytest.mark.parametrize("density", [0.0, 0.001, 0.5, 1.0])
def test_masks_on_both_sides_of_a_tile(length: int, density: float) -> None:
    values = torch.randn(length, device=DEVICE)
    mask = torch.rand(length, device=DEVICE) < density
    assert torch.equal(kernels.masked_select(values, mask), values[mask])
    assert torch.equal(kernels.nonzero(mask), mask.nonzero())


def test_a_new_count_needs_no_new_plan(monkeypatch: pytest.MonkeyPatch) -> None:
    places = torch.arange(60, device=DEVICE).view(6, 10)
    kernels.nonzero(places < 1)
    kernels.masked_select(places, places < 1)
    monkeypatch.setattr(Plan, "__init__", lambda *_: pytest.fail("it planned again"))
    for count in (2, 17, 60):
        mask = places < count
        assert torch.equal(kernels.nonzero(mask), mask.nonzero())
        assert torch.equal(kernels.masked_select(places, mask), places[mask])


def test_any_byte_but_zero_is_true() -> None:
    raw = torch.tensor([0, 1, 2, 128, 0, 255], dtype=torch.uint8, device=DEVICE)
    assert kernels.masked_select(raw, raw.view(torch.bool)).tolist() == [1, 2, 128, 255]


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64, torch.complex128])
def test_negative_zero_is_zero_and_nan_is_not(dtype: torch.dtype) -> None:
    numbers = torch.tensor([[-0.0, -0.0], [torch.nan, 0.0], [0.0, -0.0], [0.0, 2.0**-24]])
    input = torch.view_as_complex(numbers) if dtype.is_complex else numbers
    assert kernels.nonzero(input.to(DEVICE, dtype))[:, 0].tolist() == [1, 3]


@pytest.mark.parametrize("input", [0.0, 3.0, [0.0, 3.0], []])
def test_as_tuple_of_a_number_or_a_vector(input: float | list[float]) -> None:
    tensor = torch.tensor(input, device=DEVICE, requires_grad=True)
    (got,), (expected,) = kernels.nonzero(tensor, as_tuple=True), tensor.nonzero(as_tuple=True)
    assert torch.equal(got, expected)
    assert kernels.nonzero(tensor).shape == tensor.nonzero().shape


def test_as_tuple_takes_no_out() -> None:
    input = torch.ones(3, dtype=torch.int64, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"^nonzero: out "):
        kernels.nonzero(input, out=input.new_empty(0), as_tuple=True)  # type: ignore[call-overload]


def test_masked_select_is_not_silently_detached() -> None:
    input = torch.tensor([1.0, -1.0, 2.0], device=DEVICE, requires_grad=True)
    kernels.masked_select(input, input > 0).sum().backward()
    assert input.grad.tolist() == [1, 0, 1]


def test_bincount_across_the_last_surveyed_bin() -> None:
    input = torch.randint(8188, 8197, (20_000,), device=DEVICE)
    assert torch.equal(kernels.bincount(input), input.bincount())


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("bins", [7, 3000])
def test_deterministic_bincount_with_one_crowded_bin(bins: int) -> None:
    input = torch.where(torch.rand(9000) < 0.6, 3, torch.randint(0, bins, (9000,)))
    weights = torch.randint(-50, 50, (9000,)).float()
    got = kernels.bincount(input.to(DEVICE), weights.to(DEVICE))
    assert torch.equal(got.cpu(), input.bincount(weights))


@pytest.mark.parametrize("bin", [0, 20_000])
def test_float32_weights_are_added_in_float64(bin: int) -> None:
    weights = torch.tensor([2.0**24, *[1.0] * 1000], device=DEVICE)
    input = torch.full_like(weights, bin, dtype=torch.int64)
    sums = kernels.bincount(input, weights)
    assert (sums.dtype, sums[bin].item()) == (torch.float32, 2**24 + 1000)


def test_bincount_names_a_minlength_of_the_wrong_type() -> None:
    with pytest.raises(TypeError, match=r"^bincount: minlength .* float"):
        kernels.bincount(torch.ones(3, dtype=torch.int64), minlength=2.0)  # type: ignore[arg-type]


def test_minlength_may_be_a_0d_tensor_but_not_a_bool() -> None:
    labels = torch.tensor([0])
    assert kernels.bincount(labels, minlength=torch.tensor(2)).tolist() == [1, 0]
    with pytest.raises(TypeError, match="minlength"):
        kernels.bincount(labels, minlength=True)
