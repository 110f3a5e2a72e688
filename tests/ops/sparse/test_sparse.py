"""What the sparse specs cannot say: vast shapes, limits, waiting, recording and tuning."""

import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from calls import trials
from torch.utils._python_dispatch import TorchDispatchMode
from variants import under_every_variant

import conformance
import tuned_kernels as kernels
from conformance.engine.devices import indexed
from conformance.engine.forcing import ForcedConfig, ForcedFunction
from conformance.engine.trial import Trial
from conformance.spec import find_spec
from conformance.specs.sparse import products
from tuned_kernels import sparse
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.tuning.workload import Entry, decode, encode
from tuner.benchmarks import Tensors
from tuner.benchmarks.sparse import csr, even, skewed
from tuner.measure.worker import TimingWorker
from tuner.workloads import entries, sources
from tuner.workloads.catalog import Catalog

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")


def coo(rows, columns, values, shape, device):
    indices, values = torch.tensor([rows, columns]), torch.as_tensor(values, dtype=torch.float32)
    return sparsity.assemble(torch.sparse_coo, shape, indices.to(device), values.to(device))


def listed(matrix):
    return [part.tolist() for part in sparsity.parts(matrix)]


def wait_for(call):
    call()
    kernels.synchronize()


def test_unsorted_and_repeated_entries_add_up(device):
    matrix = coo([2, 0, 2], [1, 0, 1], [1, 2, 4], (3, 2), device)
    assert listed(sparse.coalesce(matrix)) == [[[0, 2], [0, 1]], [2, 5]]
    assert listed(sparse.to_csr(matrix)) == [[0, 1, 1, 2], [0, 1], [2, 5]]
    assert sparse.to_dense(matrix).tolist() == [[2, 0], [0, 0], [0, 5]]


def test_entries_that_cancel_stay_stored_and_are_not_counted(device):
    matrix = coo([0, 1], [1, 0], [3, 0], (2, 2), device)
    assert listed(sparse.sub(matrix, matrix)) == [[[0, 1], [1, 0]], [0, 0]]
    assert sparse.count_nonzero(matrix).item() == 1


def test_repeated_halves_are_added_in_float32(device):
    ones = coo([0] * 5000 + [1], [0] * 5000 + [1], [1] * 5001, (2, 2), device).half()
    assert sparse.to_dense(ones).tolist() == [[5000, 0], [0, 1]]
    assert sparse.diagonal(ones).tolist() == [5000, 1]


@pytest.mark.parametrize("solve", [sparse.cg, sparse.bicgstab, sparse.gmres])
@pytest.mark.parametrize(
    ("of_a", "of_b"), [(1, 1e-200), (1, 1.5e308), (1e200, 1), (1e-200, 1)], ids=str
)
def test_a_solver_minds_no_scale(solve, of_a, of_b, device):
    a = torch.eye(8, dtype=torch.float64, device=device).roll(1, 0)
    a, b = 4 * a @ a.T - a - a.T, torch.linspace(0.5, 1, 8, dtype=a.dtype, device=device)
    plain = solve(a.to_sparse_csr(), b, 0.3 * b)
    scaled = solve((a * of_a).to_sparse_csr(), b * of_b, 0.3 * b * of_b / of_a)
    assert (scaled.converged, scaled.iterations) == (True, plain.iterations)
    torch.testing.assert_close(scaled.x * of_a / of_b, plain.x)


def test_a_solution_that_overflows_has_not_converged(device):
    found = sparse.cg(coo([0], [0], [0.01], (1, 1), device), torch.tensor([3e38], device=device))
    assert (found.converged, found.residual) == (False, math.inf)


@pytest.mark.parametrize("use", [sparse.to_dense_24, sparse.matmul_24])
def test_positions_that_were_spoilt_are_refused(use, device, synchronous):
    pruned = sparse.prune_24(torch.ones(19, 20, device=device))
    others = [torch.ones(20, 3, device=device)] if use is sparse.matmul_24 else []
    use(pruned, *others)
    pruned.positions[1, 2] = 0x44444454
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"{use.__name__}: input\.positions\[1, 2\] names"):
            use(pruned, *others)


def test_to_dense_keeps_a_subnormal_number(device):
    assert sparse.to_dense(coo([0], [0], [2.0**-140], (1, 1), device)).item() == 2.0**-140


def test_memory_follows_the_entries_and_not_the_shape(device):
    wide = 2**40
    a = coo([0, 2, 2], [wide - 1, 5, wide - 1], [1, 2, 3], (3, wide), device)
    b = coo([2, 1], [wide - 1, 2**33], [10, 20], (3, wide), device)
    assert listed(sparse.add(sparse.to_csr(a), b)) == [
        [0, 1, 2, 4],
        [wide - 1, 2**33, 5, wide - 1],
        [1, 20, 2, 13],
    ]
    assert listed(sparse.mul(a, b)) == [[[2], [wide - 1]], [30]]
    assert listed(sparse.transpose(a)) == [[[5, wide - 1, wide - 1], [2, 0, 2]], [2, 1, 3]]
    left = coo([0, 0], [0, 2], [1, 2], (1, 3), device)
    assert listed(sparse.spgemm(left, a)) == [[[0, 0], [5, wide - 1]], [4, 7]]
    assert sparse.to_csr(a, index_dtype=torch.int32).col_indices().dtype is torch.int64


def test_a_row_of_a_product_may_be_longer_than_a_block_holds(device):
    left, right = torch.ones(2, 3, device=device), torch.ones(3, 3000, device=device)
    product = sparse.spgemm(left.to_sparse_csr(), right.to_sparse_csr())
    assert torch.equal(product.to_dense(), left @ right)


@pytest.mark.parametrize("width", [(), (8,)])
@pytest.mark.parametrize(
    ("pointers", "columns"),
    [
        ([0, 2, 9, 4], [0, 1, 2, 0]),
        ([1, 2, 3, 4], [0, 1, 2, 0]),
        ([0, 1, 2, 3], [0, 1, 2, 0]),
        ([0, 1, 2, 4], [0, -1, 2, 0]),
    ],
)
@pytest.mark.usefixtures("synchronous")
def test_every_variant_reports_a_bad_matrix_and_the_next_call_works(
    pointers, columns, width, device
):
    parts = (torch.tensor(each, device=device) for each in (pointers, columns, [1.0] * 4))
    bad, good = sparsity.assemble(torch.sparse_csr, (3, 3), *parts), torch.eye(3, device=device)
    op, other = sparse.spmm if width else sparse.spmv, torch.ones(3, *width, device=device)
    call = capture(op, good.to_sparse_csr(), other)
    with pytest.raises(IndexError, match="of input"):
        wait_for(lambda: op(bad, other))
    for variant in call.variants:
        forced = ForcedFunction(
            op, ForcedConfig(call.op.name, variant, call.default(variant).config)
        )
        with pytest.raises(IndexError, match="of input"):
            wait_for(lambda forced=forced: forced(bad, other))
    assert torch.equal(op(good.to_sparse_csr(), other), other)


@pytest.mark.usefixtures("synchronous")
def test_to_dense_reports_a_bad_index(device):
    with pytest.raises(IndexError, match=r"sparse\.to_dense: .* input: index 7 .* size 2"):
        wait_for(lambda: sparse.to_dense(coo([0], [7], [1], (2, 2), device)))


def test_a_row_that_crosses_many_tiles_is_exact_in_every_variant(device):
    lengths = torch.tensor([0, 3, 3000, *[0] * 2990, 1, 900, 0, 0, 2, 0, 0])
    matrix = sparsity.with_values(csr(Tensors(device), lengths), torch.ones_like)
    for result in under_every_variant(sparse.spmv, matrix, torch.ones(3000, device=device)):
        assert result.tolist() == lengths.tolist()


class Reads(TorchDispatchMode):
    count = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **kwargs or {})


def test_the_skew_is_learnt_once_and_is_in_the_key(device):
    x, keys = torch.ones(512, device=device), []
    for lengths in (even(512, 4), torch.tensor([512, *[3] * 511])):
        matrix, reads = csr(Tensors(device), lengths), []
        for each in (matrix, matrix, sparsity.with_values(matrix, torch.abs)):
            with Reads() as seen:
                sparse.spmv(each, x)
            reads.append(seen.count)
        assert reads == [1, 0, 0]
        keys.append(json.loads(capture(sparse.spmv, matrix, x).key.sizes))
    assert [(each["mean"], each["skew"]) for each in keys] == [(4, 1), (4, 128)]
    assert kernels.explain(sparse.spmv, matrix, x).variant == "balanced"


@pytest.mark.gpu
def test_a_product_can_be_captured_in_a_graph_even_at_first_sight():
    t = Tensors(torch.device("cuda"))
    matrix, x = csr(t, skewed(4096)), torch.ones(4096, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = sparse.spmv(matrix, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, matrix @ x, atol=1e-3, rtol=1e-4)


def test_matmul_picks_the_sparse_product(device):
    a = torch.tensor([[1.0, 0], [2, 3]], device=device)
    matrix = a.to_sparse_csr()
    for pair in ((matrix, a[1]), (a[1], matrix), (matrix, a), (a, matrix), (matrix, matrix)):
        expected = pair[0].to_dense() @ pair[1].to_dense()
        assert torch.equal(kernels.matmul(*pair).to_dense(), expected)
    with pytest.raises(NotImplementedError, match="matmul: out"):
        kernels.matmul(matrix, a, out=a.clone())


def test_an_op_with_no_gradient_refuses_a_matrix_that_requires_one(device):
    matrix = torch.eye(2, device=device).to_sparse_csr().requires_grad_()
    with pytest.raises(RuntimeError, match="A requires grad"):
        sparse.cg(matrix, torch.ones(2, device=device))


def test_a_pivot_that_elimination_spoils_is_named(device):
    singular = torch.tensor([[1.0, 0, 0], [0, 1, 2], [0, 2, 4]], device=device).to_sparse_csr()
    for factor in (sparse.ilu0, sparse.ic0):
        with pytest.raises(torch.linalg.LinAlgError, match="row 2 of A"):
            factor(singular)


def test_an_unchecked_solve_gives_infinity_for_a_zero_pivot(device):
    matrix, b = coo([0], [0], [2], (2, 2), device), torch.ones(2, device=device)
    solved = sparse.solve_triangular(matrix, b, upper=False, check_errors=False)
    assert solved.tolist() == [0.5, math.inf]


@pytest.mark.parametrize("solve", [sparse.cg, sparse.bicgstab, sparse.gmres])
def test_a_solver_says_when_it_has_failed(solve, device):
    singular = torch.tensor([[1.0, 0], [0, 0]], device=device).to_sparse_csr()
    x, converged, iterations, residual = solve(singular, torch.tensor([0.0, 1], device=device))
    assert (x.tolist(), converged, iterations, residual) == ([0, 0], False, 0, 1)
    assert not solve(singular, torch.tensor([math.nan, 1], device=device)).converged


def test_a_preconditioner_may_be_a_function(device):
    diagonal = torch.arange(1.0, 31, device=device)
    matrix, b = diagonal.diag().to_sparse_csr(), torch.ones(30, device=device)
    assert sparse.cg(matrix, b, M=lambda r: r / diagonal)[1:3] == (True, 1)
    with pytest.raises(ValueError, match=r"sparse\.cg: M is 'jacobi'"):
        sparse.cg(matrix, b, M="jacobi")


def test_the_poisson_example_converges(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["poisson.py"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/poisson.py"))
    plain, preconditioned = (int(line.split()[3]) for line in capsys.readouterr().out.splitlines())
    assert preconditioned < plain / 2


def test_pruning_keeps_the_largest_and_a_product_skips_the_rest(device):
    row = [1, -5, 3, 2, 7, 7, 7, 7, 0, 9, math.nan, -9, 0, 0, 0, 0]
    pruned = sparse.prune_24(torch.tensor([row], device=device))
    kept = sparse.to_dense_24(pruned).nan_to_num(-1).tolist()
    assert kept == [[0, -5, 3, 0, 7, 7, 0, 0, 0, 9, -1, 0, 0, 0, 0, 0]]

    weights = sparse.prune_24(torch.tensor([[1, 0, 0, 1] * 4], device=device).half())
    other = torch.tensor([1, math.inf, math.nan, 1] * 4, device=device).half()
    for result in under_every_variant(sparse.matmul_24, weights, other[:, None].repeat(1, 8)):
        assert result.tolist() == [[8] * 8]


def drops_stored_zeros(input):
    right = find_spec("sparse.to_coo").reference(input)
    kept = right.values() != 0
    parts = right.indices()[:, kept].contiguous(), right.values()[kept]
    return sparsity.assemble(torch.sparse_coo, right.shape, *parts, coalesced=True)


def ignores_the_last_entry(input, other):
    def shorten(values):
        return torch.cat((values[:-1], values[-1:] * 0))

    shortened = (
        sparsity.with_values(x, shorten) if sparsity.is_sparse(x) else x for x in (input, other)
    )
    return find_spec("sparse.spmv").reference(*shortened)


def solves_the_diagonal_alone(A, B, *, upper, unitriangular):
    return B.clone() if unitriangular else (B.t() / A.to_dense().diagonal()).t().contiguous()


def factors_without_updates(A):
    lower, upper = find_spec("sparse.ilu0").reference(A)
    return lower, sparsity.with_values(upper, lambda values: values * 1.001)


def claims_to_have_converged(A, b, x0=None, **options):
    x, _, iterations, residual = find_spec("sparse.cg").reference(A, b, x0, **options)
    return x, True, iterations, residual


@pytest.mark.parametrize(
    ("faulty", "like", "symptom"),
    [
        (drops_stored_zeros, "to_coo", "values of shape"),
        (ignores_the_last_entry, "spmv", "of the result are wrong"),
        (solves_the_diagonal_alone, "solve_triangular", "of the result are wrong"),
        (factors_without_updates, "ilu0", "factors' product"),
        (claims_to_have_converged, "cg", "converged is True"),
    ],
)
def test_the_specs_catch_a_faulty_kernel(faulty, like, symptom):
    with pytest.raises(conformance.Failure, match=symptom):
        conformance.check(faulty, like=f"sparse.{like}", dtypes=[torch.float32], device="cpu")


def test_a_recorded_product_is_rebuilt_with_the_key_that_dispatch_gave_it(tmp_path, device):
    matrix, x = csr(Tensors(device), skewed(600)), torch.ones(600, device=device)
    calls = [(matrix, x), (matrix.to_sparse_coo(), x), (matrix.to_sparse_csc(), x), (x, matrix.t())]
    with kernels.record(path := tmp_path / "calls.jsonl"):
        for call in calls:
            kernels.matmul(*call)

    def key_of(*args):
        (forcing := ForcedFunction(sparse.spmv))(*args)
        return forcing.planned[-1][0].key

    catalog = Catalog(None)
    for entry, call in zip(sources.read(path, catalog), calls, strict=True):
        subject = catalog.find(entry)
        trial = Trial(
            subject.spec, entries.to_arguments(entry, subject)[0], device, seed=0, strict=True
        )
        assert (entry.op, key_of(*trial.args)) == ("sparse.spmv", key_of(*call))


MATRIX = {"sparse": "csr", "shape": [40, 40], "dtype": "float32", "entries": 200}
VECTOR = {"shape": [40], "dtype": "float32"}


def test_a_sparse_argument_survives_json():
    described = decode(MATRIX)
    assert (described.longest_row, described.index_dtype) == (5, torch.int64)
    assert decode(json.loads(json.dumps(encode(described)))) == described


@pytest.mark.parametrize(
    "change",
    [
        {"sparse": "bsr"},
        {"shape": [40]},
        {"shape": [0, 4]},
        {"entries": -1},
        {"index_dtype": "int8"},
        {"coalesced": 1},
    ],
    ids=str,
)
def test_a_bad_sparse_argument_is_named(change):
    with pytest.raises(ValueError, match=f'"{next(iter(change))}"'):
        decode(MATRIX | change)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("spmv", {"input": MATRIX | {"longest_row": 30}, "other": VECTOR}),
        ("spgemm", {"input": MATRIX, "other": MATRIX}),
        ("solve_triangular", {"A": MATRIX, "B": VECTOR, "upper": True}),
        ("splu", {"A": MATRIX}),
        ("cg", {"A": MATRIX, "b": VECTOR, "rtol": 0.01}),
    ],
)
def test_the_tuner_checks_and_times_a_sparse_call(op, args, device):
    entry = Entry.from_json({"op": f"sparse.{op}", "args": args})
    with torch.no_grad():  # A timing worker turns gradients off, and this turns them on again.
        timer = TimingWorker(None, indexed(device))
        space = timer.open(entry)[-1]
        forced = ForcedConfig(space.info.key.op, space.incumbent.variant, space.incumbent.config)
        assert timer.admit(entry, forced).status == timer.measure(entry, math.inf).status == "timed"
        assert (timer.race(entry, [forced]).torch_us is None) == (op not in ("spmv", "spgemm"))
        measurements = [timer.confirm(each, forced).status for each in timer.nearby(entry)[0][:3]]
    assert measurements == ["timed"] * len(measurements)


def test_a_tunable_launcher_may_take_a_sparse_matrix(device):
    @kernels.tunable(like="sparse.spmv", space={"scale": [1, 2]})
    def product(input, other, *, scale):
        return input @ other * scale

    matrix, x = torch.eye(3, device=device).to_sparse_csr(), torch.ones(3, device=device)
    assert product(matrix, x).tolist() == [1, 1, 1]
    assert json.loads(capture(product, matrix, x).key.sizes)["input.entries"] == 4


@pytest.mark.parametrize("name", ["sparse.spmv", "sparse.spmm", "sparse.spgemm"])
def test_the_reference_for_large_matrices_agrees_with_scipy(name, monkeypatch):
    spec = find_spec(name)
    for trial in trials(name, torch.device("cpu"), 60):
        trial.expect()
        with monkeypatch.context() as patch:
            patch.setattr(products, "_stays_on_device", lambda tensor: True)
            trial.run(spec.reference, poison=None)


def test_a_threshold_compares_as_torch_does(device):
    x = torch.tensor([[0.1, -0.1, 0.10000001, math.nan, 0]], device=device)
    assert listed(sparse.to_csr(x, threshold=0.1))[1] == [2, 3]
    whole = torch.tensor([[-(2**63), 2**53, 2**53 + 1]], device=device).to_sparse_csr()
    assert listed(sparse.drop_small(whole, 2**53))[1] == [0, 2]
