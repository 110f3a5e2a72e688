"""What the specs of LU and QR cannot say: fill, reuse, deep trees, limits and range."""

from unittest import mock

import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

from conformance.specs.sparse.reference import to_torch
from tuned_kernels import sparse
from tuned_kernels.sparse.multifrontal import analysis, ordering, structure

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")
LinAlgError = torch.linalg.LinAlgError


def csr(matrix, device, dtype=torch.float64):
    return to_torch(scipy.sparse.csr_array(matrix), torch.sparse_csr, dtype, torch.int64, device)


def differences(side):
    """Along each edge of a square grid."""
    line = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    eye = scipy.sparse.eye_array(side)
    pair = scipy.sparse.kron(line, eye, "csr"), scipy.sparse.kron(eye, line, "csr")
    return scipy.sparse.vstack(pair)


def laplacian(side):
    return differences(side).T @ differences(side)


def bordered(matrix):
    """With the constraint that the unknowns add up to zero."""
    ones = numpy.ones((matrix.shape[0], 1))
    return scipy.sparse.block_array([[matrix, ones], [ones.T, None]])


def at_random(matrix, dtype=float):
    """The same pattern, with values that call for pivoting."""
    matrix = scipy.sparse.csr_array(matrix).astype(dtype)
    matrix.data = numpy.random.default_rng(0).normal(size=matrix.data.view(float).size).view(dtype)
    return matrix


def randn(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(1)).to(device)


def sizes_of(matrix, stretches=True):
    places = ordering.Places(matrix.shape, *(x.astype(int) for x in matrix.tocsr().tocoo().coords))
    matched = ordering.matched_rows(places)
    return analysis.analyse(places, matched, stretches=stretches, admit=lambda sizes: None)[0]


def test_a_mesh_fills_in_at_most_twice_as_much_as_in_scipy():
    matrix = laplacian(200) + scipy.sparse.eye_array(200**2)
    theirs = scipy.sparse.linalg.splu(matrix.tocsc())
    assert sizes_of(matrix).stored <= 2 * (theirs.L.nnz + theirs.U.nnz)


def test_a_full_row_adds_little_fill():
    assert sizes_of(bordered(laplacian(100))).stored < 1.5 * sizes_of(laplacian(100)).stored


def test_many_rows_with_the_same_columns_leave_the_order_as_good():
    once = scipy.sparse.vstack((differences(40), scipy.sparse.eye_array(40**2)))
    sizes = sizes_of(scipy.sparse.vstack([once] * 150), stretches=False)
    assert sizes.stored < 2 * analysis.PANEL * 150 * once.shape[0]


@pytest.mark.parametrize("trans", "NTH")
def test_a_deep_tree_with_a_stretched_row_is_solved(trans, device):
    A = csr(at_random(bordered(laplacian(14)), complex), device, torch.complex128)
    B, dense = randn(device, len(A), 2, dtype=A.dtype), A.to_dense()
    system = {"N": dense, "T": dense.T, "H": dense.mH}[trans]
    torch.testing.assert_close(sparse.splu(A).solve(B, trans), torch.linalg.solve(system, B))


def test_q_is_orthonormal_and_r_is_triangular(device):
    A = csr(at_random(scipy.sparse.vstack([differences(7)] * 3), complex), device, torch.complex128)
    factors, eye = sparse.qr(A), torch.eye(49, dtype=A.dtype, device=device)
    Q, R, B = factors.apply_q(eye), factors.R.to_dense(), randn(device, len(A), dtype=A.dtype)
    assert torch.equal(R, R.triu())
    torch.testing.assert_close(Q.mH @ Q, eye)
    torch.testing.assert_close(Q @ R, A.to_dense()[:, factors.permutation])
    torch.testing.assert_close(factors.apply_q(B, adjoint=True), Q.mH @ B)
    with pytest.raises(TypeError, match="adjoint must be a bool, not str"):
        factors.apply_q(B, adjoint="N")


def test_new_values_get_new_pivots_and_no_new_analysis(device):
    first, second = (
        csr(x, device, torch.float32) for x in ([[1, 1e-9], [1e-9, 1]], [[1e-9, 1], [1, 1]])
    )
    b, factors = torch.tensor([1.0, 2.0], device=device), sparse.splu(first)
    with mock.patch.object(structure, "analyse", side_effect=AssertionError):
        again = factors.refactor(second.to_sparse_coo())
    assert (again.solve(b).tolist(), factors.solve(b).tolist()) == ([1, 1], [1, 2])
    with pytest.raises(RuntimeError, match="A must have its entries in the 4 places"):
        factors.refactor(csr(numpy.eye(2), device, torch.float32))
    with pytest.raises(RuntimeError, match=r"must have shape \[2, 2\]"):
        factors.refactor(csr(numpy.eye(3), device, torch.float32))
    with pytest.raises(ValueError, match="trans is 'C'"):
        factors.solve(b, "C")


def test_factors_run_between_compiled_graphs(device):
    factors = sparse.splu(csr([[0, 2], [4, 0]], device, torch.float32))
    step = torch.compile(lambda b: factors.solve(b * 2) + factors.shape[0], backend="eager")
    assert step(torch.tensor([1.0, 4.0], device=device)).tolist() == [4, 3]


def test_fill_that_cannot_fit_is_refused_before_it_is_listed(device):
    side = 1 << 19
    tall = scipy.sparse.vstack((scipy.sparse.eye_array(side), numpy.ones((1, side))))
    with (
        mock.patch.object(analysis, "_other_columns", side_effect=AssertionError),
        pytest.raises(torch.OutOfMemoryError, match=r"A would fill in to 274,[\d,]+ numbers"),
    ):
        sparse.qr(csr(tall, device, torch.float32))


def test_a_vast_shape_is_refused_at_once(device):
    A = torch.sparse_coo_tensor([[0], [0]], [1.0], (2**30, 2**30), device=device)
    with pytest.raises(RuntimeError, match="must be at most 134,217,728"):
        sparse.splu(A)


def test_a_rank_that_only_rounding_fills_is_refused_unless_rtol_is_zero(device):
    A = csr(differences(9), device, torch.float32)
    b = randn(device, len(A), dtype=A.dtype)
    with pytest.raises(LinAlgError, match="rank-deficient to within rtol: the others span column"):
        sparse.lstsq(A, b)
    with pytest.raises(LinAlgError, match="the others span row"):
        sparse.lstsq(A.t(), b[:81])
    close = csr([[1, 1], [0, 2.0**-30]], device, torch.float32)
    assert sparse.lstsq(close, close.to_dense()[:, 1], rtol=0).tolist() == [0, 1]
    with pytest.raises(ValueError, match="rtol is -1"):
        sparse.qr(A, rtol=-1)


@pytest.mark.parametrize("solve", [sparse.spsolve, sparse.lstsq])
def test_columns_may_have_any_scale_and_nan_is_no_error(solve, device):
    matrix, scales = numpy.array([[0, 2, 1], [1, 1, 0], [3, 0, 1]]), [1e30, 1e-30, 1]
    b = torch.tensor([3.0, 2, 4], device=device)
    x = solve(csr(matrix * scales, device, torch.float32), b)
    torch.testing.assert_close(x * x.new_tensor(scales), torch.ones_like(x))
    assert solve(csr(matrix * [1, numpy.nan, 1], device, torch.float32), b).isnan().any()
