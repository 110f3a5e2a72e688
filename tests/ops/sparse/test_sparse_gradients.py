"""What gradient cases cannot say: torch's own sparse tensors as leaves, and second gradients."""

import pytest
import torch

from tuned_kernels import sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")


@pytest.fixture
def dense(device):
    return torch.tensor([[0.0, 2, 1], [1, 1, 0], [3, 0, 1]], device=device)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_leaf_gets_the_gradient_that_torch_sparse_mm_gives(layout, dense):
    ours, theirs = (dense.to_sparse(layout=layout).requires_grad_() for _ in range(2))
    sparse.spmm(ours, dense).square().sum().backward()
    torch.sparse.mm(theirs, dense).square().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_gradients_pass_through_a_sparse_product_and_reused_factors(dense):
    def loss(solve, matrix):
        return solve(matrix, dense[0]).square().sum()

    def ours(matrix, b):
        factors = sparse.splu(sparse.spgemm(matrix, matrix))
        return factors.solve(factors.solve(b), "T")

    def theirs(matrix, b):
        return torch.linalg.solve((matrix @ matrix).T, torch.linalg.solve(matrix @ matrix, b))

    leaf = dense.clone().requires_grad_()
    (got,) = torch.autograd.grad(loss(ours, leaf.to_sparse()), leaf)
    (expected,) = torch.autograd.grad(loss(theirs, leaf), leaf)
    torch.testing.assert_close(got.to_dense(), expected * (dense != 0))


def test_gradients_pass_through_the_assembly_of_a_system(dense):
    def ours(matrix, shift):
        stiffness, mass = sparse.to_csr(matrix), sparse.to_coo(matrix.abs())
        ratio = sparse.div(stiffness, sparse.add(mass, sparse.transpose(mass)))
        system = sparse.sub(stiffness, sparse.mul(ratio, shift))
        return sparse.spsolve(system, dense[0]).sum() + sparse.to_dense(ratio).mul_(2).sum()

    def theirs(matrix, shift):
        matrix = matrix * (dense != 0)
        ratio = matrix / (matrix.abs() + matrix.abs().T + (dense == 0))
        return torch.linalg.solve(matrix - ratio * shift, dense[0]).sum() + 2 * ratio.sum()

    leaves = dense.clone().requires_grad_(), dense.new_tensor(0.3).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves), leaves) for f in (ours, theirs)))


def test_a_second_gradient_is_right_in_the_dense_operand_and_refused_in_the_matrix(dense):
    def twice(solve, matrix):
        b = dense[0].clone().requires_grad_()
        (first,) = torch.autograd.grad(solve(matrix, b).pow(3).sum(), b, create_graph=True)
        return torch.autograd.grad(first.sum(), b)

    A = dense.to_sparse_csr()
    torch.testing.assert_close(twice(sparse.spsolve, A), twice(torch.linalg.solve, dense))
    with pytest.raises(RuntimeError, match="create_graph=True cannot be used"):
        twice(sparse.spsolve, A.requires_grad_())


def test_a_matrix_that_was_written_after_a_product_is_noticed(dense):
    A, x = dense.to_sparse_csr(), dense[0].clone().requires_grad_()
    y = sparse.spmv(A, x)
    A.values().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_parts_of_qr_refuse_a_gradient(dense):
    factors = sparse.qr(dense.to_sparse_csr().requires_grad_())
    with pytest.raises(RuntimeError, match="A requires grad, and R has no backward"):
        _ = factors.R
    with pytest.raises(RuntimeError, match="A requires grad, and apply_q has no backward"):
        factors.apply_q(dense)


@pytest.mark.parametrize("columns", [[1, 0, 1], [0, 0, 1]], ids=["unsorted", "repeated"])
def test_values_that_would_get_each_others_gradients_are_refused(columns, device):
    values = torch.tensor([2.0, 1, 3], device=device, requires_grad=True)
    indices = (torch.tensor(each, device=device) for each in ([0, 2, 3], columns))
    A, x = torch.sparse_csr_tensor(*indices, values, (2, 2)), values.new_tensor([1, 5])
    with pytest.raises(RuntimeError, match="unsorted or repeated indices"):
        sparse.spmv(A, x).sum().backward()
    leaf = A.detach().requires_grad_()
    (found,) = torch.autograd.grad(sparse.spmv(leaf, x).sum(), leaf)
    torch.testing.assert_close(found.values(), x[found.col_indices()])
