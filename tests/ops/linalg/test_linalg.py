"""Linear algebra: sizes past one panel, failures, extreme values, and what its specs catch."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import scipy.linalg
import torch
from as_card import as_card
from variants import results_under, under_every_variant

import conformance
import tuned_kernels as kernels
from conformance.bounds import Inputs, as_outputs
from conformance.comparison import Wrong
from conformance.spec import find_spec
from conformance.specs.linalg.matrices import DTYPES
from tuned_kernels import linalg
from tuned_kernels.linalg.vendor_svd import decompose
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.planning.introspection import capture, planned_by

LinAlgError = torch.linalg.LinAlgError


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def definite(*batch, n):
    root = random(*batch, n, n)
    return root @ root.mT + torch.eye(n)


def ours(call):
    return [call.default(name) for name in call.variants if name != "vendor"]


def check(name, device, *args, **kwargs):
    """Holds each variant to the spec."""
    spec = find_spec(f"linalg.{name}")
    verify = spec.judge(Inputs(spec.reference, args, kwargs))
    moved = [each.to(device) if torch.is_tensor(each) else each for each in args]
    for result in results_under(ours, getattr(linalg, name), *moved, **kwargs).values():
        verify(as_outputs(result))


SEVERAL_PANELS = {
    "cholesky": lambda: [definite(n=131)],
    "lu_factor tall": lambda: [random(131, 67)],
    "lu_factor wide": lambda: [random(67, 131)],
    "solve with one matrix for many systems": lambda: [random(67, 67), random(3, 67, 35)],
    "solve of more sides than a tile": lambda: [random(2, 131, 131), random(2, 131, 70)],
    "lu_factor in narrower strips": lambda: [random(2100, 19)],
    "qr in narrower strips": lambda: [random(4100, 9)],
    "qr past the first band of rows": lambda: [random(290, 270), "r"],
    "slogdet": lambda: [random(2, 99, 99)],
    "qr tall": lambda: [random(140, 67)],
    "qr wide": lambda: [random(67, 140)],
    "solve_banded": lambda: [(3, 3), random(7, 200), random(200, 2)],
    "eigh": lambda: [definite(n=66)],
    "svd": lambda: [random(35, 50)],
    "qr in runs of rows": lambda: [random(1100, 35) * torch.logspace(-20, 20, 1100)[:, None]],
    "qr in runs of complex rows": lambda: [random(1540, 3, dtype=torch.complex64)],
    "lstsq in runs of rows": lambda: [random(1600, 5), random(1600, 3)],
    "solve_banded of three diagonals": lambda: [(1, 1), random(9, 3, 41), random(9, 41, 5)],
    "matrix_exp": lambda: [random(67, 67) / 4],
}


@pytest.mark.parametrize("case", SEVERAL_PANELS)
def test_matrices_of_several_panels(case, device):
    check(case.split()[0], device, *SEVERAL_PANELS[case]())


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("upper", [True, False])
def test_a_triangle_of_several_tiles(upper, left, device):
    a, b, options = definite(n=131), random(2, 131, 70), {"upper": upper, "left": left}
    a += torch.full_like(a, math.nan).tril(-1) if upper else torch.full_like(a, math.nan).triu(1)
    check("solve_triangular", device, a, b if left else b.mT, **options)
    check("solve_triangular", device, a, b[0, :, :11] if left else b[0, :, :11].mT, **options)
    check("cholesky", device, a, upper=upper)


def test_the_first_of_equal_pivots_is_chosen(device):
    """Elimination keeps the elements of a Hadamard matrix exact, so they tie at every step."""
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    a = torch.from_numpy(scipy.linalg.hadamard(256)).float()[order, :40]
    expected = torch.linalg.lu_factor(a).pivots
    for _, pivots in under_every_variant(linalg.lu_factor, a.to(device)):
        assert torch.equal(pivots.cpu(), expected)


@pytest.mark.parametrize("scale", [1, 1e-35, 1e35])
def test_equal_rows_of_a_large_matrix_cancel_exactly(scale, device):
    a = scale * random(70, 70)
    a[61] = a[5]
    with planned_by(lambda call: call.plan(call.default("relay"))):
        assert linalg.slogdet(a.to(device)).sign == 0


@pytest.mark.parametrize(("size", "sides"), [(4, 2), (70, 2), (70, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ["solve_triangular", "solve", "solve_banded"])
def test_every_variant_divides_by_a_subnormal_pivot(name, dtype, size, sides, device):
    """Such a pivot has no reciprocal. Every step here is exact."""
    a, x = random(size, size).sign().triu().tril(1).to(dtype), random(size, sides).round().to(dtype)
    a[1::3] *= torch.finfo(dtype).tiny / 2**14
    bands = a.new_zeros(3, size)
    bands[0, 1:], bands[1] = a.diag(1), a.diag()
    a, b, bands = a.to(device), (a @ x).to(device), bands.to(device)
    solve = {
        "solve_triangular": partial(linalg.solve_triangular, a, b, upper=True),
        "solve": partial(linalg.solve, a, b),
        "solve_banded": partial(linalg.solve_banded, (1, 1), bands, b),
    }[name]
    for variant in capture(solve).variants.keys() - {"vendor"}:
        with planned_by(lambda call, v=variant: call.plan(call.default(v))):
            assert torch.equal(solve().cpu(), x), variant


@pytest.mark.parametrize("shape", [(5, 3, 3), (3, 7, 4), (3, 4, 7), (3, 16, 16)], ids=str)
@pytest.mark.parametrize("name", ["lu_factor", "qr", "svd", "pinv", "lstsq"])
def test_small_rectangles(name, shape, device):
    sides = [random(*shape[:-1], 2)] * (name == "lstsq")
    check(name, device, random(*shape), *sides)


def test_neighbours_need_different_numbers_of_squarings(device):
    noise = random(6, 3, 3) * torch.logspace(-2, 2, 6)[:, None, None]
    check("matrix_exp", device, noise - noise.mT)


@pytest.mark.parametrize("n", [7, 40])
def test_elimination_without_pivoting(n, device):
    a = definite(2, n=n)
    for factors, pivots in under_every_variant(linalg.lu_factor, a.to(device), pivot=False):
        assert pivots.tolist() == [list(range(1, n + 1))] * 2
        _, lower, upper = torch.lu_unpack(factors.cpu(), pivots.cpu())
        torch.testing.assert_close(lower @ upper, a)


def test_a_band_is_laid_out_as_scipys(device):
    band, b = random(4, 9, dtype=torch.float64), random(9, dtype=torch.float64)
    expected = torch.from_numpy(scipy.linalg.solve_banded((1, 2), band.numpy(), b.numpy()))
    got = linalg.solve_banded((1, 2), band.to(device), b.to(device))
    torch.testing.assert_close(got.cpu(), expected)


@pytest.mark.parametrize("widths", [(1, 2), (0, 3), (11, 1)])
def test_the_reference_for_a_band_agrees_with_a_dense_solve(widths):
    spec, dtype = find_spec("linalg.solve_banded"), torch.complex128
    band = random(3, sum(widths) + 1, 9, dtype=dtype)
    for b in (random(9, dtype=dtype), random(3, 9, dtype=dtype), random(2, 1, 9, 4, dtype=dtype)):
        torch.testing.assert_close(spec.reference(widths, band, b), spec.baseline(widths, band, b))


def test_a_band_too_long_to_make_dense_is_judged():
    spec, n = find_spec("linalg.solve_banded"), 1_000_000
    call = (2, 1), random(4, n) + torch.tensor([[0], [9], [0], [0]]), random(n)
    verify, x = spec.judge(Inputs(spec.reference, call, {})), spec.reference(*call)
    verify([x])
    x[-1] += 1
    with pytest.raises(Wrong, match="product A·X"):
        verify([x])


FAILURES = {
    "cholesky": (linalg.cholesky, -1, "leading minor of order 3"),
    "inv": (linalg.inv, 0, "pivot 3"),
    "lu_factor": (linalg.lu_factor, 0, "pivot 3"),
    "solve": (lambda a: linalg.solve(a, a[0, 0].expand(2, 1, 1, 4, 4)), 0, "pivot 3"),
    "solve_triangular": (lambda a: linalg.solve_triangular(a, a, upper=True), 0, "a zero"),
    "eigh": (linalg.eigh, math.nan, "non-finite"),
    "svd": (linalg.svd, math.inf, "non-finite"),
}


@pytest.mark.parametrize("variant", ["registers", "shared", "blocked"])
@pytest.mark.parametrize("name", FAILURES)
def test_the_first_bad_matrix_is_named_and_the_next_call_works(name, variant, device):
    (function, element, cause), a = FAILURES[name], torch.eye(4, device=device).repeat(3, 5, 1, 1)
    bad = a.clone()
    bad[2, 1:, 2, 2] = element
    with planned_by(lambda call: call.plan(call.default(variant))):
        with pytest.raises(LinAlgError, match=rf"^linalg.{name}: \(Batch element 11\).*{cause}"):
            function(bad)
        assert all(each.isfinite().all() for each in as_outputs(function(a)))


@pytest.mark.parametrize(
    ("function", "element", "cause"),
    [
        (linalg.cholesky, -1, "leading minor of order 67"),
        (linalg.inv, 0, "pivot 67"),
        (lambda a: linalg.solve_triangular(a, a, upper=True), 0, "a zero"),
    ],
)
def test_a_relay_names_the_first_bad_pivot(function, element, cause, device):
    a = torch.eye(70, device=device).repeat(3, 1, 1)
    a[1, 66, 66] = a[1, 69, 69] = a[2, 0, 0] = element
    with (
        planned_by(lambda call: call.plan(call.default("relay"))),
        pytest.raises(LinAlgError, match=rf"\(Batch element 1\).*{cause}"),
    ):
        function(a)


@pytest.mark.parametrize("element", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["inv", "det", "qr", "matrix_exp"])
def test_a_matrix_that_is_not_finite_leaves_its_neighbours_alone(name, element, device):
    a = random(3, 4, 4).to(device)
    spoilt = a.clone()
    spoilt[1] = element
    results = (under_every_variant(getattr(linalg, name), each) for each in (a, spoilt))
    for clean, got in zip(*results, strict=True):
        assert as_outputs(got)[-1][1].isnan().any()
        assert torch.equal(as_outputs(got)[-1][::2], as_outputs(clean)[-1][::2])


def test_a_determinant_overflows_only_if_its_value_does(device):
    diagonals = [[2.0**100] * 2 + [2.0**-100, -(2.0**-100)], [2.0**100] * 4, [2.0**100] * 3 + [0]]
    a = torch.tensor(diagonals, device=device).diag_embed()
    for got in under_every_variant(linalg.det, a):
        assert got.tolist() == [-1, math.inf, 0]
    for sign, logarithm in under_every_variant(linalg.slogdet, a):
        assert sign.tolist() == [-1, 1, 0]
        assert logarithm.tolist() == pytest.approx([0, 400 * math.log(2), -math.inf])


@pytest.mark.parametrize("scale", [2.0**1000, 2.0**-1000])
@pytest.mark.parametrize(("name", "output"), [("qr", 1), ("eigh", 0), ("svd", 1)])
def test_results_scale_to_the_ends_of_float64(name, output, scale, device):
    a = random(2, 4, 4, dtype=torch.float64).to(device)
    results = (under_every_variant(getattr(linalg, name), each) for each in (a, a * scale))
    for plain, scaled in zip(*results, strict=True):
        torch.testing.assert_close(scaled[output] / scale, plain[output])


def test_gels_keeps_columns_of_any_scale(device):
    scales = torch.tensor([1e9, 1e4, 1.0])
    a = (random(20, 3) * scales).to(device)
    found = linalg.lstsq(a, (a @ (1 / scales).to(device))[:, None], driver="gels").solution
    torch.testing.assert_close(found[:, 0].cpu() * scales, torch.ones(3))
    assert linalg.lstsq(a, a).rank == 2


def line_through(points):
    return torch.stack([torch.ones_like(points), points], 1), (5 + 2 * points)[:, None]


@pytest.mark.parametrize(("first", "last", "count"), [(0, 100, 200_000), (2000, 2020, 81)])
def test_the_default_cutoff_keeps_the_intercept_of_a_line(first, last, count, device):
    fit = linalg.lstsq(*line_through(torch.linspace(first, last, count, device=device)))
    assert fit.rank == 2
    assert fit.solution[:, 0].tolist() == pytest.approx([5, 2], rel=1e-5)


def test_the_default_cutoff_of_pinv_keeps_it_too(device):
    a, b = line_through(torch.arange(0, 4000, 2.0, device=device))
    for inverse in under_every_variant(linalg.pinv, a):
        assert (inverse.double() @ b.double())[:, 0].tolist() == pytest.approx([5, 2], rel=1e-4)


@pytest.mark.parametrize("shape", [(32, 5), (7000, 3), (3, 700)])
def test_dependent_columns_get_the_shortest_solution(shape, device):
    """Like terms round alike, which is the worst case for the sums of a decomposition."""
    row = torch.linspace(0.7, 1.3, shape[1], device=device)
    a = row.expand(shape).contiguous()
    for fit, _, rank, _ in under_every_variant(linalg.lstsq, a, torch.ones_like(a[:, :1])):
        assert rank == 1
        torch.testing.assert_close(fit[:, 0], row / row.square().sum())


def gram_schmidt(a, mode):
    q, r = torch.linalg.qr(a, mode)
    if mode == "reduced" and a.shape[-2] >= a.shape[-1]:
        for j in range(a.shape[-1]):
            left = a[..., j, None] - q[..., :j] @ (q[..., :j].mH @ a[..., j, None])
            q[..., j] = left[..., 0] / r[..., j, j, None]
    return q, r


def eigh_descending(a, triangle):
    return tuple(each.flip(-1) for each in torch.linalg.eigh(a, triangle))


def svd_of_the_gram_matrix(a, full_matrices):
    u, _, vh = torch.linalg.svd(a, full_matrices)
    squares = torch.linalg.eigvalsh(a.mH @ a).flip(-1)[..., : min(a.shape[-2:])]
    return u, squares.clamp(min=0).sqrt(), vh


def cholesky_of_both_triangles(a, upper):
    return torch.linalg.cholesky_ex((a + a.mH) / 2, upper=upper).L


FAULTY = {
    "qr": gram_schmidt,
    "eigh": eigh_descending,
    "svd": svd_of_the_gram_matrix,
    "cholesky": cholesky_of_both_triangles,
    "solve": lambda a, b, left: torch.linalg.solve(a.mT, b, left=left),
    "det": lambda a: torch.linalg.det(a).abs(),
    "pinv": lambda a, hermitian: torch.linalg.pinv(a, rtol=0.0, hermitian=hermitian),
    "matrix_exp": lambda a: sum(a.matrix_power(k) / float(math.factorial(k)) for k in range(16)),
}


@pytest.mark.parametrize("name", FAULTY)
def test_the_specs_catch_the_usual_faults(name):
    with pytest.raises(conformance.Failure, match="are wrong"):
        conformance.check(FAULTY[name], like=f"linalg.{name}", dtypes=DTYPES[:1], device="cpu")


@pytest.mark.gpu
def test_a_replayed_graph_inverts_new_values():
    a, graph = torch.eye(4, device="cuda").repeat(2, 1, 1), torch.cuda.CUDAGraph()
    linalg.inv(a)
    with torch.cuda.graph(graph):
        inverse = linalg.inv(a)
    a *= 2
    graph.replay()
    kernels.synchronize()
    assert torch.equal(inverse, a / 4)


def test_an_error_is_raised_in_the_thread_that_caused_it(device):
    def fails(number):
        try:
            linalg.inv(torch.eye(4, device=device) * (number % 2))
        except LinAlgError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, range(40))) == [True, False] * 20


@pytest.mark.parametrize("rows", [30, 100])
@pytest.mark.parametrize(
    ("reach", "terms", "options"),
    [(100, 3, {}), (1000, 4, {"rcond": 0}), (1000, 8, {"driver": "gels"})],
)
def test_a_polynomial_fit_minds_no_scale_of_its_columns(rows, reach, terms, options, device):
    points = torch.linspace(0, reach, rows, device=device)
    powers = torch.vander(points, terms, increasing=True)
    values = (1 + points / reach + (points / reach) ** (terms - 1))[:, None]
    for fit, *_ in under_every_variant(linalg.lstsq, powers, values, **options):
        assert (powers.double() @ fit.double() - values).norm() < 1e-5 * values.norm()


@pytest.mark.parametrize("shape", [(3, 3), (3, 5), (3, 16), (3, 40)])
def test_gels_takes_equations_of_any_scale(shape, device):
    scales = torch.tensor([[1], [1e-20], [1e8]], device=device)
    a, b = random(*shape).to(device), random(3, 2).to(device)
    if shape[0] == shape[1]:
        given, expected = (a * scales.T, b), torch.linalg.solve(a, b) / scales
    else:
        given, expected = (a * scales, b * scales), torch.linalg.pinv(a) @ b
    for fit, *_ in under_every_variant(linalg.lstsq, *given, driver="gels"):
        torch.testing.assert_close(fit, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["eigh", "svd"])
@pytest.mark.gpu
def test_the_vendors_vectors_are_held_to_our_bound(name):
    matrices, spec = random(2, 384, 384), find_spec(f"linalg.{name}")
    op = getattr(linalg, name)
    found = results_under(lambda call: [call.default("vendor")], op, matrices.cuda())
    verify = spec.judge(Inputs(spec.reference, (matrices,), {}))
    verify([each.cpu() for each in as_outputs(*found.values())])


@pytest.mark.parametrize("shape", [(2, 90, 90), (2, 120, 40), (40, 120)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_vendors_svd_holds_at_any_condition(shape, dtype):
    """LAPACK stands in for cuSOLVER. The graded values take it several passes."""
    spec, count = find_spec("linalg.svd"), min(shape[-2:])
    u, values, vh = torch.linalg.svd(random(*shape, dtype=dtype), full_matrices=False)
    graded, deficient = torch.logspace(0, -20, count), torch.arange(count) < 7
    vast = torch.finfo(dtype).max ** 0.9
    matrices = [u * each @ vh for each in (graded, deficient, vast * deficient.to(values), 0)]
    for a in (*matrices, random(*shape, dtype=dtype), torch.eye(*shape[-2:], dtype=dtype) / vast):
        for is_full in (True, False):
            verify = spec.judge(Inputs(spec.reference, (a, is_full), {}))
            verify(decompose(a, is_full=is_full))


@pytest.mark.parametrize(("n", "variant"), [(9, "registers"), (70, "relay")])
def test_a_triangle_is_checked_ahead_of_its_solve(n, variant, device):
    a, b = torch.eye(n, device=device).repeat(40, 1, 1), torch.ones(2, 1, n, 3, device=device)
    a[31:, 5, 5] = 0
    with planned_by(lambda call: call.plan(call.default(variant))):
        with pytest.raises(LinAlgError, match=r"\(Batch element 31\).*a zero"):
            linalg.solve_triangular(a, b, upper=False)
        assert linalg.solve_triangular(a[:31], b, upper=False).eq(1).all()
        assert linalg.solve_triangular(a, b, upper=False, unitriangular=True).eq(1).all()


def test_no_row_is_lent_between_a_batch_that_fills_the_card_and_one_that_does_not():
    with as_card(CARDS["h100"]):
        few, many = (capture(linalg.qr, torch.empty(n, 64, 64)).key for n in (64, 512))
    assert few.traits != many.traits
