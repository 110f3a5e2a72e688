"""The general eigenproblem: agreement with SciPy, hard matrices, windows, and failures."""

import math
import re
import runpy
import sys
from pathlib import Path

import numpy
import pytest
import scipy.linalg
import torch

from conformance.bounds import Inputs, as_outputs
from conformance.comparison import Wrong
from conformance.spec import find_spec
from conformance.specs.linalg import nonsymmetric as kinds
from conformance.values import Fill
from tuned_kernels import linalg
from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.runtime.variant import Choice

LinAlgError = torch.linalg.LinAlgError
DOUBLES = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)


def made(kind, *shape, dtype=torch.float64):
    return kind(Fill(shape, dtype, torch.Generator().manual_seed(sum(shape)))).to(dtype)


def random(*shape, dtype=torch.float64):
    return made(kinds.normal, *shape, dtype=dtype)


def matrix(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def check(name, device, *args, **kwargs):
    """Holds a call to its spec, and returns its results."""
    spec = find_spec(f"linalg.{name}")
    moved = [each.to(device) if torch.is_tensor(each) else each for each in args]
    results = [each.cpu() for each in as_outputs(getattr(linalg, name)(*moved, **kwargs))]
    spec.judge(Inputs(spec.reference, args, kwargs))(results)
    return results


def in_global_memory(window=16, threads=32):
    windowed = Choice("windowed", {"threads": threads, "window": window})
    return planned_by(
        lambda call: call.plan(windowed if "windowed" in call.variants else call.default("blocked"))
    )


def assert_same_values(got, expected, rtol=1e-10):
    """In any order."""
    expected = torch.as_tensor(expected)
    errors = (got[..., None] - expected[..., None, :]).abs() / expected.abs()[..., None, :]
    assert max(errors.amin(-1).max(), errors.amin(-2).max()) <= rtol


@DOUBLES
def test_eigenvalues_are_scipys(dtype, device):
    a, b = random(2, 3, 7, 7, dtype=dtype)
    expected = scipy.linalg.eigvals(a.numpy())
    assert_same_values(check("eigvals", device, a)[0], expected)
    assert_same_values(check("eig", device, a)[0], expected)
    assert_same_values(check("schur", device, a, "complex")[0].diagonal(0, -2, -1), expected)
    alpha, beta = (x.diagonal(0, -2, -1) for x in check("qz", device, a, b, "complex")[:2])
    assert_same_values(alpha / beta, scipy.linalg.eigvals(a.numpy(), b.numpy()))


@DOUBLES
@pytest.mark.parametrize("kind", [kinds.normal, kinds.right_of_zero, kinds.defective])
@pytest.mark.parametrize("name", ["sqrtm", "logm"])
@pytest.mark.filterwarnings("ignore:logm result may be inaccurate")
def test_functions_are_scipys_in_value_and_dtype(name, kind, dtype, device):
    a = made(kind, 3, 7, 7, dtype=dtype)
    expected = torch.from_numpy(getattr(scipy.linalg, name)(a.numpy()))
    torch.testing.assert_close(check(name, device, a)[0], expected, rtol=0, atol=1e-11)


def test_a_complex_form_is_scipys(device):
    real = scipy.linalg.schur(random(3, 7, 7).numpy())
    got = check("rsf2csf", device, *map(torch.from_numpy, real))
    torch.testing.assert_close(got, list(map(torch.from_numpy, scipy.linalg.rsf2csf(*real))))


@pytest.mark.parametrize("sort", ["lhp", "rhp", "iuc", "ouc"])
def test_sorting_counts_as_scipy_does(sort, device):
    a = random(4, 8, 8) / 2
    expected = scipy.linalg.schur(a.numpy(), sort=sort)[2]
    assert check("schur", device, a, sort=sort)[2].tolist() == expected.tolist()


def test_a_real_matrix_has_real_or_exactly_conjugate_vectors(device):
    values, vectors = check("eig", device, random(9, 9))
    first = (values.imag > 0).nonzero()[:, 0]
    assert 0 < 2 * len(first) < 9
    assert torch.equal(values[first + 1], values[first].conj())
    assert torch.equal(vectors[:, first + 1], vectors[:, first].conj())
    assert not vectors[:, values.imag == 0].imag.any()


def hard_matrices(n):
    lines, noise = torch.arange(n), random(n, n)
    frank = (n - torch.maximum(lines[:, None], lines)) * (lines[:, None] <= lines + 1)
    cycle, flat = torch.eye(n).roll(1, 0), torch.ones(n, n)
    return torch.stack([cycle, flat, 0 * flat, frank, noise - noise.T, cycle.tril() + 1e-30 * flat])


@DOUBLES
def test_hard_matrices(dtype, device):
    a = hard_matrices(8).to(dtype)
    check("schur", device, a)
    check("eig", device, a)
    check("qz", device, a[:, None], a)


def test_matrices_that_stall_the_usual_shifts(device):
    """Day's two families. The second takes hundreds of sweeps if it is not balanced."""
    swaps = [[[0, 1, 0, 0], [1, 0, x, 0], [0, -x, 0, 1], [0, 0, 1, 0]] for x in (1e-4, 1e-9)]
    pairs = [
        [[0, 90, 0, 300], [-x, 0, -300, 0], [0, -300, 0, x], [0, 0, -90, 0]]
        for x in numpy.logspace(9, 12, 12)
    ]
    check("schur", device, matrix(*swaps, *pairs))


def test_balancing_keeps_the_eigenvalues_of_any_units(device):
    a, units = random(6, 6), torch.logspace(-60, 60, 6, dtype=torch.float64)
    values, vectors = check("eig", device, a * units[:, None] / units)
    assert_same_values(values, scipy.linalg.eigvals(a.numpy()))
    plain = vectors / units[:, None]
    plain /= plain.abs().amax(0)
    torch.testing.assert_close(a.to(plain.dtype) @ plain, plain * values)


def test_a_shuffled_triangle_has_exact_eigenvalues(device):
    a = made(kinds.shuffled_triangle, 9, 9)
    assert sorted(check("schur", device, a)[0].diagonal().tolist()) == sorted(a.diagonal().tolist())


def test_a_graded_matrix_keeps_its_small_eigenvalues(device):
    a = matrix([1, 1e-20, 0], [1e-20, 2e-40, 1e-60], [0, 1e-60, 2e-80])
    assert_same_values(check("eigvals", device, a)[0], matrix(1, 1e-40, 1e-80))


@pytest.mark.parametrize("scale", [2.0**1010, 2.0**-1010])
def test_results_scale_to_the_ends_of_float64(scale, device):
    a = made(kinds.right_of_zero, 5, 5).to(device)
    torch.testing.assert_close(linalg.schur(a * scale)[0] / scale, linalg.schur(a)[0])
    torch.testing.assert_close(linalg.eig(a * scale)[1], linalg.eig(a)[1])
    torch.testing.assert_close(linalg.qz(a * scale, a.T)[0] / scale, linalg.qz(a, a.T)[0])
    torch.testing.assert_close(linalg.sqrtm(a * scale) / math.sqrt(scale), linalg.sqrtm(a))
    shift = math.log(scale) * torch.eye(5, dtype=a.dtype, device=device)
    torch.testing.assert_close(linalg.logm(a * scale) - shift, linalg.logm(a))


def test_a_singular_b_gives_infinite_eigenvalues(device):
    a, b = random(2, 6, 6)
    b[:, [1, 4]] = 0
    assert (check("qz", device, a, b)[1].diagonal() == 0).sum() == 2


def with_few_columns(n):
    return random(n, n).T * (torch.arange(n) % 9 != 2)


WINDOWED = {
    "schur": lambda: ([random(37, 37)], {"sort": "lhp"}),
    "schur of a cycle": lambda: ([torch.eye(20).roll(1, 0)], {}),
    "schur of complex numbers": lambda: ([random(19, 19, dtype=torch.complex64)], {"sort": "rhp"}),
    "qz": lambda: ([random(26, 26), with_few_columns(26)], {}),
    "qz of complex numbers": lambda: ([*random(2, 19, 19, dtype=torch.complex64)], {}),
    "eig": lambda: ([random(34, 34)], {}),
    "logm": lambda: ([made(kinds.right_of_zero, 34, 34)], {}),
}


@pytest.mark.parametrize("case", WINDOWED)
def test_matrices_of_several_windows(case, device):
    args, options = WINDOWED[case]()
    with in_global_memory():
        check(case.split()[0], device, *args, **options)


def test_the_longest_chain_of_bulges(device):
    with in_global_memory(window=64, threads=64):
        check("schur", device, random(70, 70))


def test_a_singular_matrix_gets_its_principal_root(device):
    projector = matrix([0, 1, 1], [0, 1, 1], [0, 0, 0])
    torch.testing.assert_close(check("sqrtm", device, projector)[0], projector)
    root = check("sqrtm", device, made(kinds.semidefinite, 200, 6, 6))[0]
    torch.testing.assert_close(root, root.real.mT, rtol=0, atol=1e-6)


def test_a_half_turn_has_a_real_logarithm(device):
    (found,) = check("logm", device, matrix([-1, -4e-17], [1e-17, -1]))
    torch.testing.assert_close(found, matrix([0, -2 * math.pi], [math.pi / 2, 0]))


@DOUBLES
@pytest.mark.parametrize("n", [3, 4, 6])
def test_a_defective_negative_eigenvalue_has_a_logarithm_only_if_it_is_exact(n, dtype, device):
    jordan = (torch.ones(n - 1).diag(1) - torch.eye(n)).to(dtype)
    check("logm", device, jordan)
    for q in torch.linalg.qr(random(8, n, n, dtype=dtype)).Q:
        with pytest.raises(LinAlgError, match=r"element 1\): A .* repeated negative eigenvalue"):
            linalg.logm(torch.stack([jordan, q @ jordan @ q.mH]).to(device))


def test_a_subnormal_block_keeps_the_digits_of_its_eigenvalues(device):
    scale = 2.0**-1045
    a = matrix([1, -3.3], [5.7, 1]) * scale
    expected = (-(a[0, 1] / scale) * (a[1, 0] / scale)).sqrt().item()
    found = linalg.eig(a.to(device))[0].imag.abs().cpu() / scale
    assert found.tolist() == pytest.approx([expected] * 2, rel=1e-8)


def test_a_graded_matrix_is_not_singular(device):
    diagonal = matrix(1e150, 1, 1e-150)
    torch.testing.assert_close(check("logm", device, diagonal.diag())[0], diagonal.log().diag())


def test_one_negative_eigenvalue_makes_the_batch_complex(device):
    a = torch.stack([made(kinds.right_of_zero, 3, 3), matrix(4, -9, 1).diag()])
    (roots,) = check("sqrtm", device, a)
    assert not roots[0].imag.any()
    assert roots[1].diagonal().tolist() == [2, 3j, 1]


def test_a_compiled_graph_refuses_a_result_that_is_not_real(device):
    root = torch.compile(linalg.sqrtm, fullgraph=True, backend="aot_eager")
    a = matrix(4, 9).diag().to(device)
    assert root(a).diagonal().tolist() == [2, 3]
    with pytest.raises(LinAlgError, match=r"negative eigenvalue.*pass a complex matrix"):
        root(-a)


NILPOTENT = matrix([2, 2, -2], [5, 1, -3], [1, 5, -3])  # No eigenvalue comes out near 0.
SPOILT = matrix([1, 0, 0], [0, 1, math.inf], [0, 0, 1])
FAILURES = {
    "schur": (linalg.schur, SPOILT, "a contains non-finite"),
    "eig": (linalg.eig, SPOILT, "A contains non-finite"),
    "qz": (lambda b: linalg.qz(b[0, 0], b), SPOILT, r"\(A, B\) contains non-finite"),
    "rsf2csf": (lambda t: linalg.rsf2csf(t, t), NILPOTENT, "is no Schur form"),
    "sqrtm": (linalg.sqrtm, NILPOTENT, "A has no square root"),
    "logm": (linalg.logm, NILPOTENT, "A has no logarithm"),
    "logm of rank 2": (linalg.logm, torch.arange(1.0, 10).view(3, 3), "A has no logarithm"),
    "logm of a path": (linalg.logm, matrix([0, 1, 0], [2, 0, 2], [0, 1, 0]), "A has no logarithm"),
}


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("case", FAILURES)
def test_the_first_bad_matrix_is_named_and_the_next_call_works(case, is_shared, device):
    function, element, cause = FAILURES[case]
    a = torch.eye(3, dtype=torch.float64, device=device).repeat(2, 3, 1, 1)
    bad = a.clone()
    bad[1, 1:] = element
    message = rf"^linalg.{case.split()[0]}: \(Batch element 4\): .*{cause}"
    with planned_by(lambda call: call.plan(call.default())) if is_shared else in_global_memory():
        with pytest.raises(LinAlgError, match=message):
            function(bad)
        assert all(each.isfinite().all() for each in as_outputs(function(a)))


def test_the_gradient_of_a_loss_that_ignores_phases_is_pytorchs(device):
    def gradient(eig, a):
        values, vectors = eig(a := a.detach().requires_grad_())
        return torch.autograd.grad((vectors.abs() ** 3 * values.abs()[:, None]).sum(), a)[0].cpu()

    a = random(2, 4, 4)
    torch.testing.assert_close(gradient(linalg.eig, a.to(device)), gradient(torch.linalg.eig, a))


def test_sorts_that_we_lack_are_refused(device):
    a = torch.eye(2, device=device)
    with pytest.raises(TypeError, match="sort must be a string, not function"):
        linalg.schur(a, sort=lambda x: x < 0)
    with pytest.raises(ValueError, match="sort is 'lhp', and must be None"):
        linalg.qz(a, a, sort="lhp")


FAULTS = {
    "sqrtm": (lambda x: [-x], "real part"),
    "logm": (lambda x: [x + 2j * math.pi * torch.eye(4)], "imaginary part"),
    "eigvals": (lambda values: [values[[0, 0, 2, 3]]], "sums of the eigenvalues"),
    "eig": (lambda values, vectors: [values, vectors.conj()], "product A·V"),
    "schur": (lambda t, z: [t / 4, 2 * z], "Zᴴ·Z"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_specs_catch_plausible_faults(name):
    spec, (spoil, finding) = find_spec(f"linalg.{name}"), FAULTS[name]
    inputs = Inputs(spec.reference, (random(4, 4, dtype=torch.complex64),), {})
    verify = spec.judge(inputs)
    verify(inputs.native)
    with pytest.raises(Wrong, match=finding):
        verify(spoil(*inputs.native))


def test_the_stability_example_finds_fewer_stable_as_complexity_grows(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["stability.py", "50"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/stability.py"))
    lines = capsys.readouterr().out.splitlines()
    shares = [int(line.split()[-3].rstrip("%")) for line in lines if line.endswith("stable")]
    assert shares[0] > 80 > 40 > shares[-1]
    assert sum(line.endswith(" ms") for line in lines) == 3


IMPATIENT = """
import torch
from tuned_kernels import linalg
from tuned_kernels.runtime import sources
from tuned_kernels.runtime.backends.emulator import compiler
flatten = sources.flatten
sources.flatten = compiler.flatten = lambda path: flatten(path).replace(" = 3000;", " = 2;")
batch = torch.eye(5, dtype=torch.float64).repeat(3, 1, 1)
batch[2] = batch[2].roll(1, 0)
linalg.schur(batch)
"""


def test_a_matrix_that_does_not_converge_is_named(python):
    """No input is known to stall, so the kernel is built with a `MOST_STALLED` of two sweeps."""
    error = python("-c", IMPATIENT, status=1).stderr.splitlines()[-1]
    assert re.search(r"LinAlgError.* 2\b.*converge", error), error
