"""Plans, caches and the promises of a call that a spec cannot make."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import tuned_kernels as kernels
from tuned_kernels.runtime import op as op_module
from tuned_kernels.runtime.dtypes import NUMBERS
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.introspection import capture

RELU = "import torch, tuned_kernels as k; assert k.relu(torch.tensor([-1., 2])).tolist() == [0, 2]"


def test_importing_is_light(python):
    python(
        "-c",
        "import sys, torch; before = set(sys.modules); import tuned_kernels\n"
        "heavy = {'pytest', 'optuna', 'scipy', 'cupy', 'cupy_backends', 'sqlite_utils', 'rich'}\n"
        "assert not heavy & (sys.modules.keys() - before), heavy & sys.modules.keys()\n"
        "assert 'torch._dynamo' not in sys.modules and not torch.cuda.is_initialized()",
        CXX="no-such-compiler",
    )


def test_a_warm_disk_cache_compiles_nothing(python, tmp_path):
    cache = tmp_path / "cache"
    first = python("-c", RELU, KERNELS_CACHE=str(cache))
    assert first.stderr.count("EmulationWarning") == 1
    assert "<string>:1: EmulationWarning" in first.stderr
    forbid = (
        "from tuned_kernels.runtime.backends.emulator import compiler; compiler._compile = None\n"
    )
    python("-c", forbid + RELU, KERNELS_CACHE=str(cache))


@pytest.mark.slow
def test_processes_can_share_a_cold_cache(python, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda _: python("-c", RELU, KERNELS_CACHE=str(tmp_path / "cache")), range(3))
        )
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".so", ".so"]


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_falls_back_to_a_private_folder(python, tmp_path):
    (tmp_path / "file").touch()
    (temporary := tmp_path / "tmp").mkdir()
    python("-c", RELU, KERNELS_CACHE=str(tmp_path / "file/cache"), TMPDIR=str(temporary))
    assert not list(temporary.glob("tuned-kernels-*"))


def test_a_thousand_lengths_need_at_most_ten_kernels(device):
    bias, needed = torch.empty(96, device=device), set()
    for length in range(1, 1001):
        x = torch.empty(2, length, 96, device=device)
        index = torch.empty(length, dtype=torch.int64, device=device)
        for call in (capture(kernels.add, x, bias), capture(kernels.index_select, x, 1, index)):
            needed.update(call.plan(call.choose()).kernels)
    assert len(needed) <= 10


def test_the_plan_cache_is_bounded(device, monkeypatch):
    monkeypatch.setattr(op_module, "MAX_SHAPES", 8)
    for length in range(1, 40):
        kernels.relu(torch.ones(length, device=device))
    assert len(OPS["relu"]._plans) <= 8


def test_a_cached_plan_serves_only_calls_like_its_own(device):
    base = torch.randn(9, 8, device=device)
    views = [base[:8], base[1:], base[:8].T, base.flatten()[1:65].view(8, 8), base[:8].double()]
    views += [torch._neg_view(base[:8]), base[:1].expand(8, 8)]
    index = torch.tensor([1, 0], device=device)
    for x in views * 2:
        for other in (x, views[0], 2, 2.5, True):
            for _ in range(3):  # The third call takes the shortest path.
                assert torch.equal(kernels.add(x, other), torch.add(x, other))
        assert torch.equal(kernels.add(x, x, alpha=2), torch.add(x, x, alpha=2))
        for dim in (0, 0, 0, 1):
            assert torch.equal(kernels.index_select(x, dim, index), x.index_select(dim, index))
    with pytest.raises(TypeError, match="dim must be an integer"):
        kernels.index_select(views[-1], True, index)


@pytest.mark.parametrize("planned_in", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view])
def test_a_plan_from_outside_a_dispatch_mode_takes_no_lazy_view_in_one(planned_in, lazy, device):
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return kernels.mul(view, 2)

    with planned_in():
        x = torch.randn(5, dtype=torch.complex64, device=device)
        view = lazy(x)
        for _ in range(3):
            kernels.mul(x, 2)
        with Doubling():
            result = torch.ones(1)
        assert torch.equal(result, view * 2)


def test_tensors_that_repeat_in_any_pattern_need_one_more_plan(device):
    parts = list(torch.randn(3, 16, device=device))
    OPS["stack"].forget_plans()
    for picked in [parts, *itertools.product(parts, repeat=3)]:
        assert torch.equal(kernels.stack(picked), torch.stack(picked))
    assert [len(runners) for runners in OPS["stack"]._plans.values()] == [2]


def test_a_warm_call_plans_nothing(device, monkeypatch):
    x = torch.ones(4, device=device)
    calls = [lambda: kernels.add(x, x), lambda: kernels.add(x, 1.0, out=x), lambda: kernels.relu(x)]
    for call in calls:
        call()
    monkeypatch.setattr(op_module, "Call", None)
    for call in calls * 3:
        call()
    assert x.tolist() == [5] * 4


@st.composite
def strided(draw, shape):
    sizes = [draw(st.sampled_from((size, size, 1))) for size in shape][draw(st.integers(0, 1)) :]
    order = draw(st.permutations(range(len(sizes))))
    step = draw(st.integers(1, 2))
    whole = torch.empty([sizes[dim] * step for dim in order], dtype=torch.float32)
    part = whole[(slice(None, None, step),) * len(sizes)]
    return part.permute([order.index(dim) for dim in range(len(sizes))])


@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_output_strides_are_pytorchs(data, shape):
    a, b = data.draw(strided(shape)), data.draw(strided(shape))
    output, expected = capture(kernels.add, a, b).problem.output, a + b
    assert (output.shape, output.strides) == (expected.shape, expected.stride())


def test_promotion_is_pytorchs():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in NUMBERS for shape in ((), (1,))]
    for a in tensors:
        for b in (*tensors, True, 2, 2.5, 1j):
            if (expected := torch.result_type(a, b)) is not torch.complex32:
                assert capture(kernels.add, a, b).problem.output.dtype == expected


def test_moving_data_keeps_a_nans_payload(device):
    bits = torch.tensor([0x7F81, -0x7E, 0x7FFF], dtype=torch.int16, device=device)
    x, index = bits.view(torch.bfloat16), torch.arange(3, device=device)
    assert torch.equal(kernels.where(index >= 0, x, x).view(torch.int16), bits)
    assert torch.equal(kernels.index_select(x, 0, index).view(torch.int16), bits)


def test_a_tensor_that_requires_grad_is_never_silently_detached(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with torch.no_grad():
        for _ in range(3):
            kernels.relu(x), kernels.special.ellipk(x)
    assert kernels.relu(x).requires_grad
    with pytest.raises(RuntimeError, match="ellipk: input requires grad"):
        kernels.special.ellipk(x)


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(device):
    weight, x = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    product = weight * x
    kernels.add(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_out_may_be_an_input_but_may_not_cross_one(device):
    x = torch.arange(9.0, device=device).view(3, 3) - 4
    assert kernels.relu(x, inplace=True) is x
    assert x.flatten().tolist() == [0, 0, 0, 0, 0, 1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="out overlaps input"):
        kernels.add(x.T, 1, out=x)
    kernels.add(x[:, 0], 1, out=x[:, 1])  # Interleaved, but with no element in common.
    assert x[:, 1].tolist() == [1, 1, 3]


@pytest.mark.usefixtures("synchronous")
def test_a_bad_index_names_the_op_the_index_and_the_size(device):
    x = torch.ones(5, 4, device=device)

    def select(*rows):
        result = kernels.index_select(x, 0, torch.tensor(rows, device=device))
        kernels.synchronize()
        return result

    with pytest.raises(IndexError, match=r"index_select: index 7 .* size 5") as caught:
        select(1, 7)
    assert isinstance(caught.value, RuntimeError)
    assert torch.equal(select(4, 0), x[:2])


def test_threads_can_call_at_once(device):
    barrier = threading.Barrier(4)

    def work(number):
        barrier.wait()
        x = torch.full((number + 1, 33), float(number), device=device)
        return all(torch.equal(kernels.add(x, step), x + step) for step in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.gpu
def test_a_first_call_can_be_captured_in_a_graph():
    x, graph = torch.zeros(777, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernels.relu(kernels.add(x, 1.5))
    x.fill_(2)
    graph.replay()
    assert y.eq(3.5).all()


@pytest.mark.parametrize(
    ("name", "forms"),
    [
        ("gelu", [{}, {"approximate": "tanh"}]),
        ("pow", [{"exponent": 2.0}, {"exponent": 2.5}]),
        ("div", [{"other": 0.3}, {"other": 0.3, "rounding_mode": "floor"}]),
    ],
)
def test_a_plan_in_constant_use_does_not_serve_another_form(device, name, forms):
    x = torch.linspace(0.5, 3, 64, device=device)
    reference = getattr(torch.nn.functional if name == "gelu" else torch, name)
    for form in [each for each in (*forms, *forms) for _ in range(4)]:
        torch.testing.assert_close(getattr(kernels, name)(x, **form), reference(x, **form))
