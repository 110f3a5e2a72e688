"""What the specs of gathers and scatters cannot say, or reach only by luck."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy
import pytest
import torch
from torch import Tensor
from variants import under_every_variant

import tuned_kernels as kernels
from conformance.comparison import POISONS
from conformance.draw import Pairwise
from conformance.engine.allocation_tracker import AllocationTracker
from conformance.engine.subject import Subject
from conformance.engine.trial import Trial
from conformance.spec import find_spec
from tuned_kernels.indexing import keys
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.variant import Choice

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WHOLE = slice(None)


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


@contextmanager
def deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE)


def tensor(values: Any) -> Tensor:
    return torch.tensor(values, device=DEVICE)


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_generated_keys_give_the_shapes_and_strides_of_pytorch(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    """Only planning, which needs no kernel built, so it can meet far more keys than the suite."""
    monkeypatch.setattr(keys, "nonzero", torch.nonzero)
    spec, pick, planned = find_spec("index"), Pairwise("keys"), 0
    subject = Subject(kernels.index, spec, [torch.float32])
    for layout in ["contiguous", "transposed", "sliced", "expanded", "channels_last"] * 150:
        arguments = subject.draw({"extent": "small", "layout": layout}, pick).arguments
        args = Trial(spec, arguments, torch.device("cpu"), seed=0, strict=True).args
        expected = spec.reference(*args)
        with suppress(TypeError):  # A view calls no op.
            output = capture(kernels.index, *args).problem.output
            assert output.shape == expected.shape, str(arguments)
            steps = zip(output.shape, output.strides, expected.stride(), strict=True)
            assert not expected.numel() or all(n == 1 or a == b for n, a, b in steps), str(
                arguments
            )
            planned += 1
    assert planned > 400


@pytest.mark.parametrize(
    "key",
    [
        (0, WHOLE, [1, 3]),  # Unlike in NumPy, an integer does not part the others.
        ([1, 0], None, [2, -1]),
        ([1, 0], ..., [2, -1]),
        (WHOLE, [[0], [2]], [1, -2]),
        (WHOLE, numpy.array([2, 0]), numpy.int64(-1)),
        ([True, False], slice(1, None), torch.tensor(2)),
        (torch.tensor([1, 1]), slice(torch.tensor(1), None)),  # On the CPU, whatever the device.
        (False, 1),
        (WHOLE, []),
        [1, 0],
        [torch.tensor([0]), torch.tensor([1])],
        [[0, 1], [1, 2]],
        [WHOLE, torch.tensor([0, 2])],
        [[0, 1]] * 32,
    ],
    ids=lambda key: str(key)[:60],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_every_spelling_of_a_key(key: Any) -> None:
    x = randn(2, 3, 4)
    assert torch.equal(kernels.index(x, key), x[key])
    expected = x.clone()
    expected[key] = 7.5
    assert torch.equal(kernels.index_put(x, key, 7.5), expected)


@pytest.mark.parametrize(
    ("value", "expected"), [(-1e9, -torch.inf), (torch.tensor(2.0), 2), (torch.tensor(3), 3)]
)
def test_an_assigned_number_is_rounded_to_the_dtype(value: Any, expected: float) -> None:
    x = torch.arange(3.0, device=DEVICE).half()
    assert kernels.index_put(x=x, key=x > 1, values=value).tolist() == [0, 1, expected]


def test_a_new_integer_needs_no_new_plan(monkeypatch: pytest.MonkeyPatch) -> None:
    x, rows = randn(6, 5, 4), tensor([5, -1, 2])
    kernels.index(x, (rows, 0))
    monkeypatch.delattr(Plan, "guarded")
    for column in range(-5, 5):
        assert torch.equal(kernels.index(x, (rows, column)), x[rows, column])
    with pytest.raises(IndexError, match=r"index: key\[1\] is 5, .* dimension 1 of size 5"):
        kernels.index(x, (rows, 5))


def test_a_key_without_tensors_gives_a_view_that_keeps_its_gradient() -> None:
    x = randn(3, 4).requires_grad_()
    kernels.index(x, (1, slice(2))).sum().backward()
    assert x.grad is not None
    assert x.grad.sum() == x.grad[1, :2].sum() == 2


@pytest.mark.parametrize("setting", [suppress, deterministic], ids=["atomic", "sorted"])
@pytest.mark.usefixtures("synchronous")
def test_a_bad_index_is_named_and_writes_nothing(setting: Callable[[], Any]) -> None:
    memory = torch.zeros(12, device=DEVICE)
    x = memory[4:8]

    def put() -> None:
        kernels.index_put(x, tensor([-5, -1]), tensor([1.0, 2.0]), out=x)
        kernels.synchronize()

    with setting(), pytest.raises(IndexError, match=r"index_put: index -5 .* size 4"):
        put()
    memory[7] = 0  # The emulator may stop before the good write.
    assert not memory.any()


def test_a_cached_plan_does_not_outlive_the_deterministic_flag(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    arguments, planned = (randn(3), 0, tensor([0, 0]), randn(2)), []
    kernels.index_add(*arguments)
    guarded = Plan.guarded
    monkeypatch.setattr(
        Plan, "guarded", lambda plan, *call: planned.append(plan.choice) or guarded(plan, *call)
    )
    with deterministic():
        kernels.index_add(*arguments)
    kernels.index_add(*arguments)
    assert [choice.variant for choice in planned] == ["sorted"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_no_sum_is_kept_in_a_half_type(dtype: torch.dtype) -> None:
    ones = torch.ones(5000, dtype=dtype, device=DEVICE)
    zero, index = ones.new_zeros(1), torch.zeros_like(ones, dtype=torch.int64)
    found = [
        *under_every_variant(kernels.scatter_add, zero, 0, index, ones),
        kernels.index_add(zero, 0, index, ones),
        kernels.index_put(zero, index, ones, accumulate=True),
        kernels.scatter(zero, 0, index, 1, reduce="add"),
    ]
    assert {each.item() for each in found} == {torch.tensor(5000.0).to(dtype).item()}
    assert kernels.scatter_reduce(zero, 0, index, 100 * ones, "mean", include_self=False) == 100


def test_a_scaled_term_may_exceed_float16() -> None:
    x, source = tensor([[-60_000.0] * 8]).half(), tensor([[1000.0] * 8]).half()
    for found in under_every_variant(kernels.index_add, x, 0, tensor([0]), source, alpha=100):
        assert found.tolist() == [[40_000] * 8]


def test_a_few_rows_of_a_vast_half_table_cost_only_themselves() -> None:
    table = torch.empty(1 << 20, 64, dtype=torch.bfloat16, device=DEVICE)
    source = randn(4, 64).bfloat16()
    call = capture(kernels.index_add, table, 0, tensor([7, 7, 1, 0]), source, out=table)
    for name, variant in call.variants.items():
        choice = call.default(name)
        assert sum(variant.scratch(call.problem, choice.config)) < 1 << 16
        assert sum(launch.blocks for launch in call.plan(choice).launches) < 16


@pytest.mark.usefixtures("synchronous")
def test_a_few_half_rows_are_totalled_in_one_launch() -> None:
    """Equal indices lie in several warps, and a row takes two blocks."""
    table, index = randn(80, 2056).bfloat16(), tensor([7, 3, 7, 0, 79] * 15)
    source = randn(75, 2056).bfloat16()
    call = capture(kernels.index_add, table, 0, index, source, out=table)
    assert len(call.plan(call.default()).launches) == 1
    expected = table.double().index_add(0, index, source.double()).bfloat16()
    torch.testing.assert_close(kernels.index_add(table, 0, index, source), expected)

    def add_past_the_end() -> None:
        kernels.index_add(table, 0, index + 1, source)
        kernels.synchronize()

    with pytest.raises(IndexError, match=r"index_add: index 80 "):
        add_past_the_end()


@pytest.mark.parametrize(("count", "width"), [(700, 40), (130, 301)])
def test_matched_finds_equal_indices_among_more_entries_than_threads(count, width) -> None:
    """Small integers, so that every total is exact. One index comes at every third place."""
    index = torch.arange(count, device=DEVICE) * 7 % 90
    index[::3] = 5
    table, source = ((2 * randn(rows, width)).round().half() for rows in (90, count))
    expected = table.double().index_add(0, index, source.double()).half()
    call = capture(kernels.index_add, table, 0, index, source)
    for unroll in (1, 4):
        plan = call.plan(Choice("matched", {"threads": 128, "unroll": unroll}))
        assert torch.equal(plan.run(call.operands, call.options, None), expected)


def test_float32_is_widened_where_more_values_may_meet_than_it_can_count() -> None:
    def total_dtype(rows: int, values: int) -> torch.dtype:
        index, src = tensor(0).expand(rows, values), tensor(1.0).expand(rows, values)
        return capture(kernels.scatter_add, randn(rows, 2), 1, index, src).problem.total_dtype

    assert total_dtype(4, 2**24) is torch.float32
    assert total_dtype(1, 2**24 + 1) is torch.float64


@pytest.mark.gpu
def test_a_float32_sum_of_ones_passes_2_to_the_24() -> None:
    index, src = tensor(0).expand(2**24 + 1024), tensor(1.0).expand(2**24 + 1024)
    for found in under_every_variant(kernels.scatter_add, tensor([0.0]), 0, index, src):
        assert found.item() == 2**24 + 1024


@pytest.mark.parametrize(
    ("reduce", "dtype", "terms", "expected"),
    [
        ("mean", torch.float32, [3e38, 3e38], 3e38),
        ("mean", torch.float64, [1.5e308, 1.7e308], 1.6e308),
        ("mean", torch.int8, [100, 101], 100),
        ("mean", torch.int64, [2**63 - 1, 2**63 - 4], 2**63 - 3),
        ("mean", torch.int64, [-(2**63), 3 - 2**63], 1 - 2**63),
        ("prod", torch.float32, [1e30, 1e30, 1e-30, 2e-30], 2),
        ("prod", torch.float32, [*[2.0] * 400, 0], 0),
        ("prod", torch.float64, [1e-200, 1e-200, -1e300], -1e-100),
    ],
)
def test_a_partial_result_may_leave_the_range(
    reduce: str, dtype: torch.dtype, terms: list[float], expected: float
) -> None:
    src = torch.tensor(terms, dtype=dtype, device=DEVICE)
    found = kernels.scatter_reduce(src[:1], 0, tensor([0] * (len(terms) - 1)), src[1:], reduce)
    torch.testing.assert_close(
        found, src.new_tensor([expected]), rtol=1e-6 * src.is_floating_point(), atol=0
    )


def test_the_gradient_of_a_product_that_underflows() -> None:
    src = tensor([1e-25, 1e-30]).requires_grad_()
    kernels.scatter_reduce(tensor([1.0]), 0, tensor([0, 0]), src, "prod").backward()
    torch.testing.assert_close(src.grad, tensor([1e-30, 1e-25]), rtol=1e-6, atol=0)


def test_a_value_that_is_left_out_takes_no_share_of_the_gradient() -> None:
    src = tensor([0.0, -1.0]).requires_grad_()
    found = kernels.scatter_reduce(
        tensor([0.0]), 0, tensor([0, 0]), src, "amax", include_self=False
    )
    assert torch.autograd.grad(found, src)[0].tolist() == [1, 0]


def test_the_last_duplicate_wins_under_deterministic_algorithms() -> None:
    rows, values = torch.randint(3, (25, 40), device=DEVICE), randn(40, 25, 8).transpose(0, 1)
    with deterministic():
        result = kernels.index_put(randn(3, 8), rows, values)
    assert torch.equal(result, torch.stack([values[rows == row][-1] for row in range(3)]))


@pytest.mark.parametrize("include_self", [False, True])
def test_sorted_runs_on_both_sides_of_a_segment(include_self: bool) -> None:
    lengths = tensor([128, 127, 1, 129, 0, 255, 256, 700, 3])
    index = torch.repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    x, src = (randn(size, 4).mul(9).round() for size in (len(lengths), len(index)))
    arguments = (x, 0, index[:, None].expand(-1, 4), src, "mean")
    with deterministic():
        result = kernels.scatter_reduce(*arguments, include_self=include_self)
    expected = torch.scatter_reduce(*arguments, include_self=include_self)
    torch.testing.assert_close(result, expected, rtol=2e-7, atol=0)


def test_a_mean_of_integers_rounds_down_and_counts_past_its_dtype() -> None:
    src = torch.zeros(258, dtype=torch.int8, device=DEVICE)
    src[:3] = tensor([-3, -4, 100])
    index = tensor([0, 0, *[1] * 256])
    result = kernels.scatter_reduce(src[:3], 0, index, src, "mean", include_self=False)
    assert result.tolist() == [-4, 0, 100]


def test_updating_in_place_copies_nothing() -> None:
    x, index, source = randn(5, 8), tensor([4, 0]), randn(2, 8)
    expected = x.index_add(0, index, source, alpha=0.5)
    call = capture(kernels.index_add, x, 0, index, source, alpha=0.5, out=x)
    assert len(call.plan(call.default()).launches) == 1
    assert kernels.index_add(x, 0, index, source, alpha=0.5, out=x) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_staged_row_with_more_picks_than_one_block_serves(offset: int) -> None:
    x = randn(3, 1032)[:, offset : offset + 1028]
    index = torch.randint(1028, (3, 9001), device=DEVICE)
    assert kernels.explain(kernels.gather, x, 1, index).variant == "staged"
    assert torch.equal(kernels.gather(x, 1, index), x.gather(1, index))


@pytest.mark.parametrize(("start", "end"), [(0, 31), (0, 32), (1, 31), (1, 32)])
def test_no_atomic_reaches_past_the_last_byte(start: int, end: int) -> None:
    x = torch.zeros(32, dtype=torch.uint8, device=DEVICE)[start:end]
    index, source = tensor([len(x) - 1] * 2), tensor([3, 4]).byte()
    call = capture(kernels.index_add, x, 0, index, source, out=x)
    assert (list(call.variants) == ["sorted"]) == (end == 31)
    assert kernels.index_add(x, 0, index, source, out=x)[-1] == 7


def test_embedding_refuses_to_rewrite_its_weight() -> None:
    with pytest.raises(NotImplementedError, match="embedding: max_norm"):
        kernels.embedding(tensor([0]), randn(2, 3), max_norm=1.0)


@pytest.mark.parametrize("lazy", [Tensor.conj, lambda z: z.conj().imag], ids=["conj", "neg"])
def test_a_lazy_number_on_the_host_is_read_where_it_lies(lazy: Callable[[Tensor], Tensor]) -> None:
    x, alpha = torch.ones(2, dtype=torch.complex64, device=DEVICE), lazy(torch.tensor(1 + 2j))
    index = tensor([0, 1])
    with AllocationTracker(POISONS[0]) as watch:
        result = kernels.index_add(x, 0, index, x, alpha=alpha)
    assert result.tolist() == [1 + alpha.item()] * 2
    assert not watch.work


@pytest.mark.parametrize(("rows", "width"), [(40, 32), (37, 21)])
def test_a_transposed_source_is_turned_before_rows_are_selected(rows: int, width: int) -> None:
    source, index = randn(width, rows + 3).half().T[1 : rows + 1], tensor([4, 0, 2, 2] * 5)
    call = capture(kernels.index_select, source, 0, index)
    got = call.plan(call.default("turned")).run(call.operands, call.options, None)
    assert torch.equal(got, source[index])


def test_a_tensor_as_padding_idx_is_read_at_the_call(device):
    weight, padding = torch.ones(3, 2, device=device, requires_grad=True), torch.tensor(1)
    rows = kernels.embedding(torch.arange(3, device=device), weight, padding)
    padding += 1
    (gradient,) = torch.autograd.grad(rows, weight, torch.ones_like(rows))
    assert gradient[:, 0].tolist() == [1, 0, 1]


def test_options_may_be_numpy_s_scalars(device):
    x, index = torch.ones(2, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    assert kernels.index_put(x, index, x[:1], numpy.True_).tolist() == [2, 1]
    assert kernels.scatter_reduce(x, 0, index, x, "sum", include_self=numpy.True_)[0] == 2
    assert kernels.gather_nd(x, index, numpy.int64(0)) == 1
