"""Prefix sums and the radix sort, on a GPU if there is one, and the emulator's checks on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor

from tuned_kernels.runtime.arguments import pointer, u32
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.errors import KernelFault
from tuned_kernels.runtime.op import OPS, Op
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.sources import Kernel, Launch
from tuned_kernels.runtime.variant import Config, Features, Problem, Variant
from tuned_kernels.scan import Offsets
from tuned_kernels.scan.clear import CLEAR, clear
from tuned_kernels.scan.tiling import ROWS_SOURCE
from tuned_kernels.sorting import SortKeys

pytestmark = [pytest.mark.slow, pytest.mark.family("scan", "sorting")]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Only a GPU runs tiles at the same time, and it needs many of them to make one wait for another.
LONG = 5_000_011 if DEVICE.type == "cuda" else 20_011


@pytest.fixture(autouse=True, params=["forwards", "in reverse"])
def _block_order(request: pytest.FixtureRequest) -> Iterator[None]:
    torch.manual_seed(0)
    with thread_order(reverse=request.param == "in reverse"):
        yield
    OPS.pop("test", None)


def launch(launches: Sequence[Launch], input: Tensor, like: Tensor, scratch: int) -> Tensor:
    """Runs launches that have the input in slot 0, the result in slot 1 and scratch in slot 2."""

    @dataclass(frozen=True, kw_only=True)
    class Given(Problem):
        def features(self) -> Features:
            return Features("test/1", [], {}, {})

    class AsGiven(Variant[Given]):
        name, source, space = "given", ROWS_SOURCE, {}
        other_sources = (CLEAR,)

        def default(self, problem: Given) -> Config:
            return {}

        def scratch(self, problem: Given, config: Config) -> list[int]:
            return [scratch]

        def launches(self, problem: Given, config: Config) -> Sequence[Launch]:
            return launches

    class Launcher(Op[Given]):
        def prepare(self, operands: Any, options: Any, to: Any) -> Given:
            return Given(output=to.describe(like.shape, [1], like.dtype, input.device))

    return Launcher("test", operands=["input"], variants=[AsGiven()]).run((input,))


def under_every_choice(op: Callable[..., Any], *args: Any) -> Iterator[Tensor]:
    call = capture(op, *args)
    for choice in call.choices():
        yield call.plan(choice).run(call.operands, call.options, None)


def expected_offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.reshape(-1).cumsum(0)])


@pytest.mark.parametrize("count", [0, 1, 33, 4095, 4096, 4097, 32 * 4096, 70 * 4096 + 5, LONG])
def test_offsets_at_every_length(count: int) -> None:
    counts = torch.randint(-(2**33), 2**34, (count,), device=DEVICE)
    assert torch.equal(Offsets("test")(counts), expected_offsets(counts))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_offsets_of_views(dtype: torch.dtype) -> None:
    base, offsets = torch.randint(0, 200, (10_001,), device=DEVICE).to(dtype), Offsets("test")
    for counts in (base, base[1:], base[::2], base[3], base[:1].expand(5000)):
        assert torch.equal(offsets(counts), expected_offsets(counts))


def test_offsets_under_every_configuration() -> None:
    counts = torch.randint(0, 2**31 - 1, (LONG,), dtype=torch.int32, device=DEVICE)
    for result in under_every_choice(Offsets("test"), counts):
        assert torch.equal(result, expected_offsets(counts))


CHAIN_KERNELS = """
// Composes maps x -> scale * x + shift. That does not commute, so a total out of order shows.
struct Map {
  u32 scale, shift;
};
struct Compose {
  template <typename T>
  static INLINE T identity() { return {1, 0}; }
  static INLINE Map combine(Map first, Map second) {
    return {first.scale * second.scale, first.shift * second.scale + second.shift};
  }
};
__global__ void compose(const Map* own, Map* before, u64* workspace, u32 links, u32 radix) {
  const u32 tile = draw_ticket(reinterpret_cast<u32*>(workspace));
  const Chain<Compose, Map> chain = {workspace + 1, gridDim.x, links, radix};
  before[tile] = chain.total_before(tile, own[tile]);
}
__global__ void wait_for_the_other(double*, u64* cells) {
  const Chain<Sum, double> chain = {cells, 2, 2, 2};
  chain.publish(blockIdx.x, 1);
  chain.await(1 - blockIdx.x);
}
"""


@pytest.mark.parametrize(("radix", "tiles"), [(2, 64), (2, 65), (4, 100), (32, 1100)])
def test_chain_combines_tiles_in_order_through_every_level(radix: int, tiles: int) -> None:
    maps = 2 * torch.randint(0, 2**30, (tiles, 2), dtype=torch.int32) + 1
    expected = [(1, 0)]
    for scale, shift in maps[:-1].tolist():
        expected.append(
            (expected[-1][0] * scale % 2**32, (expected[-1][1] * scale + shift) % 2**32)
        )

    links, workspace = 2 * tiles + 32, pointer("u64", 2)
    arguments = [pointer("Map", 0), pointer("Map", 1), workspace, u32(links), u32(radix)]
    size, kernel = 8 + 16 * links, Kernel(ROWS_SOURCE, "compose", CHAIN_KERNELS)
    launches = [clear(workspace, size), Launch(kernel, tiles, 32, arguments)]
    before = launch(launches, maps.to(DEVICE), maps.flatten(), size)
    assert torch.equal(before.cpu().long().view(-1, 2) % 2**32, torch.tensor(expected))


def test_emulator_reports_waiting_for_a_block_that_has_not_started() -> None:
    kernel = Kernel(ROWS_SOURCE, "wait_for_the_other", CHAIN_KERNELS)
    cells = pointer("u64", 2)
    launches = [clear(cells, 32), Launch(kernel, 2, 1, [pointer("double", 1), cells])]
    with pytest.raises(KernelFault, match="deadlock"):
        launch(launches, torch.zeros(1), torch.zeros(2), 32)


def assert_sorts(keys: Tensor, bits: int, by: Tensor | None = None) -> None:
    before, order = keys.clone(), (keys if by is None else by).argsort(stable=True)
    sorted_keys, positions = SortKeys("test")(keys, bits)
    assert torch.equal(positions.long(), order)
    assert torch.equal(sorted_keys, keys[order])
    assert torch.equal(keys, before)


@pytest.mark.parametrize("count", [0, 1, 1024, 1025, 6143, 6144, 6145, 12_288, LONG])
@pytest.mark.parametrize("bits", [0, 3, 9, 17])
def test_sort_is_stable_at_every_length(count: int, bits: int) -> None:
    assert_sorts(torch.randint(0, 2**bits, (count,), dtype=torch.int32, device=DEVICE), bits)


@pytest.mark.parametrize("count", [500, 7000])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_sort_by_every_bit_respects_the_sign(count: int, dtype: torch.dtype) -> None:
    limits = torch.iinfo(dtype)
    keys = torch.randint(limits.min, limits.max, (2 * count,), dtype=dtype, device=DEVICE)
    keys[::6], keys[2::14] = limits.max, limits.min
    assert_sorts(keys[::2], limits.bits)


@pytest.mark.parametrize("count", [500, 7000])
def test_sort_carries_higher_bits_along_unread(count: int) -> None:
    keys = torch.randint(-(2**40), 2**40, (count,), device=DEVICE)
    assert_sorts(keys, 11, by=keys % 2**11)


def test_sort_under_every_configuration() -> None:
    keys = torch.randint(0, 2**10, (LONG // 8 * 4,), dtype=torch.int32, device=DEVICE)
    expected = torch.cat([each.int() for each in keys.sort(stable=True)])
    for result in under_every_choice(SortKeys("test"), keys, 10):
        assert torch.equal(result.view(torch.int32), expected)
