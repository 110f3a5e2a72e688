"""The variants that only convolutions have, across their search spaces."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from test_products import counts, needs_hopper, sample_of
from variants import results_under, under_every_variant

import tuned_kernels as kernels
from tuned_kernels.products.convolution_gradients import conv2d_input, conv2d_weight
from tuned_kernels.products.filtering import Sweep
from tuned_kernels.products.raster import Raster
from tuned_kernels.runtime.backends.cuda import nvrtc
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.planning.introspection import capture

in_both_formats = pytest.mark.parametrize(
    "memory_format", [torch.contiguous_format, torch.channels_last], ids=str
)


def check_exactly(choices, device, dtype, memory_format, image, weight, *options):
    image = counts("cpu", torch.float32, *image).contiguous(memory_format=memory_format)
    tensors = image, counts("cpu", torch.float32, *weight), counts("cpu", torch.float32, weight[0])
    # In float32, PyTorch may convolve by an FFT, which is not exact.
    expected = F.conv2d(*(each.double() for each in tensors), *options).to(dtype)
    moved = (each.to(device, dtype) for each in tensors)
    for label, got in results_under(choices, kernels.conv2d, *moved, *options).items():
        assert torch.equal(got.cpu(), expected), label


@in_both_formats
@pytest.mark.parametrize(
    ("image", "weight", "stride", "padding", "dilation"),
    [
        ((2, 3, 19, 11), (6, 1, 3, 2), (2, 1), (1, 2), (1, 3)),
        ((2, 5, 9, 16), (5, 1, 7, 7), 1, 3, 1),
        ((1, 3, 23, 24), (3, 1, 3, 3), (4, 2), (9, 1), (6, 1)),
    ],
)
def test_depthwise_strips_of_every_shape(
    image, weight, stride, padding, dilation, memory_format, device
):
    choices = sample_of("depthwise", 25 if device.type == "cuda" else 3)
    options = stride, padding, dilation, image[1]
    check_exactly(choices, device, torch.float16, memory_format, image, weight, *options)


@pytest.mark.parametrize(("image", "stride"), [((27, 5, 7, 7), 1), ((3, 23, 9, 14), 2)])
def test_small_planes_pass_through_shared_memory(image, stride, device):
    """The last block has fewer planes than the others, and they end in the middle of a word."""
    choices = sample_of("depthwise", 25 if device.type == "cuda" else 2, staged=True)
    weight, options = (image[1], 1, 7, 7), (stride, 3, 1, image[1])
    check_exactly(choices, device, torch.bfloat16, torch.contiguous_format, image, weight, *options)


@pytest.mark.gpu
@needs_hopper
@in_both_formats
@pytest.mark.parametrize(
    ("dtype", "image", "weight", "options"),
    [
        (torch.bfloat16, (40, 136, 30, 29), (200, 136, 3, 3), (1, 1)),
        (torch.float16, (9, 75, 33, 47), (45, 25, 5, 2), ((3, 2), (3, 0), (1, 2), 3)),
        (torch.float16, (2, 32, 20, 700), (96, 16, 3, 3), (1, 2, 2, 2)),
        (torch.float32, (5, 20, 23, 23), (68, 20, 7, 7), (2, 3)),
    ],
    ids=["several tiles a block", "odd groups", "a band for each row", "tf32"],
)
def test_halo_across_its_space(dtype, image, weight, options, memory_format):
    check_exactly(sample_of("halo", 4), "cuda", dtype, memory_format, image, weight, *options)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((40, 136, 30, 29), (200, 136, 3, 3), (1, 1)),
        ((3, 72, 33, 47), (48, 24, 5, 2), ((3, 2), (3, 0), (1, 2), 3)),
    ],
    ids=["several tiles a block", "groups"],
)
def test_gathered_across_its_space(image, weight, options):
    def last(shape):
        return counts("cuda", torch.float16, *shape).contiguous(memory_format=torch.channels_last)

    x, w, choices = last(image), last(weight), sample_of("gathered", 6)
    expected = F.conv2d(x.double(), w.double(), None, *options)
    for label, got in results_under(choices, kernels.conv2d, x, w, None, *options).items():
        assert torch.equal(got, expected.half()), label
    grad = last(expected.shape)
    expected = torch.nn.grad.conv2d_weight(x.double(), weight, grad.double(), *options)
    for label, got in results_under(choices, conv2d_weight, x, weight, grad, *options).items():
        assert torch.equal(got, expected.half()), label


def test_the_widest_halo_tiles_fit_in_the_registers(monkeypatch):
    """ptxas refuses an instruction that needs more registers than a block starts with."""
    backend = backend_for(torch.device("cpu"))
    monkeypatch.setattr(backend, "runs_ptx", True)  # The plan is made, not run.
    image, weight = (torch.empty(shape).half() for shape in ((1, 16, 8, 8), (512, 16, 3, 3)))
    call = capture(kernels.conv2d, image, weight)
    halos = [each for each in call.choices() if each.variant == "halo"]
    widest = max(halos, key=lambda choice: choice.config["columns"])
    assert nvrtc.compile_kernel(call.plan(widest).kernels[-1], "sm_90a").image


def with_both_gradients(device, dtype, memory_format, image, weight, *options):
    """Each op with its arguments and its exact result."""

    def drawn(shape):
        return counts("cpu", torch.float64, *shape).contiguous(memory_format=memory_format)

    x, w, bias = drawn(image), drawn(weight), counts("cpu", torch.float64, weight[0])
    grad = drawn(F.conv2d(x, w, None, *options).shape)
    for op, reference, args in (
        (kernels.conv2d, F.conv2d, (x, w, bias)),
        (conv2d_input, torch.nn.grad.conv2d_input, (image, w, grad)),
        (conv2d_weight, torch.nn.grad.conv2d_weight, (x, weight, grad)),
    ):
        moved = [each.to(device, dtype) if torch.is_tensor(each) else each for each in args]
        yield op, (*moved, *options), reference(*args, *options).to(dtype)


@pytest.mark.parametrize(
    ("memory_format", "image", "weight", "options"),
    [
        (torch.channels_last, (3, 72, 9, 13), (72, 4, 3, 3), (2, 1, 1, 18)),
        (torch.contiguous_format, (2, 45, 11, 7), (75, 3, 2, 3), ((1, 3), (0, 2), (2, 1), 15)),
        (torch.channels_last, (5, 30, 6, 5), (30, 10, 1, 1), (2, 0, 1, 3)),
    ],
    ids=["whole words", "odd groups", "phases without taps"],
)
def test_bundles_across_their_space(memory_format, image, weight, options, device):
    on_gpu = device.type == "cuda"
    for dtype in (torch.float16, torch.float32)[: 1 + on_gpu]:
        for op, args, expected in with_both_gradients(
            device, dtype, memory_format, image, weight, *options
        ):
            choices = sample_of("bundled", 12 if on_gpu else 1)
            for label, got in results_under(choices, op, *args).items():
                assert torch.equal(got.cpu(), expected), (op, label)


@in_both_formats
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 40, 9, 12), (48, 40, 3, 3), (2, 1)),
        ((2, 40, 9, 12), (48, 40, 1, 1), (2, 0)),
        ((2, 6, 14, 9), (40, 3, 4, 3), ((3, 2), (5, 0), (2, 2), 2)),
        ((2, 5, 8, 9), (5, 1, 3, 2), (1, (4, 0), (1, 2), 5)),
        ((2, 8, 5, 1), (8, 4, 3, 1), ((1, 2), 1, 1, 2)),
    ],
    ids=["strided", "pointwise", "dilated groups", "depthwise, beyond its reach", "only padding"],
)
def test_an_input_s_gradient_under_every_variant(image, weight, options, memory_format, device):
    _, (op, args, expected), _ = with_both_gradients(
        device, torch.float16, memory_format, image, weight, *options
    )
    for got in under_every_variant(op, *args):
        assert torch.equal(got.cpu(), expected)


@pytest.mark.parametrize("spoiler", [math.nan, math.inf])
def test_what_is_not_finite_stays_in_its_group(spoiler, device):
    image = torch.ones(2, 12, 3, 5, device=device).half()
    weight, ones = image.new_ones(12, 4, 3, 3), image.clone()
    image[:, 4:] = spoiler
    for op, args, dim in (
        (kernels.conv2d, (image, weight), 1),
        (conv2d_input, (image.shape, weight, image), 1),
        (conv2d_weight, (image, weight.shape, ones), 0),
    ):
        clean = op(*(ones if each is image else each for each in args), padding=1, groups=3)
        for got in under_every_variant(op, *args, padding=1, groups=3):
            assert torch.equal(got.narrow(dim, 0, 4), clean.narrow(dim, 0, 4))
            assert (got.narrow(dim, 4, 8).isnan() == math.isnan(spoiler)).all()


def random_sweep(rng):
    taps, stride, dilation, padding = (rng.randint(1, most) for most in (4, 3, 3, 5))
    padding, reach = padding - 1, (taps - 1) * dilation
    size = max(reach + 1 - 2 * padding, 1) + rng.randrange(7)
    output = (size + 2 * padding - reach - 1) // stride + 1
    return Sweep(size, output, taps, stride, dilation, padding)


def test_a_shift_along_the_raster_finds_each_taps_element():
    """The kernel that relies on this is not emulated."""
    rng = random.Random(0)
    for _ in range(300):
        x, y, most_reach = random_sweep(rng), random_sweep(rng), rng.choice([2, 12, 272])
        raster = Raster.of(x, y, most_reach)
        taps = [(tap, band) for band in raster.bands for tap in band.shifts]
        assert sorted(tap for tap, _ in taps) == [*itertools.product(range(x.taps), range(y.taps))]
        assert raster.reach <= most_reach

        def element(image, row, column, x=x, y=y):
            return 0 <= row < y.input and 0 <= column < x.input and (image, row, column)

        for (tap, band), row, column in itertools.product(taps, range(y.output), range(x.output)):
            line, across = divmod(row * raster.pitch + column + band.shifts[tap], raster.pitch)
            image, down = divmod(line, raster.rows)
            assert element(image, down * y.stride + band.y, across * x.stride + band.x) == element(
                0,
                row * y.stride + tap[1] * y.dilation - y.padding,
                column * x.stride + tap[0] * x.dilation - x.padding,
            )


def test_neighbouring_lines_share_their_padding():
    same = Sweep(56, 56, 3, 1, 1, 1)
    raster = Raster.of(same, same, 272)
    assert (raster.pitch, raster.rows, len(raster.bands)) == (57, 57, 1)


@pytest.mark.parametrize("unused_stride", [0, 1, 1000])
def test_a_depthwise_filter_s_unused_stride_is_ignored(device, unused_stride):
    image, weight = (counts("cpu", torch.float32, *each) for each in ((2, 6, 5, 5), (6, 1, 3, 3)))
    restrided = weight.to(device).as_strided(weight.shape, (9, unused_stride, 3, 1))
    for result in under_every_variant(kernels.conv2d, image.to(device), restrided, groups=6):
        assert torch.equal(result.cpu(), F.conv2d(image, weight, groups=6))
