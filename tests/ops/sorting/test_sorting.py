"""The order ops at each variant's thresholds, and the promises that go beyond PyTorch's."""

from __future__ import annotations

import math

import pytest
import torch
from torch import Tensor
from variants import default_kernels, under_every_variant

import tuned_kernels as kernels
from conformance.engine.guarded_memory import unfilled
from conformance.recipes import Recipe
from conformance.values import normal
from tuned_kernels.runtime.planning.introspection import capture

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Only a GPU runs tiles at the same time, and it needs many of them to make one wait for another.
LONG = 1_000_003 if DEVICE.type == "cuda" else 12_289
# Around the reach of a team, the radix sort, selection, a tile and the network.
WIDTHS = (1, 127, 128, 513, 4096, 6145, 8192, 8193, LONG)


def awkward_rows(width: int) -> Tensor:
    """Distinct, ascending, all equal, zeros of both signs among ties, and NaNs of both signs."""
    rows = torch.randn(5, width, generator=torch.Generator().manual_seed(width))
    rows[1], rows[2], rows[3] = torch.arange(width), 7, rows[3].round()
    rows[4, 1::5], rows[4, 2::7], rows[4, 3::11] = -math.nan, math.nan, math.inf
    return rows


def assert_picks(got: tuple[Tensor, Tensor], input: Tensor, indices: Tensor) -> None:
    """The very bits at those indices, a zero's sign and a NaN's included."""
    assert torch.equal(got[1].cpu(), indices)
    assert torch.equal(got[0].cpu().view(torch.int32), input.gather(-1, indices).view(torch.int32))


@pytest.mark.parametrize("width", WIDTHS)
def test_sort_is_stable_and_keeps_every_bit(width: int) -> None:
    input, descending = awkward_rows(width), width % 2 == 0
    for got in under_every_variant(kernels.sort, input.to(DEVICE), descending=descending):
        assert_picks(got, input, input.argsort(descending=descending, stable=True))


@pytest.mark.parametrize(
    ("width", "k"),
    [(1, 1), (127, 5), (128, 32), (513, 8), (513, 513), (4097, 33), (4097, 2049), (LONG, 9000)],
)
def test_topk_is_the_start_of_a_stable_sort(width: int, k: int) -> None:
    input, largest = awkward_rows(width), k != 33
    for got in under_every_variant(kernels.topk, input.to(DEVICE), k, largest=largest):
        assert_picks(got, input, input.argsort(descending=largest, stable=True)[:, :k])


@pytest.mark.parametrize("width", [2, 128, 4097, LONG])
def test_median_gives_the_first_occurrence(width: int) -> None:
    input = awkward_rows(width)
    holds_it = input.isclose(input.median(1, keepdim=True).values, 0, 0, equal_nan=True)
    for got in under_every_variant(kernels.median, input.to(DEVICE), 1, True):
        assert_picks(got, input, holds_it.byte().argmax(1, keepdim=True))


@pytest.mark.parametrize("width", [128, 513, LONG])
def test_mode_gives_the_last_occurrence(width: int) -> None:
    input = awkward_rows(width)
    without_nan = input.where(~input.isnan(), torch.arange(1e2, 1e2 + width))
    holds_it = input == without_nan.mode(keepdim=True).values
    for got in under_every_variant(kernels.mode, input.to(DEVICE), 1, True):
        assert_picks(got, input, (holds_it * torch.arange(width)).argmax(1, keepdim=True))


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.parametrize("width", [131, 4097])
def test_quantile_interpolates_as_pytorch_does(width: int, interpolation: str) -> None:
    input, q = awkward_rows(width), torch.tensor([0, 0.1, 0.25, 0.75, 1])
    expected = input.quantile(q, 1, interpolation=interpolation)
    results = under_every_variant(
        kernels.quantile, input.to(DEVICE), q.to(DEVICE), 1, interpolation=interpolation
    )
    for got in results:
        torch.testing.assert_close(got.cpu(), expected, rtol=3e-7, atol=1e-9, equal_nan=True)


@pytest.mark.gpu
def test_quantile_of_more_elements_than_pytorch_takes() -> None:
    count = 2**25 + 1
    input = (torch.randperm(count, device="cuda") - count // 2).float()
    assert kernels.quantile(input, 0.5 + 3 / 2**25).item() == 3


@pytest.mark.gpu
def test_one_row_of_more_than_2_to_the_31_elements() -> None:
    input = torch.ones(2**31 + 9, dtype=torch.int8, device="cuda")
    input[-2], input[5], input[6 : 2**30] = 3, 2, 0
    assert kernels.topk(input, 3).indices.tolist() == [2**31 + 7, 5, 0]
    assert [each.item() for each in kernels.median(input, 0)] == [1, 0]


@pytest.mark.parametrize("width", [40, LONG])
def test_sort_writes_only_the_elements_of_a_strided_out(width: int) -> None:
    input = awkward_rows(width)[3:]
    wide = torch.zeros(2, 2 * width, device=DEVICE)
    out = wide[:, ::2], torch.empty(width, 2, dtype=torch.int64, device=DEVICE).T
    got = kernels.sort(input.to(DEVICE), out=out)
    assert (got.values.data_ptr(), got.indices.data_ptr()) == tuple(t.data_ptr() for t in out)
    assert_picks((out[0].contiguous(), out[1]), input, input.argsort(stable=True))
    assert not wide[:, 1::2].any()


@pytest.mark.parametrize(("name", "args"), [("topk", (2,)), ("median", (1,)), ("mode", (0,))])
def test_a_pair_of_outs_is_resized_and_checked(name: str, args: tuple[int]) -> None:
    input, op = awkward_rows(9)[:2].to(DEVICE), getattr(kernels, name)
    out = input.new_empty(0), input.new_empty(0, dtype=torch.int64)
    op(input, *args, out=out)
    assert all(map(torch.equal, out, getattr(torch, name)(input, *args)))
    with pytest.raises(RuntimeError, match=rf"^{name}: out\[1\] is float32, and must be int64"):
        op(input, *args, out=(out[0], out[0].clone()))


def test_the_median_of_nothing_is_nan() -> None:
    assert kernels.median(torch.empty(0, 3, device=DEVICE)).isnan()


def test_a_thousand_lengths_need_few_kernels() -> None:
    calls = {kernels.sort: (), kernels.topk: (8,), kernels.median: (1,), kernels.mode: ()}
    for op, args in calls.items():
        widths = range(8, 1008, 7)
        assert len(default_kernels((op, torch.empty(64, n), *args) for n in widths)) <= 10


def test_a_median_along_a_dimension_and_of_all_take_turns(device):
    """Each form is called until its plan is the one that is tried first."""
    input = torch.arange(12.0, device=device).view(3, 4)
    for _ in range(2):
        assert [kernels.median(input).item() for _ in range(3)] == [5] * 3
        assert [kernels.median(input, 1).values.tolist() for _ in range(3)] == [[1, 5, 9]] * 3


@pytest.mark.parametrize("shape", [(600, 16), (2, 7000, 3)])
def test_an_outer_dimension_is_sorted_in_a_transposed_copy(shape) -> None:
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)
    expected = torch.sort(x, dim=-2, descending=True, stable=True)
    for function, wanted in ((kernels.sort, expected), (kernels.argsort, expected.indices)):
        call = capture(function, x, -2, descending=True, stable=True)
        got = call.plan(call.default("turned")).run(call.operands, call.options, None)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_a_tensor_as_k_is_read_at_each_call(device):
    input, k = torch.arange(9.0, device=device), torch.tensor(2)
    assert kernels.topk(input, k).values.tolist() == [8, 7]
    assert kernels.topk(input, k.add_(1)).values.tolist() == [8, 7, 6]


def test_fractions_that_lie_far_apart_need_64_bits():
    """On the CPU, as the memory between them is never touched."""
    far = Recipe("q", (2,), torch.float32, (2**32 + 1,), 0, normal)
    q = unfilled(far, torch.device("cpu")).copy_(torch.tensor([0.25, 0.75]))
    assert kernels.quantile(torch.arange(5.0), q).tolist() == [1, 3]
