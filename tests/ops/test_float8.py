"""What the specs' float8 cases cannot say: promotion, overflow, gradients and the GPU's code."""

import math

import pytest
import torch
from as_card import as_card
from torch.utils._pytree import tree_leaves, tree_map_only

import tuned_kernels as kernels
from conformance.bounds import Inputs
from conformance.comparison import Wrong, bits
from conformance.draw import Pairwise
from conformance.engine.trial import Trial
from conformance.oracles.float8 import rounded, spec_in, stores_float8, unrounded
from conformance.pytest_support.suites import Settings
from conformance.spec import own_spec
from conformance.subjects import make_subject
from tuned_kernels.gradients import has_checked_gradient
from tuned_kernels.products.convolution_gradients import conv2d_input, conv2d_weight
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.registry import OPERATIONS

pytestmark = pytest.mark.slow

E4M3, E5M2 = dtypes.FLOAT8
both_formats = pytest.mark.parametrize("dtype", dtypes.FLOAT8, ids=dtypes.name)


def every(dtype, device="cpu"):
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype)


def stored(numbers, device, dtype=E4M3):
    return torch.tensor(numbers, device=device).to(dtype)


def assert_same(got, expected):
    assert got.dtype is expected.dtype
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@both_formats
def test_every_sum_of_two_is_rounded_once(dtype, device):
    x = every(dtype, device)
    a, b = x.repeat(256), bits(x).repeat_interleave(256).view(dtype)
    assert_same(kernels.add(a, b), rounded(a.float() + b.float(), dtype))


@pytest.mark.parametrize(("dtype", "limit"), [(E4M3, 448), (E5M2, math.inf)], ids=str)
def test_only_the_result_overflows(dtype, limit, device):
    top = torch.finfo(dtype).max
    x = stored([top, top, -top, -top, -top, -top], device, dtype)
    assert kernels.cumsum(x, 0).float().tolist() == [top, limit, top, 0, -top, -limit]


def test_a_number_or_a_scale_is_not_rounded_to_float8(device):
    x = stored([448.0, 0.3125], device)
    for scale in (1e-3, torch.tensor(1e-3, device=device)):
        assert_same(kernels.mul(x, scale), rounded(x.float() * 1e-3, E4M3))
    assert kernels.lt(x, 1000).all()
    assert kernels.searchsorted(stored([1.0, 448.0], device), 1000).item() == 2
    assert kernels.eq(x, 0.3).tolist() == (x.cpu() == 0.3).tolist() == [False, True]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (torch.ones(2).to(E4M3), E4M3),
        (torch.ones(2).to(E5M2), torch.bfloat16),
        (torch.ones(2, dtype=torch.float16), torch.float16),
        (torch.ones(2, dtype=torch.float64), torch.float64),
        (torch.ones(2, dtype=torch.complex64), torch.complex64),
        (torch.ones(2, dtype=torch.int64), E4M3),
        (torch.ones((), dtype=torch.float64), E4M3),
        (2.0, E4M3),
        (2j, torch.complex64),
    ],
)
def test_float8_promotes_as_the_narrowest_float(other, expected):
    x = torch.ones(2).to(E4M3)
    for operands in ((x, other), (other, x)):
        assert capture(kernels.add, *operands).problem.output.dtype is expected


@both_formats
def test_the_judge_takes_the_right_rounding_and_no_other(dtype):
    x = every(dtype)[every(dtype).float().isfinite()]
    a, b = x.repeat(len(x)), bits(x).repeat_interleave(len(x)).view(dtype)
    exact = a.float() + b.float()
    right = rounded(exact, dtype)
    assert_same(unrounded(right, exact), exact)
    for step in (1, 255):
        wrong = (bits(right) + step).view(dtype)
        assert_same(rounded(unrounded(wrong, exact), dtype), wrong)

    spec = spec_in(dtype, own_spec("sum"))
    verify = spec.judge(Inputs(spec.reference, (torch.ones(32).to(dtype),), {}))
    verify([torch.tensor(32.0).to(dtype)])
    with pytest.raises(Wrong):
        verify([torch.tensor(28.0).to(dtype)])


def test_a_convolution_is_offered_no_library_and_no_float8_accumulator():
    image, weight = torch.empty(8, 64, 32, 32, dtype=E4M3), torch.empty(64, 64, 1, 1, dtype=E4M3)
    image = image.contiguous(memory_format=torch.channels_last)
    with as_card(CARDS["h100"], runs_ptx=True):
        for function, *arguments in (
            (kernels.conv2d, image, weight),
            (conv2d_input, image.shape, weight, image),
            (conv2d_weight, image, weight.shape, image),
        ):
            call = capture(function, *arguments)
            assert not call.problem.has_vendor
            assert not {"wgmma", "padded", "halo"} & call.variants.keys()


def test_a_gradient_is_summed_over_a_broadcast_before_it_is_rounded(device):
    x, scale = stored([448.0, -448.0, 2.0], device), stored([0.25], device).requires_grad_()
    kernels.mul(x, scale).backward(stored([4.0, 2.0, -448.0], device))
    assert scale.grad.dtype is E4M3
    assert scale.grad.item() == 0


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        names = ["softmax", "var", "conv1d"]
        if Settings.of(metafunc.config).depth == "full":
            names = [
                n for n in OPERATIONS if stores_float8(own_spec(n)) and has_checked_gradient(n)
            ]
        metafunc.parametrize("name", names)


def test_a_gradient_is_that_of_float32_rounded_once(name, device):
    """The float32 gradients have cases of their own."""
    subject, dtype = make_subject(OPERATIONS[name]), dtypes.FLOAT8[len(name) % 2]
    case = {"dtype": dtypes.name(dtype), "layout": "contiguous", "extent": "small", "grad": True}
    drawn = subject.draw(case | {"gradient values": "normal"}, Pairwise(name))
    trial = Trial(
        subject.spec, drawn.arguments, torch.empty(0, device=device).device, seed=0, strict=False
    )
    frozen = {
        id(x) for x, r in zip(trial.tensors, drawn.arguments.recipes, strict=True) if r.frozen
    }

    def gradients(kind):
        leaves = []

        def leaf(tensor):
            made = tensor.to(kind if tensor.dtype is dtype else tensor.dtype, copy=True)
            if tensor.dtype is dtype and id(tensor) not in frozen:
                leaves.append(made.requires_grad_())
            return made

        args, kwargs = tree_map_only(torch.Tensor, leaf, (trial.args, trial.kwargs))
        # These normalise their rounded sum, which is their last result.
        result = tree_leaves(subject.function(*args, **kwargs))[-name.startswith("add_")]
        incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
        incoming = incoming.to(dtype).to(device, result.dtype)
        return torch.autograd.grad(result, leaves, incoming, materialize_grads=True)

    for got, wide in zip(gradients(dtype), gradients(torch.float32), strict=True):
        assert got.dtype is dtype
        slack = 1e-5 * wide.nan_to_num(0, 0, 0).abs().max().item() if wide.numel() else 0
        torch.testing.assert_close(
            unrounded(got, wide), wide, rtol=1e-5, atol=slack, equal_nan=True
        )
