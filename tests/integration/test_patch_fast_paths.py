"""A swap's fast path gives what the swap would have, and turns away every call that differs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ops_run import ops_run
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuned_kernels as kernels
from tuned_kernels.integration.patching import fast_paths
from tuned_kernels.runtime.op import OPS, Op

pytestmark = pytest.mark.slow
WIDTH = 32


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.setattr("tuned_kernels.gradients.fast_paths._SIGHTINGS", 1)


def apply_rotary(q, k, cos, sin):
    def turned(x):
        half = x.shape[-1] // 2
        partner = torch.cat([-x[..., half:], x[..., :half]], -1)
        return x * cos.unsqueeze(1) + partner * sin.unsqueeze(1)

    return turned(q), turned(k)


class Rotary(nn.Module):
    def forward(self, x):
        cos, sin = x.detach()[:, 0].cos(), x.detach()[:, 0].sin()
        q, k = apply_rotary(x, x.flip(1), cos, sin)
        return q - 2 * k


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(x.sin()) * x.cos()


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        total = x + x.sin()
        return self.norm(total) + 2 * total


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def normed():
    return nn.Sequential(nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH))


def by_batch():
    return nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())


LAYERS = [normed, by_batch, Rotary, Gated, Summed]


def outcome(model, x):
    x = x.detach().requires_grad_(torch.is_grad_enabled())
    result = model(x * 1)
    if not result.requires_grad:
        return result, *model.buffers()
    weights = torch.arange(result.numel(), device=x.device).sin().view(result.shape)
    grads = torch.autograd.grad(result, [x, *model.parameters()], weights.to(result.dtype))
    return result, *grads, *model.buffers()


class Twins:
    """A patched model that has met its input's shape, and the same model unpatched."""

    def __init__(self, make, device):
        torch.manual_seed(0)
        self.device, self.plain = device, make().to(device)
        for each in self.plain.parameters():
            nn.init.normal_(each)
        self.patched = copy.deepcopy(self.plain)
        assert kernels.patch(self.patched, device=device).swapped
        for _ in range(2):
            self.agree()

    def agree(self, change=lambda x: x, tolerance=1e-4):
        x = change(torch.randn(2, 3, 4, WIDTH, device=self.device))
        both = (outcome(each, x) for each in (self.patched, self.plain))
        torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", LAYERS)
def test_a_repeated_call_goes_straight_to_its_plans(make, mode, device, monkeypatch):
    twins = Twins(make, device)
    with mode():
        twins.agree()
        twins.agree()
        monkeypatch.setattr(Op, "run", lambda *_: pytest.fail("it took no fast path"))
        twins.agree()


@pytest.mark.parametrize("make", LAYERS)
def test_a_call_that_differs_is_not_taken_for_the_first(make, device):
    twins = Twins(make, device)
    twins.agree(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1))
    with torch.no_grad():
        twins.agree()
    twins.agree()
    for each in twins.plain, twins.patched:
        each.eval()
    twins.agree()


def test_a_new_setting_is_seen(device):
    twins = Twins(by_batch, device)
    for name, value in ("eps", 0.5), ("momentum", 0.7), ("momentum", None):
        for each in twins.plain, twins.patched:
            setattr(each[0], name, value)
        twins.agree()
        twins.agree()


def test_a_frozen_weight_gets_no_gradient_and_a_thawed_one_does(device):
    twins = Twins(normed, device)
    x = torch.randn(2, 3, 4, WIDTH, device=device)
    assert not twins.patched.requires_grad_(False)(x).requires_grad
    twins.patched.requires_grad_()
    assert twins.patched(x).requires_grad
    twins.agree()


def test_an_observer_still_sees_each_op(device):
    twins = Twins(normed, device)
    with ops_run() as ran:
        twins.agree()
    assert "rms_norm" in ran


def test_a_checkpoint_may_be_recomputed_by_a_path_that_came_later(device):
    twins = Twins(Summed, device)
    x = torch.randn(5, WIDTH, device=device)
    got = outcome(Checkpointed(twins.patched), x)
    torch.testing.assert_close(got, outcome(twins.plain, x), rtol=1e-4, atol=1e-4)


def test_a_path_is_dropped_with_its_ops_plans(device, monkeypatch):
    twins, made, real = Twins(normed, device), [], fast_paths.run_watched
    monkeypatch.setattr(fast_paths, "run_watched", lambda run: made.append(run) or real(run))
    twins.agree()
    assert not made
    OPS["rms_norm"].forget_plans()
    twins.agree()
    assert made


def test_work_of_pytorchs_is_never_skipped(device):
    def run(_, operands, options):
        return F.relu(kernels.neg(*operands))

    fast = fast_paths.FastPaths(run)
    for _ in range(3):
        x = torch.randn(8, device=device)
        torch.testing.assert_close(fast(None, (x,)), F.relu(-x))
