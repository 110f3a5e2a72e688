"""The model that prices variants, and the defaults that an H100 gets."""

from dataclasses import replace

import pytest
import torch
from as_card import as_card

import tuned_kernels as kernels
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.costs import Prices, Steps, Work
from tuned_kernels.runtime.planning.introspection import capture

CARD = replace(CARDS["h100"], multiprocessors=10)
FREE = Steps(starts=0)


def test_each_bound_is_counted_on_the_card():
    work = Work(blocks=160, threads=256, steps=Steps(trips=3), moved_bytes=1000, later_launches=2)
    assert Prices(5, 1, 0, FREE, FREE).of(work, CARD) == 7
    assert Prices(0, 0, 1, FREE, FREE).of(work, CARD) == 100
    assert Prices(0, 0, 0, FREE, Steps(1, 1)).of(work, CARD) == 16 * 256 * 4
    latency = Prices(0, 0, 0, Steps(1, 1), FREE)
    assert latency.of(work, CARD) == 2 * 4
    assert latency.of(work._replace(registers=64), CARD) == 4 * 4
    assert latency.of(work._replace(shared_bytes=200 << 10), CARD) == 16 * 4


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def indices(*shape):
    return torch.empty(shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("op", "make", "variant"),
    [
        ("sum", lambda: (half(8192, 2048), 0), "outer"),
        ("sum", lambda: (half(512, 257), 0), "long"),
        ("sum", lambda: (half(2, 1 << 22), 1), "split"),
        ("cumsum", lambda: (half(16, 128_256), 1), "chained_rows"),
        ("cumsum", lambda: (half(8192, 1024), 1), "rows"),
        ("topk", lambda: (half(1104, 16_383).T, 8), "tournament"),
        ("topk", lambda: (half(16, 128_256), 50), "grouped"),
        ("sort", lambda: (half(512, 4864),), "radix"),
        ("sort", lambda: (half(50_257, 255), 0), "turned"),
        ("gather", lambda: (half(2, 32_000), 1, indices(2, 32_000)), "strided"),
        ("gather", lambda: (half(256, 32_000), 1, indices(256, 32_000)), "staged"),
        ("index_select", lambda: (half(5120, 4096).T, 0, indices(2048)), "turned"),
        ("index_select", lambda: (half(32_768, 1000), 0, indices(32_768)), "rows"),
    ],
)
def test_the_default_is_the_variant_that_was_measured_to_win(op, make, variant):
    with as_card(CARDS["h100"], runs_ptx=True):
        assert capture(getattr(kernels, op), *make()).default().variant == variant
