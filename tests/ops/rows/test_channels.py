"""The batch and group norms under every geometry, and on the values where statistics go wrong."""

import pytest
import torch
import torch.nn.functional as F
from as_card import as_card
from ops_run import ops_run
from variants import under_every_configuration

import tuned_kernels as kernels
from conformance.bounds import Inputs, as_outputs
from conformance.spec import own_spec
from tuned_kernels.rows import channel_norm_backward, norms, planes
from tuned_kernels.runtime.backends.emulator.backend import thread_order
from tuned_kernels.runtime.cards import CARDS
from tuned_kernels.runtime.planning.introspection import capture

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def images(device, layout, *shape):
    torch.manual_seed(0)
    return torch.randn(shape, device=device).contiguous(memory_format=layout)


def train(x, *affine, norm=kernels.batch_norm):
    return norm(x, None, None, *affine, training=True)


@LAYOUTS
def test_every_configuration_is_right(layout, device):
    x = images(device, layout, 9, 20, 12, 28)
    verify = own_spec("batch_norm").judge(
        Inputs(None, (x, None, None), {"training": True}, strict=True)
    )
    results = under_every_configuration(kernels.batch_norm, x, None, None, training=True)
    assert len(results) == 12
    for _, found in results:
        verify(as_outputs(found[0]))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [(torch.channels_last, (8, 132, 16, 72)), (torch.contiguous_format, (8, 1, 300, 512))],
)
def test_a_plane_may_be_shared_by_hundreds_of_blocks(layout, shape):
    """On the emulator, with an H100's multiprocessors and with threads that run in reverse."""
    x = images("cpu", layout, *shape)
    call = x, *torch.randn(2, shape[1])
    with as_card(CARDS["h100"]), thread_order(reverse=True):
        got = train(*[each.requires_grad_() for each in call])
        grads = torch.autograd.grad(got, call, incoming := x.detach().sin())
    right = train(*(wide := [each.double() for each in call]), norm=F.batch_norm)
    torch.testing.assert_close(
        (got, *grads),
        (right, *torch.autograd.grad(right, wide, incoming.double())),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-5,
    )


@LAYOUTS
def test_few_partials_are_combined_with_no_launch_of_their_own(layout, monkeypatch):
    x = images("cpu", layout, 3, 20, 12, 28)
    call = x.sin(), x, None, None, *torch.randn(2, 20)
    reference = own_spec("channel_norm_backward").reference
    for most, launches in ((planes._MOST_PARTIALS, 3), (0, 5)):
        monkeypatch.setattr(planes, "_MOST_PARTIALS", most)
        with as_card(CARDS["h100"]), thread_order(reverse=True):
            planned = capture(channel_norm_backward, *call)
            assert len(planned.launches(planned.default())) == launches
            got = channel_norm_backward(*call)
        torch.testing.assert_close(got, reference(*call), rtol=1e-4, atol=1e-4)


@LAYOUTS
@pytest.mark.parametrize(("scale", "mean"), [(1, 1e4), (1e37, 0), (1e37, 2e38)])
def test_the_variance_survives_a_large_mean_and_squares_that_overflow(scale, mean, layout, device):
    x = images(device, layout, 9, 20, 12, 28) * scale + mean
    right = train(x.double(), norm=F.batch_norm)
    torch.testing.assert_close(train(x), right, check_dtype=False, rtol=0, atol=5e-3)
    torch.testing.assert_close(
        train(x).std((0, 2, 3), correction=0), x.new_ones(20), rtol=1e-4, atol=0
    )


def test_a_compiled_step_updates_the_statistics_once(device):
    x = images(device, torch.contiguous_format, 3, 4, 2, 4).requires_grad_()

    def outcome(norm):
        running = torch.zeros(4, device=device), torch.ones(4, device=device)
        result = norm(x, *running, training=True, momentum=0.25)
        return result, torch.autograd.grad(result, x, x.detach().sin()), running

    compiled = torch.compile(kernels.batch_norm, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled), outcome(F.batch_norm))


def test_a_step_is_one_op_each_way_and_updates_at_every_repeat(device):
    x = images(device, torch.contiguous_format, 3, 4, 2, 4).requires_grad_()
    ours, right = ((x.new_zeros(4), x.new_ones(4)) for _ in range(2))
    for count in range(1, 70):  # Enough for a fast path.
        version = ours[0]._version
        kernels.batch_norm(x, *ours, training=True, momentum=1 / count).backward(x.detach())
        F.batch_norm(x, *right, training=True, momentum=1 / count)
        assert ours[0]._version > version
    torch.testing.assert_close(ours, right)
    with ops_run() as ran:
        kernels.batch_norm(x, *ours, training=True).backward(x.detach())
    assert ran == {"batch_norm": 1, "channel_norm_backward": 1}


def test_an_empty_batch_leaves_the_statistics_alone(device):
    running = torch.zeros(4, device=device), torch.ones(4, device=device)
    assert kernels.batch_norm(torch.ones(0, 4, device=device), *running, training=True).shape == (
        0,
        4,
    )
    assert [each.tolist() for each in running] == [[0] * 4, [1] * 4]


def test_statistics_that_cannot_be_updated_are_refused(device):
    x, one = torch.randn(3, 4, device=device), torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="elements of running_mean share one"):
        kernels.batch_norm(x, one[:1].expand(4), one.clone(), training=True)
    with pytest.raises(RuntimeError, match="running_var overlaps running_mean"):
        kernels.batch_norm(x, one, one, training=True)
    with pytest.raises(RuntimeError, match="running_var requires grad"):
        kernels.batch_norm(x, one, one.clone().requires_grad_())


def test_a_group_norm_follows_autocast_as_its_steps_do(device):
    x = images(device, torch.contiguous_format, 3, 4, 2, 4).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        assert kernels.group_norm_act(x, 2).dtype is F.silu(F.group_norm(x, 2)).dtype


def test_a_large_group_norm_first_makes_its_channels_outermost(device, monkeypatch):
    x = images(device, torch.channels_last, 3, 4, 2, 4)
    for least, copies in ((x.numel(), {"contiguous": 1}), (x.numel() + 1, {})):
        monkeypatch.setattr(norms, "LEAST_TURNED", least)
        with ops_run() as ran:
            torch.testing.assert_close(kernels.group_norm(x, 2), F.group_norm(x, 2))
        assert ran == {**copies, "group_norm": 1}


def test_a_group_norm_saves_the_copy_that_its_backward_pass_needs(device):
    x = images(device, torch.channels_last, 3, 4, 2, 4)
    call = [each.requires_grad_() for each in (x, *torch.randn(2, 4, device=device))]

    def outcome(norm):
        result = norm(call[0], 2, *call[1:])
        return result, torch.autograd.grad(result, call, x.detach().sin().contiguous())

    with ops_run() as ran:
        got = outcome(kernels.group_norm)
    assert ran == {"contiguous": 1, "group_norm": 1, "channel_norm_backward": 1}
    torch.testing.assert_close(got, outcome(F.group_norm))


@pytest.mark.parametrize("training", [False, True])
def test_only_both_statistics_of_a_batch_can_be_measured_again(training, device):
    x = torch.randn(3, 4, device=device)
    with pytest.raises(TypeError, match="mean is None"):
        channel_norm_backward(x, x, None, x[0] if training else None, training=training)
