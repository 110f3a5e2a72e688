"""The reductions' promises that go beyond their specs' bounds, and the forms that those omit."""

import math

import pytest
import torch
from variants import default_kernels, under_every_configuration, under_every_variant

import tuned_kernels as kernels


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((70_001,), 0),
        ((37, 67), 1),
        ((2100, 36), 0),
        ((3, 701, 5), 1),
        ((2, 300, 259), 1),
        ((5, 3, 1028), (0, 2)),
    ],
    ids=str,
)
def test_every_configuration_counts_each_element_once(shape, dim, device):
    input = (4 * noise(device, *shape)).round()
    for label, got in under_every_configuration(kernels.sum, input, dim):
        assert torch.equal(got, input.sum(dim)), label


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8], ids=str)
def test_outer_rows_are_read_at_every_misalignment(dtype, device):
    """Each extreme lies in another column, the first and the last among them."""
    for offset, rows in zip(range(8), range(41, 57, 2), strict=True):
        memory = torch.zeros(offset + 33 * rows, dtype=dtype, device=device)
        input = memory[offset:].view(33, rows)
        columns = torch.arange(rows, device=device) % 33
        input.scatter_(0, columns[None], 1)
        assert torch.equal(kernels.argmax(input, 0), columns)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_the_first_extreme_wins_under_every_variant(dim, device):
    input = noise(device, 4, 20_003).round().clamp(max=2)
    input[1, 9000::7] = math.nan
    for each in (input, input[2:], input.T, input.T.contiguous()):
        for got in under_every_variant(kernels.argmax, each, dim):
            assert torch.equal(got, each.argmax(dim))


@pytest.mark.parametrize("name", ["var", "std", "skew", "kurtosis"])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_large_mean_costs_no_digits(name, dim, device):
    """Integers near 2^23 are exact in float32, so the shift changes nothing that is computed."""
    centred, op = (3 * noise(device, 8, 5000)).exp2().round(), getattr(kernels, name)
    centred = centred if dim else centred.T.contiguous()
    expected = op(centred.double(), dim).float()
    for got in under_every_variant(op, centred + 2**23, dim):
        torch.testing.assert_close(got, expected, rtol=2e-6, atol=0)


def test_skew_and_kurtosis_are_scipys(device):
    """The sample's central moments are 10, 36 and 278.8."""
    sample = torch.tensor([1, 2, 3, 4, 10], dtype=torch.float64, device=device)
    skew = 36 / 10**1.5
    assert kernels.skew(sample).item() == pytest.approx(skew)
    assert kernels.skew(sample, bias=False).item() == pytest.approx(skew * 20**0.5 / 3)
    assert kernels.kurtosis(sample).item() == pytest.approx(-0.212)
    assert kernels.kurtosis(sample, fisher=False).item() == pytest.approx(2.788)
    assert kernels.kurtosis(sample, bias=False).item() == pytest.approx(3.152)
    assert kernels.kurtosis((sample * 1e30).float()).item() == pytest.approx(-0.212, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "identity"),
    {"sum": 0, "prod": 1, "any": 0, "all": 1, "logsumexp": -math.inf}.items(),
)
def test_an_empty_dimension_gives_the_identity(name, identity, device):
    assert getattr(kernels, name)(torch.empty(2, 0, device=device), 1).tolist() == [identity] * 2


@pytest.mark.parametrize("name", ["mean", "var", "std", "skew", "kurtosis"])
def test_a_statistic_of_nothing_is_nan(name, device):
    assert getattr(kernels, name)(torch.empty(2, 0, device=device), 1).isnan().all()


@pytest.mark.parametrize("name", ["max", "min", "amax", "amin", "argmax", "argmin"])
@pytest.mark.parametrize("dims", [(), (1,)])
def test_an_extreme_of_nothing_is_pytorchs_error(name, dims, device):
    empty = torch.empty(2, 0, device=device)
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        getattr(torch, name)(empty, *dims)
    with pytest.raises(theirs.type, match=rf"^{name}: input of shape \[2, 0\]"):
        getattr(kernels, name)(empty, *dims)


def test_the_less_usual_forms(device):
    x = noise(device, 3, 8)
    assert torch.equal(kernels.max(x, -x), x.abs())
    assert torch.equal(kernels.min(x, other=-x), -x.abs())
    assert torch.equal(kernels.max(x, 1).indices, x.argmax(1))
    assert torch.equal(kernels.any(x > 0, ()), x > 0)
    torch.testing.assert_close(kernels.var(x, False), x.var(False))
    torch.testing.assert_close(kernels.sum(x, [0, 1], True), x.sum([0, 1], True))
    torch.testing.assert_close(kernels.logsumexp(x.long(), 1), x.long().logsumexp(1))


def test_a_thousand_lengths_need_few_kernels():
    for dim in (0, 1):
        calls = ((kernels.sum, torch.empty(64, width), dim) for width in range(1, 1000, 3))
        assert len(default_kernels(calls)) <= 10


def test_a_cached_plan_lets_no_bad_dim_through(device):
    x = noise(device, 3, 8)
    kernels.sum(x, (1,))
    with pytest.raises(TypeError, match=r"^sum: dim must be"):
        kernels.sum(x, (1.0,))


def test_logsumexp_of_integers_is_computed_in_the_dtype_of_out(device):
    x, out = torch.arange(4, device=device) + 2**30, torch.empty((), device=device).double()
    torch.testing.assert_close(
        kernels.logsumexp(x, 0, out=out), x.double().logsumexp(0), rtol=1e-15, atol=0
    )


def test_indices_lose_no_gradient(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    assert kernels.argmax(x).item() == 1
    assert kernels.argsort(x).tolist() == kernels.searchsorted(x, x).tolist() == [0, 1]
