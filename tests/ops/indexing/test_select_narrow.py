"""The staged and joined `index_select` kernels, at the edges that drawn cases seldom reach."""

from __future__ import annotations

import pytest
import torch
from torch import Tensor

import tuned_kernels as kernels
from tuned_kernels.runtime.planning.introspection import capture

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

CASES = pytest.mark.parametrize(
    ("variant", "shape", "dim", "picks"),
    [
        ("staged", (3, 40_001), 1, 700),  # A row is more than static shared memory holds.
        ("staged", (700, 6), 1, 4),  # A block has many rows, and the last block fewer.
        ("staged", (50,), 0, 20_000),  # Several blocks share one row.
        ("staged", (5, 4096), 1, 4096),
        ("joined", (40, 100), 0, 77),
        ("joined", (3, 40, 9), 1, 5),  # A store spans two matrices, and the last is cut short.
    ],
)


def select(variant: str, input: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
    call = capture(kernels.index_select, input, dim, index, out=out)
    call.plan(call.default(variant)).run(call.operands, call.options, out)
    kernels.synchronize()


@CASES
@pytest.mark.parametrize("bad", [None, -1, 2**32])
@pytest.mark.usefixtures("synchronous")
def test_selects_as_torch_does_and_zeros_for_a_bad_index(
    variant: str, shape: tuple[int, ...], dim: int, picks: int, bad: int | None
) -> None:
    torch.manual_seed(0)
    input = torch.randn(shape, device=DEVICE).half()
    index = torch.randint(shape[dim], (picks,), device=DEVICE)
    expected = input.index_select(dim, index)
    out = torch.full_like(expected, torch.nan)
    if bad is None:
        select(variant, input, dim, index, out)
    else:
        index[picks // 2] = bad
        expected.select(dim, picks // 2).zero_()
        with pytest.raises(IndexError, match=f"^index_select: index {bad} "):
            select(variant, input, dim, index, out)
    assert torch.equal(out, expected)
