"""Reductions, scans, norms and statistics give the answer wherever it fits, forward and backward.

A step on the way may overflow, underflow or round too soon. The answers here are exact, or follow
from scaling an ordinary input by a power of two.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from variants import under_every_variant

import tuned_kernels as kernels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.family("reduce", "rows", "scan", "sorting", "statistics"),
]

INF, NAN = math.inf, math.nan
wide_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def top(dtype):
    """The largest power of two."""
    return 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 1)


def integers(device, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-3, 4, shape, generator=generator).to(device, dtype)


def gradient(function, input, grad=None):
    result = function(leaf := input.detach().requires_grad_())
    grad = torch.ones_like(result) if grad is None else grad
    return torch.autograd.grad(result, leaf, grad)[0]


def assert_close(got, expected, epsilons=8):
    expected = torch.as_tensor(expected, dtype=torch.float64, device=got.device).to(got.dtype)
    rtol = epsilons * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got, expected, rtol=rtol, atol=0, equal_nan=True)


def both_ways(rows):
    """The rows along the inner dimension, and along the outer."""
    return (rows, 1), (rows.T.contiguous(), 0)


@wide_dtypes
def test_a_mean_fits_where_its_sum_does_not(dtype, device):
    input = torch.full((2,), torch.finfo(dtype).max, dtype=dtype, device=device)
    assert kernels.mean(input) == input[0]
    assert kernels.sum(input) == INF
    assert kernels.sum(torch.cat([-input, 2 * input[:1]])) == INF


@wide_dtypes
def test_partial_sums_may_overflow_under_every_variant(dtype, device):
    """Ordinary and tiny rows lie beside the huge ones, and the odd count shifts outer packs."""
    rows = integers(device, 17, 4100, dtype=dtype)
    rows[0::3, :2000], rows[0::3, 2000:4000] = 3, -3
    units = rows.new_tensor([top(dtype) / 2, 1, torch.finfo(dtype).tiny / 64] * 6)[:17]
    for input, dim in both_ways(rows * units[:, None]):
        for got in under_every_variant(kernels.mean, input, dim):
            assert_close(got, rows.sum(1).cpu() / 4100 * units.cpu(), 1)


@wide_dtypes
def test_a_dot_product_whose_terms_do_not_fit(dtype, device):
    huge = torch.tensor([2, 2, 2**-20], dtype=dtype, device=device) * (top(dtype) / 2)
    assert kernels.dot(huge, huge.new_tensor([4, -4, 1])) == huge[2]
    limits = torch.finfo(dtype)
    small = huge.new_full((4096,), math.sqrt(limits.tiny) * math.sqrt(limits.eps) / 4)
    for got in under_every_variant(kernels.dot, small, small):
        assert got.item() == pytest.approx(256 * limits.eps * limits.tiny, rel=1e-6, abs=0)


@wide_dtypes
@pytest.mark.parametrize("name", ["std", "kurtosis"])
def test_a_statistic_at_any_scale_under_every_variant(name, dtype, device):
    rows, op = integers(device, 4, 4100, dtype=dtype), getattr(kernels, name)
    limits = torch.finfo(dtype)
    units = rows.new_tensor([top(dtype) / 2, 1, limits.tiny, math.sqrt(limits.tiny) / 256])
    z = (rows.double() - rows.double().mean(1, True)) / rows.double().std(1, False, True)
    expected = rows.double().std(1) * units if name == "std" else (z**4).mean(1) - 3
    for input, dim in both_ways(rows * units[:, None]):
        for got in under_every_variant(op, input, dim):
            assert_close(got, expected, 64)


def test_a_variance_fits_where_its_sum_of_squares_does_not(device):
    input = torch.tensor([1.0, -1.0] * 50, device=device) * 2.0**63
    assert_close(kernels.var(input, correction=0), 2.0**126)
    assert kernels.var(input * 2.0**64) == INF
    assert kernels.std(torch.tensor([0.0, -0.0], device=device)) == 0


def test_blocks_that_share_a_row_may_differ_in_scale(device):
    """One block's part is exactly zero, and another's squares underflow."""
    input = torch.zeros(20_000, device=device)
    input[-2:] = input.new_tensor([1e-30, -1e-30])
    for got in under_every_variant(kernels.std, input):
        assert_close(got, input.double().std())


@wide_dtypes
def test_products_wherever_they_fit(dtype, device):
    def scanned(*factors):
        input = torch.tensor(factors, dtype=dtype, device=device)
        products = kernels.cumprod(input, 0)
        assert_close(kernels.prod(input), products[-1], 0)
        return products.tolist()

    huge, tiny = top(dtype), torch.finfo(dtype).tiny
    assert scanned(0, *[2] * 4000) == [0] * 4001
    assert scanned(huge, huge, -tiny, tiny) == [huge, INF, -INF, -4]
    assert scanned(tiny, tiny, 3, huge, huge)[2:] == [0, 6 * tiny, 12]
    assert scanned(tiny, tiny, -INF) == [tiny, 0, -INF]
    assert math.isnan(scanned(0, INF)[1])


def test_a_product_returns_to_the_range_many_tiles_later(device):
    rows = torch.tensor([2.0**100] * 5000 + [2.0**-100] * 5000, device=device).repeat(4, 1)
    expected = (rows.double().log2().cumsum(1)).exp2()
    for input, dim in both_ways(rows):
        for got in under_every_variant(kernels.cumprod, input, dim):
            assert_close(got.movedim(dim, 1), expected, 0)


@wide_dtypes
def test_a_running_sum_returns_to_the_range(dtype, device):
    terms = [top(dtype), top(dtype), -top(dtype), -top(dtype), 1]
    input = torch.tensor(terms, dtype=dtype, device=device)
    assert kernels.exclusive_cumsum(input, 0).tolist() == [0, terms[0], INF, terms[0], 0]
    assert kernels.cumsum(input, 0, out=input).tolist() == [terms[0], INF, terms[0], 0, 1]


@pytest.mark.parametrize(("dim", "width"), [(1, 190_000), (0, 36_000)])
def test_a_running_sum_overflows_across_levels_of_tiles(dim, width, device):
    """Each row has its huge elements elsewhere, and subnormal ones before them."""
    rows = integers(device, 4, width).double() * 2.0**-140
    for row, start in zip(rows, (7, width // 2, width - 9000), strict=False):
        row[start:] *= 2.0**255
        row[start : start + 3], row[-4000:-3997] = 2.0**127, -(2.0**127)
    expected = rows.cumsum(1)
    input = rows.float().movedim(1, dim).contiguous()
    for got in under_every_variant(kernels.cumsum, input, dim):
        assert_close(got.movedim(dim, 1), expected, 0)


@wide_dtypes
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_of_a_row_whose_squares_underflow(name, dtype, device):
    rows = integers(device, 3, 64, dtype=dtype)
    input = rows * rows.new_tensor([[torch.finfo(dtype).tiny], [1], [top(dtype) / 2]])
    expected = getattr(F, name)(rows, (64,), eps=0.0)
    torch.testing.assert_close(getattr(kernels, name)(input, (64,), eps=0.0), expected)


@wide_dtypes
def test_a_mean_loss_fits_where_one_loss_does_not(dtype, device):
    logits = torch.tensor([[1, -1], [1, 0], [0, 0], [0, 0]], dtype=dtype, device=device)
    target = torch.ones(4, dtype=torch.int64, device=device)
    assert_close(kernels.cross_entropy(logits * top(dtype), target), 0.75 * top(dtype))


@wide_dtypes
def test_a_quantile_between_the_ends_of_the_range(dtype, device):
    def quantiles(*elements):
        input = torch.tensor(elements, dtype=dtype, device=device)
        return kernels.quantile(input, input.new_tensor([0, 0.25, 0.5, 1]))

    huge = torch.finfo(dtype).max
    assert_close(quantiles(-huge, huge), [-huge, -huge / 2, 0, huge], 1)
    assert quantiles(1, INF).tolist() == [1, INF, INF, INF]
    assert_close(quantiles(-INF, INF), [-INF, NAN, NAN, INF])


def test_the_median_of_no_integers_is_refused(device):
    with pytest.raises(RuntimeError, match="median: input is empty"):
        kernels.median(torch.empty(0, dtype=torch.int64, device=device))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_sorted_sequence_may_end_in_nan(side, device):
    sequence, sought = [1, 2, INF, NAN, NAN, NAN, NAN], [0, 1.5, 2, INF, NAN] * 200
    tensors = (torch.tensor(each, device=device) for each in (sequence, sought))
    for got in under_every_variant(kernels.searchsorted, *tensors, side=side):
        assert got.tolist() == np.searchsorted(sequence, sought, side).tolist()


def test_integers_are_binned_between_edges_with_fractions(device):
    input = torch.arange(5, device=device)
    assert kernels.histc(input, 2, 0.5, 3.9).tolist() == [2, 1]
    assert kernels.histc(input, 1, 0.25, 0.75).tolist() == [0]


@wide_dtypes
def test_variables_at_any_scale(dtype, device):
    rows = integers(device, 4, 700, dtype=dtype)
    root = 2.0 ** (math.log2(top(dtype)) // 2 - 1)
    units = rows.new_tensor([[top(dtype) / 2], [torch.finfo(dtype).tiny], [root], [4 / root]])
    got = kernels.corrcoef(rows * units)
    torch.testing.assert_close(got, rows.corrcoef())
    expected = rows.double().cov() * (units.double() * units.double().T)
    assert_close(kernels.cov(rows * units)[2:, 2:], expected[2:, 2:], 256)


@pytest.mark.parametrize("importance", [1, 1e-300, 1e300])
def test_weights_at_any_scale_and_an_outlier_that_has_none(importance, device):
    input = torch.tensor([[-1e308, 1, 2, 4], [0.1] * 4, [1e300] * 4], dtype=torch.float64)
    weights = input.new_tensor([0, 1, 3, 2])
    got = kernels.cov(input.to(device), aweights=weights.to(device) * importance)
    expected = torch.zeros(3, 3, dtype=torch.float64)
    expected[0, 0] = torch.cov(input[0, 1:], aweights=weights[1:])
    assert_close(got, expected)


@pytest.mark.parametrize(("mean", "dtype"), [(2**53, torch.float64), (2**62, torch.int64)], ids=str)
def test_a_covariance_about_a_mean_that_no_double_holds(mean, dtype, device):
    assert kernels.cov(torch.tensor([mean, mean + 2], dtype=dtype, device=device)) == 2


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bfloat16, 300), (torch.float32, 1e9), (torch.float64, 1e300)]
)
def test_the_gradient_of_logsumexp_is_not_made_from_its_result(dtype, value, device):
    input = torch.tensor([[value, value], [INF, 1]], dtype=dtype, device=device)
    assert_close(gradient(lambda x: kernels.logsumexp(x, 1), input), [[0.5, 0.5], [NAN, 0]], 0)


@half_dtypes
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_gradient_of_a_confident_softmax(name, dtype, device):
    input = torch.tensor([7, 0, -12.3], dtype=dtype, device=device)
    grad = input.new_tensor([1000, 0, 0])
    expected = gradient(lambda x: getattr(torch, name)(x, 0), input.double(), grad.double())
    assert_close(gradient(lambda x: getattr(kernels, name)(x, 0), input, grad), expected, 2)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
def test_an_incoming_gradient_near_the_top_of_the_range(name, device):
    input = torch.tensor([[0.0, 1, 3, 2]] * 2, device=device) * (16 if "norm" in name else 0.25)
    grad = input.new_tensor([[3e38, 3e38, 3e38, -1e38], [1e-30, 2e-30, 4e-30, -1e-30]])
    rest = [(4,)] if "norm" in name else [1]
    expected = gradient(lambda x: getattr(F, name)(x, *rest), input.double(), grad.double())
    assert_close(gradient(lambda x: getattr(kernels, name)(x, *rest), input, grad), expected, 256)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_a_float32_bias_beside_a_half_input_gets_a_float32_gradient(name, device):
    input, bias = integers(device, 9, 8, dtype=torch.float16), torch.zeros(8, device=device)
    op, extent = getattr(kernels, name), (8,) if name == "layer_norm" else 1
    got = gradient(lambda bias: op(input, extent, None, bias), bias, torch.full_like(input, 8200))
    assert got.tolist() == [9 * 8200] * 8


def test_the_gradient_of_a_mean_in_a_narrower_dtype(device):
    input = torch.zeros(3, device=device)
    grad = torch.tensor(2.0**-24, dtype=torch.float16, device=device)
    got = gradient(lambda x: kernels.mean(x, dtype=torch.float16), input, grad)
    assert_close(got, [2.0**-24 / 3] * 3)


@wide_dtypes
def test_the_gradient_of_std_at_any_scale_and_any_mean(dtype, device):
    limits, row = torch.finfo(dtype), torch.tensor([-3, 3, 3, 2], dtype=dtype, device=device)
    input = torch.stack([row * (top(dtype) / 2), row * limits.tiny, row + 1.5 / limits.eps])
    expected = gradient(torch.std, row.double()).expand(3, 4)
    assert_close(gradient(lambda x: kernels.std(x, 1), input), expected)


def test_the_gradient_of_a_std_that_overflows_float16(device):
    input = torch.tensor([6e4, -6e4], dtype=torch.float16, device=device)
    assert_close(gradient(kernels.std, input), [0.5**0.5, -(0.5**0.5)], 1)


@wide_dtypes
def test_a_factors_gradient_is_the_product_of_the_others(dtype, device):
    huge, tiny = top(dtype), torch.finfo(dtype).tiny
    rows = {
        (huge, 4, 0.25): [1, huge / 4, INF],
        (huge, -huge, 0.5): [-huge / 2, huge / 2, -INF],
        (tiny, tiny, 3): [3 * tiny, 3 * tiny, 0],
        (0, huge, 0.5): [huge / 2, 0, 0],
        (0, huge, huge): [INF, 0, 0],
        (0, 0, 2): [0, 0, 0],
        (-INF, 2, -3): [-6, INF, -INF],
        (INF, -tiny, tiny): [0, INF, -INF],
        (INF, 0, 2): [0, INF, NAN],
        (NAN, 2, 3): [6, NAN, NAN],
    }
    input = torch.tensor([*rows], dtype=dtype, device=device)
    assert_close(gradient(lambda x: kernels.prod(x, 1), input), [*rows.values()], 2)
    small = gradient(kernels.prod, input.new_full((3,), huge), input.new_tensor(tiny / 4))
    assert_close(small, [huge / 2] * 3, 2)


@pytest.mark.parametrize("name", ["prod", "var", "std", "skew", "logsumexp"])
def test_second_gradients_survive_the_scaling(name, device):
    input = torch.tensor([[0.5, -2, 3.25], [1.5, 0.75, -1]], dtype=torch.float64, device=device)
    op = getattr(kernels, name)
    assert torch.autograd.gradgradcheck(lambda x: op(x, 1), input.requires_grad_())
