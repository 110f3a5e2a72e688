"""What the specs of the statistics cannot draw: extremes, warnings and symmetry."""

from __future__ import annotations

from collections import Counter

import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.introspection import capture


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [0, 1, 254, 255, 256, 4095, 5000])
def test_every_search_follows_a_real_sorter(length: int, device: torch.device) -> None:
    sequences = torch.randint(-99, 99, (2, length), device=device)
    sought = torch.randint(-110, 110, (2, 8200), device=device)
    options = {"sorter": sequences.argsort(), "right": length % 2 == 0}
    expected = torch.searchsorted(sequences.sort().values, sought, right=length % 2 == 0)
    call = capture(kernels.searchsorted, sequences, sought, **options)
    for choice in call.choices():
        assert torch.equal(call.plan(choice).run(call.operands, call.options, None), expected)


@pytest.mark.parametrize("bins", [1, 7, 1000])
def test_histc_bins_the_widest_integers_exactly(bins: int, device: torch.device) -> None:
    low, width = -(2**63), 2**64 - 1
    edges = [low + -(-width * n // bins) for n in range(1, bins)]
    numbers = [low, low + width, *edges, *(edge - 1 for edge in edges)]
    counts = Counter(min((each - low) * bins // width, bins - 1) for each in numbers)
    got = kernels.histc(torch.tensor(numbers, device=device), bins)
    assert got.tolist() == [counts[n] for n in range(bins)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histc_takes_a_range_whose_width_overflows(
    dtype: torch.dtype, device: torch.device
) -> None:
    input = (
        torch.tensor([-1, -0.6, 0.1, 0.2, 1], dtype=dtype, device=device) * torch.finfo(dtype).max
    )
    assert kernels.histc(input, 4).tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("value", [0.0, 1e20, -(2.0**80)])
def test_histc_puts_a_constant_in_the_middle(value: float, device: torch.device) -> None:
    assert kernels.histc(torch.full((6,), value, device=device), 3).tolist() == [0, 6, 0]


def test_histc_counts_past_what_its_dtype_can_add_up(device: torch.device) -> None:
    ones = torch.ones(4096, dtype=torch.bfloat16, device=device)
    assert kernels.histc(ones, 2, 0, 1).tolist() == [0, 4096]


def test_unique_slices_with_nan_are_last_and_all_distinct(device: torch.device) -> None:
    nan = torch.nan
    rows = torch.tensor([[nan, 1], [0, 1], [nan, 0], [-0.0, 1], [nan, 1], [5, nan]], device=device)
    got, inverse, counts = kernels.unique(rows, return_inverse=True, return_counts=True, dim=0)
    torch.testing.assert_close(got, rows[[1, 5, 2, 0, 4]], equal_nan=True)
    assert inverse.tolist() == [3, 0, 2, 0, 4, 1]
    assert counts.tolist() == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("count", [700, 4096, 4097])
def test_unique_runs_may_span_a_blocks_rounds(count: int, device: torch.device) -> None:
    roots = torch.arange(count, device=device).flip(0).sqrt().floor().clamp(max=20)
    got, expected = (each.unique(roots, True, True, True) for each in (kernels, torch))
    assert all(map(torch.equal, got, expected))


def test_unique_integers_are_sorted_without_their_places(device: torch.device) -> None:
    numbers = (torch.arange(20_000, device=device) % 997 - 500) ** 3
    got, expected = (each.unique(numbers.int(), return_counts=True) for each in (kernels, torch))
    assert all(map(torch.equal, got, expected))


def test_unique_columns_are_contiguous(device: torch.device) -> None:
    got = kernels.unique(torch.tensor([[3, 1, 3, 2], [4, 5, 4, 6]], device=device), dim=1)
    assert got.view(-1).tolist() == [1, 2, 3, 5, 6, 4]


def test_unique_of_no_slices(device: torch.device) -> None:
    got = kernels.unique(torch.empty(0, 3, device=device), True, True, True, dim=0)
    assert [tuple(each.shape) for each in got] == [(0, 3), (0,), (0,)]


def test_unique_orders_wide_unsigned_numbers(device: torch.device) -> None:
    numbers = torch.tensor([[2**63], [1], [2**63 + 1], [1]], dtype=torch.uint64, device=device)
    for dim in (None, 0):
        assert kernels.unique(numbers, dim=dim).flatten().tolist() == [1, 2**63, 2**63 + 1]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(3, 20_001), (70, 1500)], ids=str)
def test_every_covariance_is_symmetric_and_ignores_a_large_mean(
    shape: tuple[int, int], transposed: bool, device: torch.device
) -> None:
    spread = torch.randint(0, 6, shape, device=device).float()
    spread = spread.T.contiguous().T if transposed else spread
    call = capture(kernels.cov, spread + 16_000_000)
    for choice in call.choices():
        got = call.plan(choice).run(call.operands, call.options, None)
        assert torch.equal(got, got.T)
        torch.testing.assert_close(got, spread.double().cov().float(), rtol=0, atol=1e-5)


def test_corrcoef_of_related_and_constant_rows(device: torch.device) -> None:
    row = torch.randn(500, device=device)
    got = kernels.corrcoef(torch.stack([row, -2 * row, torch.full_like(row, 0.1)]))
    assert got[:2, :2].tolist() == [[1, -1], [-1, 1]]
    assert got[2].isnan().all()


def test_cov_warns_when_no_freedom_is_left(device: torch.device) -> None:
    input = torch.tensor([1.0, 2.0], device=device)
    for options in ({"correction": 2}, {"fweights": torch.tensor([0, 1], device=device)}):
        with pytest.warns(UserWarning, match="cov: .* no degrees of freedom") as caught:
            assert not kernels.cov(input, **options).isfinite()
        assert caught[-1].filename == __file__


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the emulator would take an hour")
def test_covariance_of_more_than_2_to_the_31_observations() -> None:
    """A reference in double precision would not fit in memory, so the answer is known instead."""
    count, ones = 2**31 + 4096, 1024
    input = torch.zeros(2, count, dtype=torch.int8, device="cuda")
    input[0, -ones:], input[1, -ones:] = 1, -2
    shape = torch.tensor([[1.0, -2], [-2, 4]], device="cuda")
    variance = ones * (1 - ones / count) / (count - 1)
    torch.testing.assert_close(kernels.cov(input), variance * shape, rtol=1e-5, atol=0)
    torch.testing.assert_close(kernels.corrcoef(input), shape.sign())


def test_the_covariance_of_no_variables_is_empty(device):
    assert kernels.cov(torch.empty(0, 3, device=device)).shape == (0, 0)
