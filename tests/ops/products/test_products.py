"""The products across their search spaces, and the promises that their specs do not hold."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from as_card import as_card
from torch.overrides import TorchFunctionMode
from variants import default_kernels, results_under, under_every_variant

import conformance
import tuned_kernels as kernels
from tuned_kernels.elementwise.copy import COPY_SOURCES
from tuned_kernels.products.hopper_variant import is_readable
from tuned_kernels.products.padding import Padding
from tuned_kernels.products.variants import VENDOR, Direct
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.runtime.vendor import Vendor, vendors_are_allowed

needs_hopper = pytest.mark.skipif(
    "not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0)",
    reason="needs Hopper",
)


def counts(device, dtype, *shape):
    """Their products and sums are exact in any order."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device, dtype)


def exactly(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def sample_of(variant, count, **settings):
    def choices(call):
        every = [
            each
            for each in call.choices()
            if each.variant == variant and settings.items() <= each.config.items()
        ]
        assert every
        return random.Random(0).sample(every, min(count, len(every)))

    return choices


def on_tensor_cores(call):
    return [call.default(variant) for variant in ("wgmma", "mma") if variant in call.variants]


def laid_out(matrices, is_turned):
    return matrices.mT.contiguous().mT if is_turned else matrices


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [("registers", torch.float32), ("mma", torch.bfloat16), ("dmma", torch.float64)],
    ids=str,
)
@pytest.mark.parametrize(("turn_a", "turn_b"), [(False, False), (True, True)])
def test_tiles_of_every_shape(variant, dtype, turn_a, turn_b, device):
    a, b = (
        laid_out(counts(device, dtype, 72, 520), turn_a),
        laid_out(counts(device, dtype, 520, 136), turn_b),
    )
    choices = sample_of(variant, 24 if device.type == "cuda" else 5)
    for label, got in results_under(choices, kernels.mm, a, b).items():
        assert torch.equal(got, exactly(a, b)), label


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
@pytest.mark.parametrize(("batch", "m", "k", "n"), [(3, 1416, 328, 2120), (1, 264, 2056, 200)])
def test_wgmma_across_its_space(batch, m, k, n, turn_a, turn_b):
    """Blocks take several tiles in the first shape, and split the depth in the second."""
    a, b = counts("cuda", torch.float16, batch, m, k), counts("cuda", torch.float16, k, n)
    a, b = laid_out(a, turn_a), laid_out(b, turn_b)
    for label, got in results_under(sample_of("wgmma", 16), kernels.matmul, a, b).items():
        assert torch.equal(got, exactly(a, b)), label


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("added", [(2, 1416, 2120), (2120,), (1416, 1)])
def test_wgmma_adds_a_residual_across_its_space(added):
    shapes = (2, 1416, 136), (2120, 136), added, (1, 2120)
    x, weight, residual, (bias,) = (counts("cuda", torch.float16, *shape) for shape in shapes)
    expected = exactly(x, weight.T) + bias + residual
    results = results_under(
        sample_of("wgmma", 6), kernels.linear_residual, x, weight, residual, bias
    )
    for label, got in results.items():
        assert torch.equal(got, expected), label


@pytest.mark.gpu
@needs_hopper
def test_wgmma_adds_a_matrix_in_place():
    shapes = (2824, 328), (328, 2120), (2824, 2120)
    a, b, total = (counts("cuda", torch.float16, *shape) for shape in shapes)
    expected = 2 * total + exactly(a, b)
    assert torch.equal(kernels.addmm(total, a, b, beta=2, out=total), expected)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("n", [2121, 2122])
def test_wgmma_writes_rows_that_tma_cannot(n):
    x, weight, (bias,) = (
        counts("cuda", torch.float16, *s) for s in ((1416, 136), (n, 136), (1, n))
    )
    for label, got in results_under(sample_of("wgmma", 6), kernels.linear, x, weight, bias).items():
        assert torch.equal(got, exactly(x, weight.T) + bias), label


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k"), [(1, 1031), (13, 1028), (16, 4104), (41, 522)])
def test_few_rows_across_its_space(m, k):
    """The depths have each alignment."""
    x, weight = counts("cuda", torch.float16, 3, m, k), counts("cuda", torch.float16, 3, 203, k)
    for label, got in results_under(sample_of("few_rows", 6), kernels.bmm, x, weight.mT).items():
        assert torch.equal(got, exactly(x, weight.mT)), label


def test_many_splits_are_merged_by_several_threads(device):
    """The last thread's share is short, and so is the last block."""
    a, b = counts(device, torch.float32, 5, 17_000), counts(device, torch.float32, 17_000, 7)
    with as_card(CARDS["h100"]):
        choices = sample_of("registers", 1, splits=64, rows=32, columns=32, depth=8)
        for label, got in results_under(choices, kernels.mm, a, b).items():
            assert torch.equal(got, exactly(a, b)), label


def test_the_fused_gelu_is_as_good_as_its_rounding(device):
    x = torch.arange(2**16, device=device).short().view(torch.float16)[:, None]
    got, expected = kernels.linear_act(x, x.new_ones(1, 1)), F.gelu(x.double())
    is_finite = x.isfinite()
    torch.testing.assert_close(
        got[is_finite].double(), expected[is_finite], rtol=2**-11 + 1e-5, atol=2**-24
    )
    assert got[x.isposinf()].isposinf().all()
    assert got[x.isnan() | x.isneginf()].isnan().all()


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_long_product_with_a_vector(is_turned, device):
    matrix, vector = (
        counts(device, torch.float32, 12, 20_000),
        counts(device, torch.float32, 20_000),
    )
    matrix = laid_out(matrix, is_turned)
    for label, got in results_under(sample_of("gemv", 12), kernels.mv, matrix, vector).items():
        assert torch.equal(got, exactly(matrix, vector)), label


def test_tf32_is_used_only_while_torch_allows_it(device):
    a, identity = torch.full((64, 64), 1 + 2**-20, device=device), torch.eye(64, device=device)
    assert torch.equal(kernels.mm(a, identity), a)
    settings, x = torch.backends.cuda.matmul, torch.randn(70, 50, device=device)
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        assert kernels.mm(a, identity).eq(1).all()
        # Rounded to the nearest, and not cut short.
        for got in results_under(
            on_tensor_cores, kernels.linear, a + 3 * 2**-12, identity
        ).values():
            assert got.eq(1 + 2**-10).all()
        for b in (x.T, x.T.contiguous()):
            torch.testing.assert_close(kernels.mm(x, b), exactly(x, b), rtol=0, atol=0.1)
    finally:
        settings.fp32_precision = before
    assert torch.equal(kernels.mm(a, identity), a)


def test_an_epilogue_is_no_second_launch(device):
    x = counts(device, torch.bfloat16, 64, 64)
    for op, extra in ((kernels.linear_act, x[0]), (kernels.linear_residual, x), (kernels.addmm, x)):
        call = capture(op, x, x, extra)
        assert len(call.plan(call.default()).launches) == 1


def test_a_convolution_rounds_once(device):
    """257 is no bfloat16, so a sum that is rounded before its bias gives 0."""
    image = torch.tensor([256.0, 1.0], device=device).bfloat16().repeat(1, 1, 20)
    weight, bias = image.new_ones(1, 1, 2), image.new_full((1,), -256)
    call = capture(kernels.conv1d, image, weight, bias)
    for variant in call.variants.keys() - {"vendor"}:
        assert call.plan(call.default(variant)).run(call.operands, call.options, None).eq(1).all()


def test_a_convolution_that_adds_its_bias_afterwards_is_no_false_alarm():
    def in_two_steps(input, weight, bias, *options):
        sums = F.conv1d(input.float(), weight.float(), None, *options).to(input.dtype)
        return sums if bias is None else sums + bias[:, None]

    assert conformance.check(
        in_two_steps, like="conv1d", dtypes=[torch.bfloat16], device="cpu"
    ).checked


def test_no_depth_gives_the_identity(device):
    a, b = torch.empty(20, 0, device=device), torch.empty(0, 20, device=device)
    for got in under_every_variant(kernels.linear, a, a, torch.ones(20, device=device)):
        assert got.eq(1).all()
    assert kernels.semiring_matmul(a, b, "min_plus").eq(math.inf).all()


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_a_saturated_activation_keeps_its_slope(activation, device):
    x = torch.full((1, 1), 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    wide = x.detach().double().requires_grad_()
    kernels.linear_act(x, torch.ones_like(x), activation=activation).backward()
    getattr(torch, activation)(wide).backward()
    assert x.grad.item() == pytest.approx(wide.grad.item(), rel=2**-8)


def test_addmm_scales_its_gradient_before_it_rounds(device):
    a = torch.ones(1, 1, dtype=torch.float16, device=device, requires_grad=True)
    b = torch.full((1, 4), 2.0**15, dtype=torch.float16, device=device)
    kernels.addmm(b, a, b, alpha=2**-10).sum().backward()
    assert a.grad.item() == 128


def test_addmm_adds_in_place(device):
    a, total = (
        counts(device, torch.float32, 40, 40),
        counts(device, torch.float32, 1600).view(40, 40),
    )
    expected = 2 * total + exactly(a, a)
    assert torch.equal(kernels.addmm(total, a, a, beta=2, out=total), expected)


def test_near_equal_points_keep_their_distance(device):
    points = torch.full((40, 32), 1000.0, device=device)
    points[1, 0] += 2**-10
    for got in under_every_variant(kernels.cdist, points, points):
        assert got[0, :3].tolist() == [0, 2**-10, 0]
    assert kernels.pdist(points, metric="cosine")[0].item() == pytest.approx(
        31 / 2048 * (2**-10 / 1000) ** 2, rel=0.3
    )


@pytest.mark.parametrize(("p", "scale"), [(16, 255), (40, 0.01), (2, 1e20), (2, 1e-23)])
def test_powers_may_leave_the_range_where_a_distance_does_not(p, scale, device):
    """One row is ordinary, and one differs from its neighbour in a single place."""
    points = scale * torch.rand(20, 5, generator=torch.Generator().manual_seed(0))
    points[3], points[5, 1:] = 1.5, points[4, 1:]
    wide = points.double().requires_grad_()
    expected = torch.pdist(wide, p)
    points = points.to(device)
    for found in under_every_variant(kernels.cdist, points, points, p):
        condensed = kernels.squareform(found).cpu().double()
        torch.testing.assert_close(condensed, expected, rtol=2e-6, atol=0)
    found = kernels.pdist(points.requires_grad_(), p)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=2e-6, atol=0)
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y, x in ((found, points), (expected, wide))]
    torch.testing.assert_close(slopes[0].cpu().double(), slopes[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_split_depth_keeps_the_sign_of_an_underflow(size, device):
    x = torch.zeros(2, 8192, device=device)
    x[1, 5000] = size
    for found in under_every_variant(kernels.cdist, x[:1], x):
        assert torch.equal(found[0], x[:, 5000])


@pytest.mark.parametrize("scale", [1e-23, 1e20])
@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_an_angle_minds_no_scale(metric, scale, device):
    points = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)).to(device)
    found = []
    for factor in (1, scale):
        leaf = (points * factor).requires_grad_()
        distances = kernels.pdist(leaf, metric=metric)
        found.append((distances, factor * torch.autograd.grad(distances.sum(), leaf)[0]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("semiring", "sign"), [("min_plus", 1), ("max_plus", -1)])
def test_no_edge_stays_no_edge(semiring, sign, dtype, device):
    limits = torch.iinfo(dtype)
    other_end, none = (limits.min, limits.max)[::sign]
    edges = [none, none - sign, -3 * sign, other_end + sign]
    edges = torch.tensor(edges, dtype=dtype, device=device)
    found = kernels.semiring_matmul(edges[:, None], edges[None], semiring)
    assert found.tolist() == [
        [none] * 4,
        [none, none, none - 4 * sign, -1],
        [none, none - 4 * sign, -6 * sign, other_end],
        [none, -1, other_end, other_end],
    ]


@pytest.mark.parametrize(
    ("matrix", "complaint"),
    [
        ([[0, 1.0], [1.001, 0]], r"input must be symmetric, and \[0, 1\] differs"),
        ([[0, 1.0], [math.nan, 0]], "symmetric"),
        ([[0, 1.0], [math.inf, 0]], "symmetric"),
        ([[0, 2**60], [2**60 + 1, 0]], "symmetric"),
        ([[0, 1.0], [1.0, 1e-9]], r"diagonal, and \[1, 1\] is not zero"),
        ([[1.0]], "diagonal"),
    ],
)
def test_squareform_drops_nothing_unasked(matrix, complaint, device):
    matrix = torch.tensor(matrix, device=device)
    with pytest.raises(ValueError, match=f"^squareform: .*{complaint}"):
        kernels.squareform(matrix)
    assert torch.equal(kernels.squareform(matrix, checks=False), matrix[0, 1:])


def test_squareform_takes_rounding_and_missing_points(device):
    nan = math.nan
    matrix = torch.tensor([[0, 1, nan], [1.000001, 0, nan], [nan, nan, nan]], device=device)
    assert kernels.squareform(matrix).nan_to_num(7).tolist() == [1, 7, 7]


def test_differences_that_tie_share_a_float64_gradient_exactly(device):
    x = torch.ones(1, 3, dtype=torch.float64, device=device, requires_grad=True)
    kernels.cdist(x, torch.zeros_like(x), math.inf).sum().backward()
    assert x.grad.tolist() == [[1 / 3] * 3]


def test_the_metrics_are_scipys(device):
    u, v = torch.tensor([[[1.0, 0, 2, 0]], [[1.0, 3, 0, 0]]], device=device)
    expected = {
        "sqeuclidean": 13,
        "cosine": 1 - 1 / 50**0.5,
        "correlation": 1 + 2 / (2.75 * 6) ** 0.5,
        "hamming": 0.5,
        "jaccard": 2 / 3,
    }
    for metric, distance in expected.items():
        assert kernels.cdist(u, v, metric=metric).item() == pytest.approx(distance), metric
    points = counts(device, torch.float32, 7, 3)
    assert torch.equal(kernels.squareform(kernels.pdist(points)), kernels.cdist(points, points))


@pytest.mark.parametrize(
    ("op", "first", "second", "options"),
    [
        ("matmul", (2, 5, 3), (4, 3, 6), {}),
        ("mm", (2, 5, 3), (3, 6), {}),
        ("linear", (2, 3), (4, 5), {}),
        ("conv2d", (1, 6, 5, 5), (4, 2, 3, 3), {"groups": 3}),
        ("conv1d", (1, 2, 2), (4, 2, 3), {}),
        ("cdist", (2, 3), (3,), {}),
    ],
)
def test_a_mismatch_shows_both_operands(op, first, second, options):
    with pytest.raises(RuntimeError, match=rf"^{op}: ") as caught:
        getattr(kernels, op)(torch.ones(first), torch.ones(second), **options)
    assert f"float32 {list(first)}" in str(caught.value)
    assert f"float32 {list(second)}" in str(caught.value)


def test_mixed_dtypes_show_both_operands():
    with pytest.raises(RuntimeError, match=r"input is float16 \[2, 2\] and other is float32"):
        kernels.matmul(torch.ones(2, 2).half(), torch.ones(2, 2))


@pytest.mark.parametrize("reduction", [True, False, (False, False)])
def test_the_vendor_adds_in_floats_whatever_torch_allows(device, request, reduction):
    settings, seen = torch.backends.cuda.matmul, []

    def allow(accumulation, reduction):
        settings.allow_fp16_accumulation = accumulation
        settings.allow_fp16_reduced_precision_reduction = reduction

    request.addfinalizer(lambda: allow(False, True))
    allow(True, reduction)
    if device.type == "cuda" and reduction == (False, False):  # Torch allows it no other library.
        prefer = torch.backends.cuda.preferred_blas_library
        request.addfinalizer(partial(prefer, prefer()))
        prefer("cublaslt")

    def flags():
        reduces = "allow_fp16_reduced_precision_reduction"
        names = "allow_fp16_accumulation", reduces, f"{reduces}_split_k"
        return [getattr(settings, name) for name in names]

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.mm, torch.conv1d):
                seen.append(flags()[:2])
            return function(*args, **kwargs or {})

    before, ones = flags(), torch.ones(16, 8192, dtype=torch.float16, device=device)
    for op, operands in {
        kernels.mm: (ones, ones.T),
        kernels.conv1d: (ones[..., None], ones[..., None]),
    }.items():
        call = capture(op, *operands)
        with Watching():
            assert call.problem.vendor(call.operands, None).unique().tolist() == [8192]
    assert seen == [[False, False]] * 2
    assert flags() == before


def test_the_vendor_is_a_candidate_even_where_it_is_no_default(device, monkeypatch):
    monkeypatch.setattr(VENDOR, "runs_on", lambda backend: vendors_are_allowed())
    a = counts(device, torch.bfloat16, 16, 16)
    call = capture(kernels.mm, a, a)
    assert Choice("vendor", {}) in call.choices()
    assert call.default().variant != "vendor"
    for out in (None, "sliced"):
        case = {"dtype": "bfloat16", "out": out, "forced": ("mm", "vendor", {})}
        assert ("mm", "vendor") in conformance.check(kernels.mm, device=device, case=case).variants
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction

    key = call.key
    monkeypatch.setenv("KERNELS_NO_VENDOR", "1")
    own = capture(kernels.mm, a, a)
    assert "vendor" not in own.variants
    assert own.key != key


@pytest.mark.parametrize(
    ("op", "shapes", "dtype", "variant"),
    [
        ("mm", [(888, 888)] * 2, torch.bfloat16, "vendor"),
        ("mm", [(3000, 3000)] * 2, torch.float64, "vendor"),
        ("mm", [(4095, 4095)] * 2, torch.bfloat16, "padded"),
        ("linear", [(2048, 3420), (1280, 3420)], torch.bfloat16, "padded"),
        ("linear", [(2048, 768), (30522, 768)], torch.bfloat16, "wgmma"),
        ("bmm", [(33, 197, 197), (33, 197, 32)], torch.bfloat16, "mma"),
        ("linear", [(6, 3420), (4096, 3420), (4096,)], torch.bfloat16, "few_rows"),
        ("mm", [(2000, 2000)] * 2, torch.complex64, "dmma"),
        ("mm", [(64, 64)] * 2, torch.float32, "registers"),
        ("linear", [(2, 384), (1281, 384)], torch.float32, "vendor"),
        ("mm", [(2561, 2), (2, 4097)], torch.bfloat16, "vendor"),
        ("conv2d", [(8, 64, 28, 28), (64, 64, 3, 3)], torch.bfloat16, "halo"),
        ("conv2d", [(8, 64, 28, 28), (256, 64, 1, 1)], torch.bfloat16, "vendor"),
    ],
)
def test_the_vendor_is_the_default_unless_we_are_known_to_be_as_fast(
    op, shapes, dtype, variant, monkeypatch
):
    monkeypatch.setattr(Vendor, "runs_on", lambda self, backend: vendors_are_allowed())
    with as_card(CARDS["h100"], runs_ptx=True):
        call = capture(getattr(kernels, op), *(torch.empty(each, dtype=dtype) for each in shapes))
        assert call.default().variant == variant


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_padded_copies_can_be_read_by_tma_and_give_the_same_product(dtype, monkeypatch):
    """`wgmma` cannot be emulated, so the portable variant multiplies the copies."""

    class AfterCopies(Direct):
        other_sources = COPY_SOURCES

        def scratch(self, problem, config):
            return Padding.of(problem).scratch(())

        def launches(self, problem, config):
            padding = Padding.of(problem)
            assert len(padding.copies) == 2
            assert all(map(is_readable, padding.problem.sides))
            return [*padding.launches(), *super().launches(padding.problem, config)]

    monkeypatch.setattr(OPS["matmul"], "variants", {"direct": AfterCopies()})
    a, b = counts("cpu", dtype, 3, 5, 7), counts("cpu", dtype, 3, 7, 9)
    for left, right in ((a, b), (a, b[0]), (a[0], b), (b.mT, a.mT), (a[..., ::2], b[:, ::2])):
        assert torch.equal(kernels.matmul(left, right), (left.double() @ right.double()).to(dtype))


def test_the_vendor_is_not_offered_an_addmm_that_it_would_round_twice(device, monkeypatch):
    monkeypatch.setattr(VENDOR, "runs_on", lambda backend: True)
    a = counts(device, torch.bfloat16, 16, 16)

    def is_offered(input, a, **factors):
        return "vendor" in capture(kernels.addmm, input, a, a, **factors).variants

    assert is_offered(a[0], a)
    assert is_offered(a, a, beta=0)
    assert is_offered(a.float(), a.float())
    assert not is_offered(a, a)
    assert not is_offered(a[:, 0], a)
    assert not is_offered(a[0], a, alpha=2)


@pytest.mark.parametrize(
    ("m", "k", "n", "is_offered"),
    [(6, 64, 64, True), (6, 60, 64, False), (6, 64, 60, False), (64, 64, 1, False)],
)
def test_the_vendor_adds_a_bias_only_to_aligned_matrices(m, k, n, is_offered, monkeypatch):
    """To any other product of halves, cuBLAS adds it after rounding."""
    monkeypatch.setattr(VENDOR, "runs_on", lambda backend: True)
    x, weight, bias = (torch.empty(each, dtype=torch.bfloat16) for each in ((m, k), (n, k), n))
    for call in (
        capture(kernels.linear, x, weight, bias),
        capture(kernels.addmm, bias, x, weight.T),
    ):
        assert ("vendor" in call.variants) == is_offered
    assert "vendor" in capture(kernels.linear, x, weight).variants
    assert "vendor" in capture(kernels.linear, x.float(), weight.float(), bias.float()).variants


@pytest.mark.parametrize("op", ["matmul", "linear", "conv2d"])
def test_a_stored_win_of_the_vendor_retires_with_any_rival(op):
    rivals = dict(OPS[op].variants)
    sources = rivals.pop("vendor").sources
    assert {each.source for each in rivals.values()} <= {*sources}


def test_a_thousand_lengths_need_few_kernels():
    weight = torch.empty(256, 256, dtype=torch.bfloat16)
    calls = (
        (kernels.linear, weight.new_empty(length, 256), weight) for length in range(1, 1000, 7)
    )
    assert len(default_kernels(calls)) <= 10


def test_addmm_ignores_a_product_that_counts_for_nothing(device):
    ones = torch.ones(2, 2, device=device)
    assert torch.equal(kernels.addmm(ones, ones * torch.nan, ones, alpha=0), ones)
    assert torch.equal(kernels.addmm(ones, ones[:, :0], ones[:0], alpha=torch.inf), ones)


def test_a_sum_of_maxima_with_missing_edges_keeps_its_bound(device):
    case = {"k": 3, "m": 1, "n": 2, "missing edges": True, "semiring": "plus_max", "seed": 178694}
    conformance.check(kernels.semiring_matmul, device=device, case=case)
    with pytest.raises(conformance.Failure):
        conformance.check(
            lambda a, b, semiring: kernels.semiring_matmul(a, b, semiring) * 1.0001,
            like="semiring_matmul",
            device=device,
            case=case,
        )
