"""A weight or a scale for each matrix of a batch, and the tanh form of GELU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tuned_kernels as kernels
from tuned_kernels.products import layers
from tuned_kernels.runtime.planning.introspection import capture


@pytest.mark.parametrize("x_shape", [(3, 3, 4), (3, 4), (4,), (2, 1, 3, 4)], ids=str)
@pytest.mark.parametrize("step", ["gelu_tanh", "relu", None, "residual"])
def test_each_matrix_has_its_own_layer(x_shape, step, device):
    """There are as many rows as layers, so a bias that went by rows would fit too."""
    shapes = x_shape, (3, 5, 4), (3, 5), (5,)
    given = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    x, weight, bias, residual = given
    inputs = x.unbind(-3) * (3 // x.shape[-3]) if x.ndim > 2 else [x] * 3
    each = map(F.linear, inputs, weight, bias)
    expected = torch.stack(list(each), -min(x.ndim + 1, 3))
    if step == "residual":
        got, expected = kernels.linear_residual(x, weight, residual, bias), expected + residual
    else:
        activate = {"gelu_tanh": torch.nn.GELU("tanh"), "relu": F.relu, None: torch.clone}[step]
        got, expected = kernels.linear_act(x, weight, bias, step), activate(expected)
        with torch.no_grad():  # Under autograd, the activation may be a step of its own.
            torch.testing.assert_close(kernels.linear_act(x, weight, bias, step), expected)
    torch.testing.assert_close(got, expected)
    incoming = torch.randn_like(got)
    ours, theirs = (
        torch.autograd.grad(y, given, incoming, allow_unused=True) for y in (got, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_linear_itself_still_takes_one_weight():
    with pytest.raises(RuntimeError, match="weight must be a matrix or a vector"):
        kernels.linear(torch.ones(2, 3, 4), torch.ones(2, 5, 4))


def test_a_scale_cannot_vary_along_the_depth():
    a, one = torch.ones(2, 4, 4).to(torch.float8_e4m3fn), torch.ones(())
    with pytest.raises(RuntimeError, match=r"scale_a must .* \[2, 4, 1\]"):
        kernels.scaled_mm(a, a, torch.ones(2, 1, 4), one)


def test_a_batch_of_float8_is_not_handed_to_pytorch():
    a, one = torch.empty(2, 32, 32, dtype=torch.float8_e4m3fn), torch.ones(())
    with mock.patch.object(layers, "_has_float8", return_value=True):
        assert capture(kernels.scaled_mm, a[0], a[0].T, one, one).problem.has_vendor
        for pair in ((a, a.mT), (a, a[0].T), (a[0], a.mT)):
            assert not capture(kernels.scaled_mm, *pair, one, one).problem.has_vendor
