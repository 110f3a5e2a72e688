"""`patch` on linear layers in a half type, and on the activations after them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ops_run import ops_run
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuned_kernels as kernels
from tuned_kernels.integration.patching import linears

pytestmark = pytest.mark.slow
WIDTH = 16


class Block(nn.Module):
    def __init__(self, activation=None):
        super().__init__()
        self.up, self.other = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24, bias=False)
        self.act, self.down = activation or nn.GELU(), nn.Linear(24, WIDTH)

    def forward(self, x):
        hidden = self.act(self.up(x))
        if self.training:
            hidden = F.dropout(hidden, 0.0)
        return self.down(hidden)


class ByFunction(Block):
    def forward(self, x):
        return self.down(F.silu(self.up(x)))


class ReadsTwice(Block):
    def forward(self, x):
        hidden = self.up(x)
        return self.down(self.act(hidden) + hidden)


class Shares(Block):
    def forward(self, x):
        x = x * 2
        first = self.up(x)
        first += self.other(x)
        return self.down(first)


class WritesBetween(Block):
    def forward(self, x):
        x = x * 2
        first = self.up(x)
        x += 1
        return self.down(first + self.other(x))


def in_sequence(activation):
    return nn.Sequential(nn.Linear(WIDTH, 24), activation, nn.Linear(24, WIDTH))


def outcome(model, x, *, lowers=True, call=nn.Module.__call__):
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=lowers):
        result = call(model, x)
    weights = torch.arange(result.numel(), device=x.device).sin().view(result.shape)
    wanted = [x, *(each for each in model.parameters() if each.requires_grad)]
    return result, *torch.autograd.grad((result * weights).sum(), wanted, materialize_grads=True)


def assert_alike(got, right):
    for ours, own in zip(got, right, strict=True):
        assert (ours.dtype, ours.shape, ours.stride()) == (own.dtype, own.shape, own.stride())
        assert (ours - own).float().norm() <= 0.02 * own.float().norm()


def both(model, device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    for each in model.to(device, dtype).parameters():
        nn.init.normal_(each, std=0.3)
    report = kernels.patch(patched := copy.deepcopy(model), device=device, **options)
    return model, patched, torch.randn(2, 4, WIDTH, device=device, dtype=dtype), report


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (Block, 1),
        (ByFunction, 1),
        (lambda: in_sequence(nn.ReLU(inplace=True)), 1),
        (lambda: in_sequence(nn.Hardswish()), 0),
        (lambda: Block(nn.GELU("tanh")), 0),
        (ReadsTwice, 0),
        (Shares, 0),
        (WritesBetween, 0),
    ],
    ids=["module", "function", "sequence", "hardswish", "tanh", "read twice", "shared", "written"],
)
def test_training_under_autocast(make, fused, device):
    own, patched, x, report = both(make(), device)
    assert (report.swapped["linear_act"], report.left) == (fused, {})
    with ops_run() as ran:
        assert_alike(outcome(patched, x), outcome(own, x))
    assert ran["activation_backward"] == fused
    assert ran["sum"] == 2 - fused


def test_large_products_are_the_vendors(device, monkeypatch):
    monkeypatch.setattr(linears, "MOST_OWN_PRODUCTS", 0)
    for make in (Block, Shares):
        own, patched, x, _ = both(make(), device)
        with ops_run() as ran:
            assert_alike(outcome(patched, x), outcome(own, x))
        assert "add_product" in ran
        assert "mixed_linear" not in ran


@pytest.mark.parametrize("make", [Block, Shares, lambda: in_sequence(nn.SiLU())])
def test_repeated_steps_take_fast_paths_and_give_the_same(make, device, monkeypatch):
    own, patched, x, _ = both(make(), device)
    for _ in range(12):
        assert_alike(outcome(patched, x := torch.randn_like(x)), outcome(own, x))
    monkeypatch.setattr(linears, "mixed_linear", None)
    assert_alike(outcome(patched, x), outcome(own, x))


def test_float32_stays_pytorchs(device):
    own, patched, x, _ = both(Block(), device)
    with ops_run() as ran:
        got, right = (outcome(each, x, lowers=False) for each in (patched, own))
    torch.testing.assert_close(got, right, rtol=0, atol=0)
    assert not ran


def test_a_model_in_a_half_type_has_only_its_activation_fused(device):
    own, patched, x, report = both(Block(), device, torch.bfloat16)
    assert report.swapped == {"linear_act": 1}
    with ops_run() as ran:
        assert_alike(outcome(patched, x, lowers=False), outcome(own, x, lowers=False))
        with torch.no_grad():
            assert_alike([patched(x)], [own(x)])
    assert ran == {"mixed_linear": 3, "gelu": 1, "activation_backward": 1, "linear_act": 1}


@pytest.mark.parametrize("kind", ["linear", "linear_act", "norm_act"])
def test_each_kind_is_excluded_alone(kind, device):
    report = both(Block(), device, exclude={kind})[3]
    assert report.swapped.keys() == {"linear", "linear_act"} - {kind}


def test_a_write_through_data_between_two_layers_is_seen(device):
    class Clamps(Block):
        def forward(self, x):
            first = self.up(x := x * 2)
            x.data.clamp_(-0.1, 0.1)
            return self.down(first + self.other(x))

    own, patched, x, _ = both(Clamps(), device)
    assert_alike(outcome(patched, x), outcome(own, x))


@pytest.mark.parametrize("is_before", [False, True])
def test_a_forward_that_is_given_to_every_linear_layer_is_run(is_before, device, monkeypatch):
    def replace():
        monkeypatch.setattr(nn.Linear, "forward", lambda s, x: F.linear(x, s.weight, s.bias) + 1)

    if is_before:
        replace()
    own, patched, x, _ = both(Block(), device)
    if not is_before:
        replace()
    assert_alike(outcome(patched, x), outcome(own, x))


def test_a_weight_that_is_a_property_is_read(device):
    class Masked(nn.Linear):
        @property
        def weight(self):
            return nn.Module.__getattr__(self, "weight").tril()

    own, patched, x, _ = both(nn.Sequential(Masked(WIDTH, WIDTH)), device)
    assert_alike(outcome(patched, x), outcome(own, x))


@pytest.mark.parametrize("name", ["up", "act"])
def test_a_hook_sees_what_it_would_have(name, device):
    own, patched, x, _ = both(Block(), device)
    for each in (own, patched):
        getattr(each, name).register_forward_hook(lambda module, args, result: result + 1)
    assert_alike(outcome(patched, x), outcome(own, x))


def test_a_layer_that_is_replaced_or_parametrised_later_runs_its_own_code(device):
    own, patched, x, _ = both(Block(), device)
    for each in (own, patched):
        each.up = nn.Sequential(each.up, nn.Tanh())
        nn.utils.parametrizations.weight_norm(each.down)
    with ops_run() as ran:
        assert_alike(outcome(patched, x), outcome(own, x))
    assert ran["sum"] == 1


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_frozen_parameters(frozen, device):
    own, patched, x, _ = both(Block(), device)
    for name, each in (*own.named_parameters(), *patched.named_parameters()):
        each.requires_grad_(not name.endswith(frozen))
    assert_alike(outcome(patched, x), outcome(own, x))


@pytest.mark.parametrize("make", [Block, Shares])
def test_a_checkpoint(make, device):
    own, patched, x, _ = both(make(), device)
    got = outcome(patched, x, call=lambda model, x: checkpoint(model, x, use_reentrant=False))
    assert_alike(got, outcome(own, x))


def test_a_second_gradient_is_refused(device):
    _, patched, x, _ = both(Block(), device)
    with torch.autocast(device.type, torch.bfloat16):
        result = patched(x.requires_grad_())
    with pytest.raises(RuntimeError, match=r"create_graph=True .* exclude=.'linear', 'linear_act'"):
        torch.autograd.grad(result.sum(), x, create_graph=True)


def test_a_kernel_that_the_checker_rejects_is_not_installed(monkeypatch, device):
    monkeypatch.setattr(linears, "sum", lambda x, dim, dtype: x[1:].sum(dim, dtype=dtype))
    report = both(Shares(), device)[3]
    assert not report.swapped
    assert "gradient of argument 2" in str(report.left["linear"])


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        conv = nn.Conv1d(WIDTH, WIDTH, 4, padding=2, groups=2)
        self.conv = nn.utils.parametrizations.weight_norm(conv, dim=2)

    def forward(self, x):
        return self.conv(x.transpose(1, 2))


def test_a_parametrised_convolution_in_groups(device):
    own, patched, x, report = both(Positions(), device)
    assert report.swapped == {"grouped_conv1d": 1}
    with ops_run() as ran:
        assert_alike(outcome(patched, x), outcome(own, x))
    assert ran["conv2d_weight"] == 1
    for each in (own, patched):
        each.conv.register_forward_hook(lambda module, args, result: -result)
    assert_alike(outcome(patched, x), outcome(own, x))
