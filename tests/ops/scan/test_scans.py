"""What the scans' specs seldom draw: every configuration on awkward geometry, and in place."""

from __future__ import annotations

import pytest
import torch
from torch import Tensor
from variants import default_kernels

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.introspection import capture


def counts(device: torch.device, *shape: int) -> Tensor:
    """Floats whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-9, 10, shape, generator=generator).float().to(device)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        *(((130_003,), 0), ((3, 23_001), 1), ((70, 9), 1), ((37, 255), 1), ((300, 3), 1)),
        *(((8500, 4), 0), ((9001, 3), 0), ((1100, 36), 0), ((2, 601, 35), 1), ((3, 2052), 0)),
    ],
    ids=str,
)
def test_every_configuration_in_place(
    shape: tuple[int, ...], dim: int, device: torch.device
) -> None:
    input = counts(device, *shape)
    work = input.clone()
    call = capture(kernels.cumsum, work, dim, out=work)
    for choice in call.choices():
        call.plan(choice).run((work.copy_(input),), call.options, work)
        assert torch.equal(work, input.cumsum(dim)), choice


@pytest.mark.parametrize("input_offset", range(4))
@pytest.mark.parametrize("out_offset", range(4))
def test_any_alignment_at_the_edge_of_a_tile(
    input_offset: int, out_offset: int, device: torch.device
) -> None:
    for length in (8, 1152, 9216):
        input = counts(device, length + 3)[input_offset:][:length]
        memory = torch.full((length + 8,), 0.5, device=device)
        expected = memory.clone()
        expected[out_offset:][:length] = input.cumsum(0) - input
        kernels.exclusive_cumsum(input, 0, out=memory[out_offset:][:length])
        assert torch.equal(memory, expected)


@pytest.mark.parametrize("columns", [1, 8])
def test_a_long_sum_of_like_terms_does_not_drift(columns: int, device: torch.device) -> None:
    """Added one by one in float32, these are off by thousands of ulps."""
    length = (2**25 if device.type == "cuda" else 2**19) // columns
    input = torch.full((length, columns), 0.1, device=device)
    got, exact = kernels.cumsum(input, 0), input.double().cumsum(0)
    assert ((got - exact).abs() <= 24 * 2**-23 * exact).all()
    assert torch.equal(got, kernels.cumsum(input, 0))


def test_half_types_accumulate_in_float32(device: torch.device) -> None:
    assert kernels.cumsum(torch.ones(4096, dtype=torch.float16, device=device), 0)[-1] == 4096


def test_an_exclusive_sum_is_untouched_by_its_own_element(device: torch.device) -> None:
    input = torch.tensor([1, 1e30, torch.inf], device=device)
    assert torch.equal(kernels.exclusive_cumsum(input, 0).cpu(), torch.tensor([0, 1, 1e30]))


def test_out_gives_the_dtype(device: torch.device) -> None:
    input, out = torch.full((3,), 1.75, device=device), torch.empty(3, device=device).int()
    assert kernels.cumsum(input, 0, out=out).tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="cumsum: out is int32, and must be float32"):
        kernels.cumsum(input, 0, dtype=torch.float32, out=out)


def test_successive_lengths_share_a_kernel(device: torch.device) -> None:
    memory = torch.empty(8, 1000, device=device)
    calls = ((kernels.cumsum, memory[:, :n], dim) for n in range(1, 1000, 7) for dim in (0, 1))
    assert len(default_kernels(calls)) <= 3
