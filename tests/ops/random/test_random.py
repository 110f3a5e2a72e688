"""What the specs of the random ops cannot see: seeds, published vectors, tails and gradients."""

import itertools
import math
from functools import reduce

import numpy
import pytest
import scipy.stats
import torch
from scipy.stats import qmc
from variants import under_every_configuration

import tuned_kernels as kernels
from conformance.comparison import Wrong
from conformance.oracles.goodness_of_fit import require_distribution
from conformance.spec import find_spec
from conformance.specs.random.distributions import LAWS, require_dirichlet
from conformance.specs.random.streams import xoshiro_states
from tuned_kernels import random

RARE = 1e-6  # The seeds are fixed, so a p-value below this is a fault and not bad luck.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def many(device):
    return 1 << (24 if device.type == "cuda" else 18)


def full(device, *shape, value=1.0):
    return torch.full(shape, value, device=device)


CALLS = {
    "randn": lambda d: (kernels.randn, [(3, 1004)], {"device": d}),
    "randperm": lambda d: (kernels.randperm, [3000], {"device": d}),
    "dropout": lambda d: (kernels.dropout, [full(d, 3001)], {}),
    "multinomial": lambda d: (kernels.multinomial, [full(d, 3, 5000), 70, True], {}),
    "gamma": lambda d: (random.gamma, [full(d, 3001)], {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_seed_fixes_the_values_and_each_call_moves_on(name, device):
    op, args, kwargs = CALLS[name](device)
    first, second = op(*args, **kwargs), op(*args, **kwargs)
    assert (first != second).float().mean() > 0.4
    torch.manual_seed(1)
    assert not torch.equal(op(*args, **kwargs), first)
    torch.manual_seed(0)
    for label, result in under_every_configuration(op, *args, **kwargs):
        assert torch.equal(result, first), label
    assert torch.equal(op(*args, **kwargs), second)


@pytest.mark.parametrize("op", ["philox", "pcg64", "xoshiro256", "sobol"])
def test_streams_are_the_same_in_every_configuration(op, device):
    args = (2500, 7) if op == "sobol" else (20_001, 7)
    expected = find_spec(f"random.{op}").reference(*args, device="cpu")
    for label, result in under_every_configuration(getattr(random, op), *args, device=device):
        assert numpy.array_equal(result.cpu().numpy(), expected.numpy()), label


def test_layout_does_not_change_the_values(device):
    expected = kernels.randn(12, 20, device=device)
    torch.manual_seed(0)
    assert torch.equal(kernels.randn(12, 20, out=full(device, 20, 12).T), expected)


def test_calls_share_the_generator_with_torch(device):
    alone = torch.rand(8, device=device)
    torch.manual_seed(0)
    kernels.randn(8, device=device)
    assert not torch.equal(torch.rand(8, device=device), alone)


def test_a_generator_of_ones_own_is_the_only_one_used(device):
    generator = torch.Generator(device).manual_seed(5)
    state, untouched = generator.get_state(), torch.rand(8, device=device)
    torch.manual_seed(0)
    first = kernels.randn(8, generator=generator, device=device)
    assert not torch.equal(kernels.randn(8, generator=generator, device=device), first)
    assert torch.equal(kernels.randn(8, generator=generator.set_state(state), device=device), first)
    assert torch.equal(torch.rand(8, device=device), untouched)
    with pytest.raises(TypeError, match=r"randn: generator must be a torch\.Generator, not int"):
        kernels.randn(8, generator=5, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_each_replay_of_a_graph_draws_anew(name):
    op, args, kwargs = CALLS[name](torch.device("cuda"))
    op(*args, **kwargs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = op(*args, **kwargs), op(*args, **kwargs)

    def replay():
        graph.replay()
        return [each.clone() for each in results]

    torch.manual_seed(3)
    drawn = [*replay(), *replay()]
    assert not any(itertools.starmap(torch.equal, itertools.combinations(drawn, 2)))
    torch.manual_seed(3)
    assert all(map(torch.equal, replay(), drawn))


def test_a_compiled_graph_draws_anew_and_keeps_its_mask(device):
    compiled = torch.compile(
        lambda x: kernels.dropout(x) - kernels.dropout(x), fullgraph=True, backend="aot_eager"
    )
    x = full(device, 300).requires_grad_()
    first, second = compiled(x), compiled(x)
    assert first.any()
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def words(text):
    """A number from its words in hexadecimal, lowest first."""
    return int("".join(reversed(text.split())), 16)


PI = "243f6a88 85a308d3 13198a2e 03707344"
# From `kat_vectors` of Random123, by D. E. Shaw Research: counter, key and result.
VECTORS = [
    ("philox", "0", "0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("philox", "f" * 32, "f" * 16, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("philox", PI, "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ("philox", "0", "0", "16554d9eca36314c db20fe9d672d0fdc d7e772cee186176b 7e68b68aec7ba23b"),
    ("threefry", "0", "0", "9c6ca96a e17eae66 fc10ecd4 5256a7d8"),
    ("threefry", "f" * 32, "f" * 32, "2a881696 57012287 f6c7446e a16a6732"),
    (
        "threefry",
        PI,
        "a4093822 299f31d0 082efa98 ec4e6c89",
        "59cd1dbb b8879579 86b5d00c ac8b6d84",
    ),
    ("threefry", "0", "0", "09218ebde6c85537 55941f5266d86105 4bd25e16282434dc ee29ec846bd2e40b"),
    (
        "threefry",
        "f" * 64,
        "f" * 64,
        "29c24097942bba1b 0371bbfb0f6f4e11 3c231ffa33f83a1c cd29113fde32d168",
    ),
]


@pytest.mark.parametrize(("name", "counter", "key", "result"), VECTORS)
def test_published_vectors(name, counter, key, result, device):
    dtype = torch.uint32 if len(result) < 40 else torch.uint64
    for function in (getattr(random, name), find_spec(f"random.{name}").reference):
        got = function(4, words(key), words(counter), dtype=dtype, device=device)
        assert got.tolist() == [int(each, 16) for each in result.split()]


def test_xoshiro256_has_its_published_start_and_jump(device):
    start = [11520, 0, 1509978240, 1215971899390074240, 1216172134540287360, 607988272756665600]
    for function in (random.xoshiro256, find_spec("random.xoshiro256").reference):
        assert function(6, (1, 2, 3, 4), device=device).tolist() == start
    jump = words("180ec6d33cfd0aba d5a61266f0c9392c a9582618e03fc9aa 39abdc4529b1661c")
    states = zip(range(256), xoshiro_states((1, 2, 3, 4)), strict=False)
    chosen = (state for bit, state in states if jump >> bit & 1)
    jumped = [reduce(int.__xor__, column) for column in zip(*chosen, strict=True)]
    got = random.xoshiro256(5, (1, 2, 3, 4), 2**128, device=device)
    assert got.tolist() == random.xoshiro256(5, jumped, device=device).tolist()


def test_sequences_at_their_far_ends(device):
    options = {"dtype": torch.float64, "device": device}
    widest = qmc.Sobol(21_201, scramble=False)
    assert numpy.array_equal(random.sobol(8, 21_201, **options).cpu(), widest.random(8))
    # The point with the Gray code 2^bit is that bit's direction numbers, which SciPy keeps.
    for bit in (17, 29):
        point = random.sobol(1, 21_201, skip=2 ** (bit + 1) - 1, **options).cpu().numpy()
        assert numpy.array_equal(point[0] * 2**30, widest._sv[:, bit])
    last = random.halton(1, 100_000, skip=2**32 - 1, **options)[0].tolist()
    high, low = divmod(2**32 - 1, prime := 1_299_709)
    assert (last[0], last[-1]) == (1 - 2**-32, (low * prime + high) / prime**2)
    assert random.halton(1, 1, skip=2**32 - 1, device=device) < 1


def assert_binned_like(drawn, law, edges):
    """Pearson's test, which sees more in the tails than Kolmogorov's does."""
    edges = numpy.unique(edges)
    bins = torch.bucketize(drawn.double(), torch.tensor(edges, device=drawn.device))
    counts = torch.bincount(bins, minlength=len(edges) + 1).cpu().numpy()
    expected = numpy.diff([0, *law.cdf(edges), 1]) * len(drawn)
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > RARE


def shares(count):
    tail = numpy.geomspace(20 / count, 0.01, 8)
    return [*tail, *numpy.linspace(0.02, 0.98, 49), *(1 - tail)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
def test_normal_numbers_far_into_the_tails(dtype, many, device):
    drawn, law = kernels.randn(4 * many, dtype=dtype, device=device), scipy.stats.norm
    assert_binned_like(drawn, law, law.ppf(shares(4 * many)))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("exponential", (2,)),
        ("gamma", (0.3, 2)),
        ("gamma", (1, 1)),
        ("gamma", (300, 1)),
        ("student_t", (1.5,)),
        *(("poisson", (rate,)) for rate in (9.9, 10, 47.5, 1e6)),
        *(("binomial", pair) for pair in ((19, 0.5), (20, 0.5), (1000, 0.97), (1e7, 0.3))),
    ],
    ids=str,
)
def test_distributions_far_into_the_tails(name, parameters, many, device):
    law = LAWS[name].frozen(*parameters)
    drawn = getattr(random, name)(*parameters, size=many, device=device)
    assert_binned_like(drawn, law, law.ppf(shares(many)))


@pytest.mark.parametrize(
    ("name", "parameters", "dtype"),
    [
        *(("gamma", (shape, 1), torch.float32) for shape in (1e-30, 0.01, 1e7, 1e30)),
        ("gamma", (0.02, 1e-30), torch.float32),
        ("gamma", (0.004, 1), torch.float64),
        *(
            ("beta", p, torch.float32)
            for p in ((1e-3, 2e-3), (1e-20, 3e-20), (0.1, 1e9), (1e7, 1e7))
        ),
        *(("student_t", (df,), torch.float32) for df in (0.02, 1e30)),
        *(("f", pair, torch.float32) for pair in ((0.03, 0.05), (1e7, 2))),
        ("exponential", (2e-38,), torch.float32),
        *(("poisson", (rate,), torch.float64) for rate in (1e-20, 1e9)),
        *(("binomial", p, torch.float64) for p in ((1e15, 3e-15), (1e15, 1e-12), (1e12, 0.5))),
    ],
    ids=str,
)
def test_extreme_parameters(name, parameters, dtype, device):
    drawn = getattr(random, name)(*parameters, size=20_000, dtype=dtype, device=device)
    LAWS[name].require(drawn, *parameters)


@pytest.mark.parametrize(("op", "args"), [("gamma", (1e20,)), ("poisson", (1e20,))])
def test_vast_parameters_give_normal_numbers(op, args, device):
    drawn = getattr(random, op)(*args, size=20_000, dtype=torch.float64, device=device)
    require_distribution((drawn - 1e20) / 1e10, scipy.stats.norm.cdf)


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [*((torch.float32, unit) for unit in (2.0**-61, 1e-40, 2.0**-149)), (torch.float64, 5e-324)],
    ids=str,
)
def test_the_smallest_shapes_count_by_their_ratio(dtype, unit, device):
    shapes, size = torch.tensor([unit, 3 * unit], dtype=dtype, device=device), 8000
    place = {"size": size, "dtype": dtype, "device": device}
    for drawn in (
        random.dirichlet(shapes, size=(size, 2))[:, 0],
        random.beta(unit, 3 * unit, **place),
        random.f(unit, 3 * unit, **place).clamp(max=1),
    ):
        assert set(drawn.unique().tolist()) == {0, 1}
        assert drawn.mean().item() == pytest.approx(0.25, abs=0.03)
    assert random.student_t(unit, **place).isinf().all()


def test_a_vast_laplace_draw_overflows_only_if_it_must(device):
    drawn = random.laplace(-3e38, 3e38, size=8000, device=device)
    LAWS["laplace"].require(drawn, -3e38, 3e38)


def test_a_tiny_concentration_picks_one_category(device):
    concentration = torch.tensor([1e-10, 3e-10], device=device)
    drawn = random.dirichlet(concentration, size=(8000, 2))
    assert set(drawn.unique().tolist()) == {0, 1}
    require_dirichlet(drawn, concentration)


def test_short_permutations_are_all_as_likely(device):
    drawn = torch.stack([kernels.randperm(4, device=device) for _ in range(1500)])
    counts = drawn.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts.cpu()).pvalue > RARE


@pytest.mark.parametrize("n", [65, 256, 1000])
def test_longer_permutations_show_no_pattern(n, many, device):
    """A hypercube's columns are the permutations that `randperm` makes."""
    orders = (random.latin_hypercube(n, many // n, scramble=False, device=device) * n).long()
    for lag in (1, 16, 32):
        gaps = torch.bincount(((orders[lag:] - orders[:-lag]) % n).flatten())
        assert scipy.stats.chisquare(gaps[1:].cpu()).pvalue > RARE
    fixed = int((orders == torch.arange(n, device=device)[:, None]).sum())
    assert abs(fixed - many // n) < 5 * math.sqrt(many // n)
    some = orders[:, : 20_000 // n + 40].T
    inversions = (some[:, :, None] > some[:, None, :]).triu().sum((1, 2))
    assert scipy.stats.binomtest(int((inversions % 2).sum()), len(some)).pvalue > RARE


def test_multinomial_finds_lone_weights_in_long_rows(device):
    weights = torch.zeros(2, 200_003, device=device)
    weights[0, -1], weights[1, 0], weights[1, 77_777] = 1e-40, 3e38, 3e38
    drawn = kernels.multinomial(weights, 50, replacement=True)
    assert [set(row) for row in drawn.tolist()] == [{200_002}, {0, 77_777}]


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_has_the_gradient_of_its_own_mask(inplace, device):
    leaf = (1 + torch.rand(24, 40, device=device)).requires_grad_()
    result = kernels.dropout(leaf * 1, 0.25, inplace=inplace)
    upstream = torch.randn(40, 24, device=device).T.requires_grad_()
    (gradient,) = torch.autograd.grad(result, leaf, upstream, create_graph=True)
    scales = (result != 0) / 0.75
    torch.testing.assert_close(gradient, upstream * scales)
    torch.testing.assert_close(torch.autograd.grad(gradient.sum(), upstream)[0], scales)
    with pytest.raises(RuntimeError, match="dropout: input is a leaf"):
        kernels.dropout(leaf, inplace=True)


def test_a_parameter_that_requires_grad_is_refused(device):
    with pytest.raises(RuntimeError, match=r"random\.gamma: concentration requires grad"):
        random.gamma(full(device, 3).requires_grad_())


def _stuttering(n):
    return torch.randn(n // 2).repeat_interleave(2)


@pytest.mark.parametrize(
    ("draw", "complaint"),
    [
        (lambda n: 1.15 * torch.randn(n), "do not follow"),
        (lambda n: torch.randn(n) + 0.08, "do not follow"),
        (_stuttering, "1 apart are not independent"),
        (lambda n: torch.randn(n // 64, 1, 32).expand(-1, 2, -1).flatten(), "32 apart"),
    ],
)
def test_the_judge_finds_a_sampler_that_is_a_little_off(draw, complaint):
    require_distribution(torch.randn(32_768), scipy.stats.norm.cdf)
    with pytest.raises(Wrong, match=complaint):
        require_distribution(draw(32_768), scipy.stats.norm.cdf)
