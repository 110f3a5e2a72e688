"""Each form of the ops whose rules have several, where the checker's few cases may miss one."""

import pytest
import torch
import torch.nn.functional as F

import tuned_kernels as kernels


def require_same_gradients(ours, theirs, *given, device):
    found = []
    for function in (ours, theirs):
        leaves = [each.to(device, copy=True).requires_grad_() for each in given]
        result = function(*leaves)
        grad = torch.randn(result.shape, dtype=result.dtype, generator=torch.manual_seed(1))
        found.append(torch.autograd.grad(result, leaves, grad.to(device), materialize_grads=True))
    torch.testing.assert_close(*found, equal_nan=True)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.manual_seed(0))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(mode, device):
    for pad in ((2, 3, 1, 2), (-1, 3, 2, -1)):
        require_same_gradients(
            lambda x, pad=pad: kernels.pad(x, pad, mode),
            lambda x, pad=pad: F.pad(x, pad, mode),
            normal(2, 4, 5),
            device=device,
        )


def test_cumprod_with_zeros_and_a_product_that_underflows(device):
    x = torch.tensor([[2, 0, 3, 4], [2, 0, 0, 4], [0, 1, 2, 3], [1e-30, 1e-30, 1e30, 2]])
    require_same_gradients(
        lambda x: kernels.cumprod(x, 1), lambda x: x.double().cumprod(1).float(), x, device=device
    )
    leaf = x.to(device).requires_grad_()
    with pytest.raises(RuntimeError, match="where a factor is 0"):
        torch.autograd.grad(kernels.cumprod(leaf, 1).sum(), leaf, create_graph=True)


@pytest.mark.parametrize("way", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantile(way, device):
    x, q = normal(9, 3), torch.tensor([0, 0.3, 0.5625, 1])
    require_same_gradients(
        lambda x, q: kernels.quantile(x, q, 0, interpolation=way),
        lambda x, q: torch.quantile(x, q, 0, interpolation=way),
        *(x, q),
        device=device,
    )


@pytest.mark.parametrize("correction", [0, 2])
def test_cov_with_both_weights(correction, device):
    options = {"correction": correction, "fweights": torch.arange(7, device=device)}
    require_same_gradients(
        lambda x, weights: kernels.cov(x, aweights=weights, **options),
        lambda x, weights: torch.cov(x, aweights=weights, **options),
        *(normal(3, 7), normal(7).abs()),
        device=device,
    )


@pytest.mark.parametrize("dim", [None, 1])
def test_repeat_interleave_by_counts(dim, device):
    repeats = torch.tensor([2, 0, 3] * (1 if dim else 2), device=device)
    require_same_gradients(
        lambda x: kernels.repeat_interleave(x, repeats, dim),
        lambda x: torch.repeat_interleave(x, repeats, dim),
        normal(2, 3),
        device=device,
    )


@pytest.mark.parametrize(("name", "count"), [("sqrt", 1), ("exp", 1), ("log", 1), ("pow", 2)])
def test_complex_functions(name, count, device):
    given = normal(count, 8, dtype=torch.complex64)
    require_same_gradients(getattr(kernels, name), getattr(torch, name), *given, device=device)
