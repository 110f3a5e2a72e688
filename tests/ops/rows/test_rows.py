"""Softmax and the norms under every geometry, and on the values where statistics go wrong."""

import math
from functools import partial

import numpy
import pytest
import torch
import torch.nn.functional as F
from variants import default_kernels, results_under, under_every_configuration, under_every_variant

import tuned_kernels as kernels
from tuned_kernels.rows.backward import activation_backward, group_norm_backward, softmax_backward
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.planning.introspection import capture

# A part of a warp, a warp, a block and a cluster.
WIDTHS = (24, 500, 3000, 20_001)


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("shape", "dim"), [((9, 251), 1), ((3, 12_289), 1), ((70, 45), 0)], ids=str
)
def test_every_configuration(shape, dim, device):
    input = noise(device, *shape)
    for label, got in under_every_configuration(kernels.softmax, input, dim):
        torch.testing.assert_close(got, input.softmax(dim), rtol=1e-5, atol=0, msg=label)


@pytest.mark.parametrize("width", [3, 49, 55, 65])
def test_short_odd_rows_move_as_slabs(width, device):
    """Neither tensor starts on a pack, and the last block has fewer rows than teams."""
    input = noise(device, 2**15 // width + 2, width).bfloat16()[1:]
    input[0], input[-1, 1:] = -math.inf, -math.inf
    padded = input.new_full((input.numel() + 8,), 7)
    out = padded[5:-3].view(input.shape)
    assert kernels.explain(kernels.softmax, input, 1, out=out).variant == "slabs"
    kernels.softmax(input, 1, out=out)
    expected = input.double().softmax(1).bfloat16()
    torch.testing.assert_close(out, expected, rtol=2**-7, atol=0, equal_nan=True)
    assert padded[:5].eq(7).all()
    assert padded[-3:].eq(7).all()
    kernels.softmax(input, 1, out=input)
    torch.testing.assert_close(input, out, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["dense", "transposed", "sliced"])
def test_a_slab_is_written_from_rows_of_any_layout(layout, device):
    wide, grad = noise(device, 700, 98), noise(device, 700, 49).sin()
    x = wide[:, 49:]
    x = {"dense": x.contiguous(), "transposed": x.T.contiguous().T, "sliced": x}[layout]
    right = x.double().softmax(1)
    slopes = right * (grad - (grad * right).sum(1, keepdim=True))
    for op, args, wanted in (
        (kernels.softmax, (x, 1), right),
        (partial(softmax_backward, from_input=True), (grad, x, 1), slopes),
    ):
        assert capture(op, *args).default().variant == "slabs"
        torch.testing.assert_close(op(*args), wanted.float())


def test_a_slab_holds_a_residual_and_rows_that_are_measured_again(device):
    x, residual = noise(device, 2, 70, 49)
    weight, bias = noise(device, 2, 49)
    x[3] *= 1e30
    x[68, 0] = 1e4
    expected = F.layer_norm((x.bfloat16() + residual).double(), (49,)).float() * weight + bias
    call = kernels.add_layer_norm, x.bfloat16(), residual, (49,), weight, bias
    assert "slabs" in capture(*call).variants
    for normed, sums in under_every_variant(*call):
        assert torch.equal(sums, x.bfloat16() + residual)
        torch.testing.assert_close(normed, expected)


@pytest.mark.parametrize(("rows", "width"), [(70, 96), (5, 2056)])
def test_channels_first_rows_are_written_in_packs(rows, width, device):
    input, weight = noise(device, 2, width, rows).mT, noise(device, width)
    call = kernels.layer_norm, input, (width,), weight
    assert capture(*call).problem.pack == 4
    for label, got in under_every_configuration(*call):
        torch.testing.assert_close(got, F.layer_norm(*call[1:]), msg=label)


@pytest.mark.parametrize("width", [32_768, 50_257, 262_144])
def test_a_cluster_holds_a_vocabulary(width, device):
    input = noise(device, 2, width)
    if device.type == "cpu" or torch.cuda.get_device_capability() >= (9, 0):
        assert kernels.explain(kernels.softmax, input, 1).variant == "cluster"
    expected = input.bfloat16().double().softmax(1).bfloat16()
    for got in under_every_variant(kernels.softmax, input.bfloat16(), 1):
        torch.testing.assert_close(got, expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_masked_row_leaves_its_neighbours_alone(width, device):
    input = noise(device, 4, width)
    input[0], input[1, :-1], input[2, 1:] = -math.inf, -math.inf, -math.inf
    for got in under_every_variant(kernels.softmax, input, 1):
        torch.testing.assert_close(got, input.softmax(1), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_large_mean_costs_no_digits(width, device):
    centred = (3 * noise(device, 3, width)).round()
    expected = F.layer_norm(centred.double(), (width,)).float()
    for got in under_every_variant(kernels.layer_norm, centred + 2**23, (width,)):
        torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_row_at_the_dtypes_limit_among_ordinary_ones(width, name, dtype, device):
    ordinary = noise(device, 3, width).to(dtype).clamp(-1, 1)
    input = ordinary.clone()
    input[1] *= torch.finfo(dtype).max
    expected = getattr(F, name)(ordinary, (width,), eps=0)
    for got in under_every_variant(getattr(kernels, name), input, (width,), eps=0):
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_outlier_in_first_place_costs_no_digits(width, is_transposed, device):
    input = torch.zeros(width, 4, device=device).T
    input[0, 0], input[1], input[2] = 356.4, noise(device, width), 1e-3 * noise(device, width)
    input[2, 0] = 1e4
    input = input if is_transposed else input.contiguous()
    expected = F.layer_norm(input.double(), (width,)).float()
    for got in under_every_variant(kernels.layer_norm, input, (width,)):
        torch.testing.assert_close(got[[0, 2]], expected[[0, 2]], rtol=2e-5, atol=0)
        torch.testing.assert_close(got, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_fused_norm_sees_the_sum_as_it_is_returned(name, device):
    x, residual = noise(device, 2, 5, 512).bfloat16()
    normed, sums = getattr(kernels, f"add_{name}")(x, residual, (512,))
    assert torch.equal(sums, x + residual)
    assert torch.equal(normed, getattr(kernels, name)(sums, (512,)))


def test_a_float32_residual_and_weight_beside_a_half_input(device):
    x, residual = noise(device, 2, 5, 96)
    weight = x[0]
    normed, sums = kernels.add_rms_norm(x.half(), residual, (96,), weight)
    assert torch.equal(sums, x.half() + residual)
    torch.testing.assert_close(normed, F.rms_norm(sums, (96,), weight))
    expected = F.layer_norm(x.half().float(), (96,), weight).half()
    torch.testing.assert_close(kernels.layer_norm(x.half(), (96,), weight), expected)


def test_the_default_eps_of_rms_norm_is_pytorchs(device):
    input = 1e-4 * noise(device, 3, 64)
    for each in (input, input.bfloat16(), 1e-4 * input.double()):
        torch.testing.assert_close(kernels.rms_norm(each, (64,)), F.rms_norm(each, (64,)))


def test_only_a_weight_or_a_bias_may_be_none(device):
    x = noise(device, 2, 4)
    with pytest.raises(TypeError, match=r"^add_rms_norm: residual must be a tensor"):
        kernels.add_rms_norm(x, None, (4,))
    with pytest.raises(TypeError, match=r"^layer_norm: weight must be a tensor"):
        kernels.layer_norm(x, (4,), False)


def test_a_thousand_lengths_need_few_kernels():
    calls = ((kernels.softmax, torch.empty(64, width), 1) for width in range(1, 1000, 3))
    assert len(default_kernels(calls)) <= 10


def test_eps_may_be_any_real_number(device):
    x = noise(device, 2, 4)
    expected = kernels.layer_norm(x, (4,), eps=0.5)
    assert torch.equal(kernels.layer_norm(x, (4,), eps=numpy.float32(0.5)), expected)
    assert kernels.layer_norm(x, (4,), eps=math.nan).isnan().all()
    assert torch.equal(kernels.layer_norm(x, (4,), eps=0.5), expected)


@pytest.mark.parametrize("offset", range(8))
def test_ragged_rows_at_every_alignment(offset, device):
    for width in (128 + offset, 1001):
        x = noise(device, 9 * width + 8).half()[offset:][: 9 * width].view(9, width)
        for normed, sums in under_every_variant(kernels.add_layer_norm, x, x, (width,), x[0], x[1]):
            assert torch.equal(sums, 2 * x)
            expected = F.layer_norm(2 * x.float(), (width,), x[0].float(), x[1].float())
            torch.testing.assert_close(normed, expected.half())


@pytest.mark.parametrize("shape", [(2, 16, 3, 3), (3, 6, 7, 7), (2, 10, 33, 33)], ids=str)
def test_a_pack_may_straddle_two_channels_of_a_group(shape, device):
    grad, x = noise(device, 2, *shape)
    weight, bias = noise(device, shape[1], 2).T
    assert capture(kernels.group_norm, x, 2, weight, bias).problem.pack == 4
    right = F.group_norm(leaf := x.double().requires_grad_(), 2, weight.double(), bias.double())
    for got in under_every_variant(kernels.group_norm, x, 2, weight, bias):
        torch.testing.assert_close(got, right.float())
    right.backward(grad.double())
    for got in under_every_variant(group_norm_backward, grad, x, 2, weight):
        torch.testing.assert_close(got, leaf.grad.float())


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_rows_with_gaps_may_be_transposed_first(dim, device):
    grad, x = noise(device, 17, 16, 20), noise(device, 20, 17, 16).permute(1, 2, 0)
    right = x.double().softmax(dim)
    slopes = right * (grad - (grad * right).sum(dim, keepdim=True))
    for op, args, wanted in (
        (kernels.softmax, (x, dim), right),
        (partial(softmax_backward, from_input=True), (grad, x, dim), slopes),
    ):
        (got,) = results_under(lambda call: [call.default("turned")], op, *args).values()
        torch.testing.assert_close(got, wanted.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_group_of_one_has_no_gradient(dtype, device):
    grad, x, weight = noise(device, 3, 5, 64).to(dtype)
    for result in under_every_variant(group_norm_backward, grad, x, 64, weight[0]):
        assert not result.any()


@pytest.mark.parametrize(("eps", "scale"), [(1e-5, 1), (1e-5, 1e30), (0.0, 1e-30)])
def test_a_group_norm_has_all_its_gradients_at_any_scale(eps, scale, device):
    grad, x = noise(device, 2, 2, 4, 16)
    given = (x + 5) * scale, *noise(device, 2, 4)
    found = []
    for norm, dtype in ((kernels.group_norm, torch.float32), (F.group_norm, torch.float64)):
        x, weight, bias = (each.detach().to(dtype).requires_grad_() for each in given)
        norm(x, 2, weight, bias, eps).backward(grad.to(dtype))
        found.append([each.float() for each in (x.grad * scale, weight.grad, bias.grad)])
    torch.testing.assert_close(*found)


def test_a_bias_gradient_of_odd_width_does_not_depend_on_the_order_of_warps(device):
    grad, saved = noise(device, 2, 8, 4101)
    forwards = under_every_variant(activation_backward, grad, saved, "gelu")
    with thread_order(reverse=True):
        backwards = under_every_variant(activation_backward, grad, saved, "gelu")
    for (_, first), (_, second) in zip(forwards, backwards, strict=True):
        assert torch.equal(first, second)


def test_a_small_weight_keeps_its_digits_beside_an_offset(device):
    x = torch.ones(2, 64, device=device)
    weight = torch.full((64,), 2.0**-12, device=device, dtype=torch.bfloat16)
    assert (kernels.rms_norm(x, (64,), weight, 0.0, weight_offset=1) == 1 + 2.0**-12).all()
    for given, offset, cause in ((weight, 2, "must be 0 or 1"), (None, 1, "no weight")):
        with pytest.raises(ValueError, match=f"weight_offset is {offset}, and .*{cause}"):
            kernels.rms_norm(x, (64,), given, weight_offset=offset)


def test_the_name_of_a_dtype_is_no_dtype(device):
    x = torch.ones(2, 4, device=device)
    with pytest.raises(TypeError, match=r"dtype must be a torch\.dtype, not 'float32'"):
        kernels.cross_entropy(x, x, dtype="float32")
    with pytest.raises(TypeError, match=r"dtype must be a torch\.dtype, not 'float32'"):
        kernels.group_norm_act(x, 2, dtype="float32")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(3, 0), (0,), (2, 0, 3)], ids=str)
def test_a_loss_over_no_classes_is_pytorchs(shape, reduction, device):
    x = torch.empty(shape, device=device)
    right = torch.nn.functional.cross_entropy(x, x, reduction=reduction)
    got = kernels.cross_entropy(x, x, reduction=reduction)
    torch.testing.assert_close(got, right, equal_nan=True)


def test_a_dtype_that_is_given_by_its_name_is_refused(device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(TypeError, match=r"must be a torch\.dtype, not 'float32'"):
        kernels.linear_cross_entropy(x, x, x[:, 0].long(), dtype="float32")
