"""Gradients at the matrices that the specs' gradient cases leave out."""

import pytest
import torch

from tuned_kernels import linalg


def gradient(function, a):
    leaf = a.detach().requires_grad_()
    return torch.autograd.grad(function(leaf).sum(), leaf)[0]


def test_the_gradient_of_a_singular_determinant_is_its_cofactors(device):
    a = torch.tensor([[[1.0, 2], [2, 4]], [[1, 2], [3, 4]], [[0, 0], [0, 0]]], device=device)
    cofactors = a.flip(1, 2) * torch.tensor([[1, -1], [-1, 1]], device=device)
    torch.testing.assert_close(gradient(linalg.det, a), cofactors)


def test_repeated_values_have_a_gradient_where_their_vectors_are_not_used(device):
    a = 2 * torch.eye(3, device=device)
    torch.testing.assert_close(gradient(lambda x: linalg.eigh(x)[0].square(), a), 2 * a)
    torch.testing.assert_close(gradient(lambda x: linalg.svd(x)[1].square(), a), 2 * a)


def test_a_pseudo_inverse_and_a_fit_of_low_rank_have_pytorchs_gradients(device):
    a = torch.outer(torch.arange(1.0, 5), torch.tensor([1.0, -2, 2]))
    b = torch.arange(8.0).view(4, 2)
    right = gradient(lambda x: torch.linalg.pinv(x, rtol=1e-4) @ b, a).to(device)
    a, b = a.to(device), b.to(device)
    torch.testing.assert_close(gradient(lambda x: linalg.pinv(x, rtol=1e-4) @ b, a), right)
    torch.testing.assert_close(gradient(lambda x: linalg.lstsq(x, b, 1e-4)[0], a), right)


@pytest.mark.parametrize("mode", ["r", "complete"])
def test_a_qr_without_a_gradient_says_which_mode_has_one(mode, device):
    with pytest.raises(RuntimeError, match=r'has no backward.*mode="reduced"'):
        gradient(lambda x: linalg.qr(x, mode)[1], torch.eye(3, 2, device=device))


def test_a_solve_has_a_second_gradient(device):
    a = torch.tensor([[2.0, 1], [0.5, 3]], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: linalg.solve(x, x.mT), a, fast_mode=True)


def test_a_nan_beside_a_singular_determinant_spoils_only_its_own_gradient(device):
    a = torch.tensor([[[1.0, 2], [2, 4]], [[1, torch.nan], [3, 4]]], device=device)
    cofactors = torch.tensor([[[4, -2], [-2, 1]], [[torch.nan] * 2] * 2], device=device)
    torch.testing.assert_close(gradient(linalg.det, a), cofactors, equal_nan=True)
