"""What the specs of the layout and creation ops cannot say."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import tuned_kernels as kernels
from tuned_kernels.layout import joining
from tuned_kernels.runtime.arguments import lay_out
from tuned_kernels.runtime.backends.cuda import nvrtc
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.planning.plan import Plan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def counting(*shape: int, dtype: torch.dtype = torch.int16) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).to(dtype).view(shape)


def plan(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    call = capture(function, *args, **kwargs)
    return call.plan(call.default())


def views(count: int) -> Iterator[Tensor]:
    """Small tensors in every memory order, with steps, repeats and many sizes of 1."""
    draw = random.Random(0)
    for _ in range(count):
        rank = draw.choice((2, 3, 4, 4, 4, 5))
        order = [0, *range(2, rank), 1] if draw.random() < 0.5 else draw.sample(range(rank), rank)
        shape = [draw.choice((1, 2, 3)) for _ in order]
        stored = torch.empty([2 * shape[dim] for dim in order]).movedim(list(range(rank)), order)
        view = stored[tuple(draw.choice((slice(n), slice(0, None, 2))) for n in shape)]
        view = view.clone() if draw.random() < 0.5 else view
        yield view[:1].expand(2, *shape[1:]) if draw.random() < 0.1 else view


STRIDED_CALLS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "cat": lambda ops, x: ops.cat([x, x], 1),
    "stack": lambda ops, x: ops.stack([x, x], 1),
    "stack last": lambda ops, x: ops.stack([x, x], -1),
    "flip": lambda ops, x: ops.flip(x, [0]),
    "triu": lambda ops, x: ops.triu(x),
    "pad": lambda ops, x: getattr(ops, "pad", F.pad)(x, [1, 2]),
    "crop": lambda ops, x: getattr(ops, "pad", F.pad)(x, [0, -1]),
}


@pytest.mark.parametrize("call", STRIDED_CALLS.values(), ids=STRIDED_CALLS)
def test_strides_are_pytorchs_where_formats_are_ambiguous(
    call: Callable[[Any, Tensor], Tensor],
) -> None:
    for view in views(150):
        ours, theirs = capture(call, kernels, view).problem.output, call(torch, view)
        steps = zip(theirs.shape, ours.strides, theirs.stride(), strict=True)
        assert not theirs.numel() or all(a == b for size, a, b in steps if size > 1), (
            f"{view.shape} with strides {view.stride()}"
        )


def test_cat_of_many_tensors_is_one_launch() -> None:
    assert len(plan(kernels.cat, [counting(4, 3)] * 64, 1).launches) == 1


@pytest.mark.parametrize("shape", [(32, 48), (17, 35)])
def test_joins_turn_transposed_inputs_in_tiles(monkeypatch, shape) -> None:
    monkeypatch.setattr(joining, "_LEAST_TURNED", 1)
    plain, turned = counting(*shape), -counting(*shape[::-1]).T
    tensors = [plain, turned, turned.float(), plain]
    for name, dim in (("cat", 0), ("cat", 1), ("stack", 0), ("stack", 1)):
        join = getattr(kernels, name)
        names = [kernel.name for kernel in plan(join, tensors, dim).kernels]
        assert names == ["assemble", "map_tiled", "map_tiled", "assemble"]
        assert torch.equal(join(tensors, dim), getattr(torch, name)(tensors, dim))
    wide, where = counting(shape[0], 60), (1, 3, 3 + shape[1])
    expected = torch.slice_scatter(wide, turned, *where)
    assert torch.equal(kernels.slice_scatter(wide, turned, *where), expected)


@pytest.mark.parametrize("rows", [2, 2**31], ids=["32-bit offsets", "64-bit offsets"])
@pytest.mark.parametrize("rank", [2, 3, 5, 9, 17])
def test_cat_fits_in_a_kernels_parameters(rank: int, rows: int) -> None:
    unmergeable = torch.empty(rank).as_strided([rows, *[2] * (rank - 1)], [0, *[1] * (rank - 1)])
    call = capture(kernels.cat, [unmergeable] * 70)  # No card could hold the largest results.
    for launch in call.launches(call.default()):
        assert lay_out(launch.arguments, lambda is_awaited: 0)[1] <= 4096


def test_new_lengths_need_no_new_kernels() -> None:
    cache, token = counting(2, 4, 300, 16), counting(2, 4, 1, 16)
    calls = (plan(kernels.cat, [cache[:, :, :n].contiguous(), token], 2) for n in range(2, 300))
    assert len({kernel for each in calls for kernel in each.kernels}) == 1


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_pad_takes_ranks_that_pytorch_does_not(mode: str, numpy_mode: Any) -> None:
    image = counting(5, 37)
    expected = numpy.pad(image.cpu().numpy(), [(4, 1), (2, 19)], numpy_mode)
    assert kernels.pad(image, (2, 19, 4, 1), mode).tolist() == expected.tolist()


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("pad", [(3, -7), (-7, 4), (-4, 2)])
def test_pad_may_crop_past_the_other_end(mode: str, pad: tuple[int, int]) -> None:
    rows = counting(2, 5, dtype=torch.float32)
    assert kernels.pad(rows, pad, mode).tolist() == F.pad(rows.cpu(), pad, mode).tolist()


def test_pad_keeps_every_bit_of_an_integer_value() -> None:
    assert kernels.pad(counting(1, dtype=torch.int64), (1, 0), value=2**62 + 1)[0] == 2**62 + 1


def test_a_dtype_that_kernels_cannot_convert_is_still_moved() -> None:
    raw = counting(3, 40, dtype=torch.uint8)
    padded = kernels.pad(raw.view(torch.float8_e4m3fnuz), (1, 2))
    assert torch.equal(padded.view(torch.uint8), F.pad(raw, (1, 2)))
    with pytest.raises(NotImplementedError, match="pad: value"):
        kernels.pad(padded, (1, 2), value=1.0)


def test_a_conjugated_out_gets_the_logical_values() -> None:
    matrix = counting(4, 6, dtype=torch.complex64) * (1 + 2j)
    out = torch.empty_like(matrix).conj()
    assert torch.equal(kernels.triu(matrix, out=out), matrix.triu())


def test_triu_works_in_place() -> None:
    matrix = counting(40, 40)
    expected = matrix.triu(1)
    assert torch.equal(kernels.triu(matrix, 1, out=matrix), expected)


def test_slice_scatter_converts_src() -> None:
    rows, src = counting(6, 16), counting(2, 16, dtype=torch.float32) + 0.5
    for where in ((0, 1, 3), (0, 1, 5, 2)):
        expected = torch.slice_scatter(rows, src, *where)
        assert torch.equal(kernels.slice_scatter(rows, src, *where), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_ramps_are_rounded_from_double_precision(dtype: torch.dtype) -> None:
    """Their specs are looser, as they also judge PyTorch's kernels."""
    place: dict[str, Any] = {"dtype": dtype, "device": DEVICE}
    exact = -1000.1 + 0.3 * torch.arange(7001, dtype=torch.float64, device=DEVICE)
    for ramp in (
        kernels.arange(-1000.1, 1100, 0.3, **place),
        kernels.linspace(-1000.1, 1099.9, 7001, **place),
    ):
        assert ((ramp - exact).abs() <= 0.501 * torch.finfo(dtype).eps * exact.abs()).all()


def test_large_integers_do_not_pass_through_doubles() -> None:
    ramp = kernels.linspace(2**53 + 1, 2**53 + 5, 5, dtype=torch.int64, device=DEVICE)
    assert ramp.tolist() == list(range(2**53 + 1, 2**53 + 6))
    assert len(kernels.arange(2**53, 2**53 + 3, dtype=torch.float64, device=DEVICE)) == 3


def test_a_step_that_an_integer_dtype_makes_zero_is_refused() -> None:
    with pytest.raises(ValueError, match=r"step=0\.5 is zero in int32"):
        kernels.arange(0, 3, 0.5, dtype=torch.int32, device=DEVICE)


def test_linspace_meets_both_ends() -> None:
    ramp = kernels.linspace(0.1, 0.7, 7, dtype=torch.float64, device=DEVICE)
    assert ramp[::6].tolist() == [0.1, 0.7]


def test_a_cached_plan_reads_new_numbers() -> None:
    for start in (0, 5, -3):
        ramp = kernels.arange(start, start + 3, device=DEVICE)
        assert ramp.tolist() == [start, start + 1, start + 2]


def test_creation_follows_the_default_dtype_and_device() -> None:
    assert kernels.eye(2).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert kernels.eye(2).dtype is kernels.full((2,), 0.5).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"), pytest.raises(RuntimeError, match="eye: device is meta"):
        kernels.eye(2)


@pytest.mark.parametrize(("device", "error"), [("gpu", RuntimeError), ([0], TypeError)])
def test_a_bad_device_is_named(device: Any, error: type[Exception]) -> None:
    with pytest.raises(error, match="full: device is"):
        kernels.full((2,), 1, device=device)


def test_a_number_that_requires_grad_is_not_detached() -> None:
    with pytest.raises(RuntimeError, match="linspace: end requires grad"):
        kernels.linspace(0, torch.ones((), requires_grad=True), 3)


def test_one_hot_finds_the_largest_label_in_any_block() -> None:
    labels = torch.zeros(9000, dtype=torch.int64, device=DEVICE)
    for place in (0, 300, 8999):
        labels.zero_()[place] = 2
        assert kernels.one_hot(labels).shape == (9000, 3)


def test_repeats_that_overflow_are_not_taken_for_a_small_total() -> None:
    repeats = torch.tensor([2**62] * 4 + [3], device=DEVICE)
    with pytest.raises(RuntimeError):
        kernels.repeat_interleave(counting(5), repeats)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_rule_compiles_for_a_gpu(arch: str) -> None:
    pytest.importorskip("cupy_backends")
    matrix, labels = counting(8, 24), counting(8, dtype=torch.int64)
    plans = [
        plan(kernels.cat, [matrix, matrix.float(), matrix.float()], 1),
        plan(kernels.pad, matrix, (1, 1), value=2),
        plan(kernels.roll, matrix.T, 1),
        plan(kernels.linspace, 0, 1j, 9),
        plan(kernels.one_hot, labels),
        plan(kernels.one_hot, labels, 8),
    ]
    for kernel in {kernel for each in plans for kernel in each.kernels}:
        assert nvrtc.compile_kernel(kernel, arch).image


def test_uint64_ramps_keep_the_top_bit(device):
    top, options = 2**64 - 1, {"dtype": torch.uint64, "device": device}
    assert kernels.arange(top, top - 5, -2, **options).tolist() == [top, top - 2, top - 4]
    assert kernels.linspace(0, top, 5, **options).tolist() == [top * n // 4 for n in range(5)]
    assert kernels.full((1,), top, **options).item() == top


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_linspace_spans_the_whole_range(dtype: torch.dtype) -> None:
    top = torch.finfo(dtype).max
    for steps in range(2, 300):
        ramp = kernels.linspace(-top, top, steps, dtype=dtype, device=DEVICE).cpu()
        right = torch.linspace(-1, 1, steps, dtype=torch.float64)
        torch.testing.assert_close(ramp.real / top, right, rtol=0, atol=1e-15)
