"""`patch` on the experts of a mixture, whose weights are stacked."""

import copy
import ctypes
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from ops_run import ops_run
from torch import nn

import tuned_kernels as kernels

pytestmark = pytest.mark.slow
COUNT, WIDTH, HIDDEN = 5, 16, 24


def gated(self, a, b):
    return self.act(a) * b


class Experts(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.second = nn.Parameter(0.3 * torch.randn(COUNT, WIDTH, HIDDEN))
        self.first = nn.Parameter(0.3 * torch.randn(COUNT, 2 * HIDDEN, WIDTH))
        self.act, self.config = act or nn.SiLU(), SimpleNamespace(capacity=None)

    gate = gated

    def forward(self, x, chosen, shares):
        total = torch.zeros_like(x)
        for expert, (up, down) in enumerate(zip(self.first, self.second, strict=True)):
            rows, ranks = (each[: self.config.capacity] for each in torch.where(chosen == expert))
            result = F.linear(self.gate(*F.linear(x[rows], up).chunk(2, -1)), down)
            total = total.index_add(0, rows, (result * shares[rows, ranks, None]).to(x.dtype))
        return total


def outcome(model, device, odd=COUNT):
    """One expert has no rows. By default, one choice is of an expert on another rank."""
    torch.manual_seed(0)
    x = torch.randn(6, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    chosen = torch.tensor([[0, 1], [4, 0], [3, 1], [1, odd], [0, 4], [4, 3]], device=device)
    shares = torch.rand(6, 2, device=device, requires_grad=True)
    result = model(x, chosen, shares)
    wanted = [x, shares, *(each for each in model.parameters() if each.requires_grad)]
    return result, *torch.autograd.grad(result, wanted, torch.randn_like(result))


def assert_alike(got, right):
    for ours, own in zip(got, right, strict=True):
        assert (ours.dtype, ours.shape) == (own.dtype, own.shape)
        assert (ours - own).float().norm() <= 0.03 * own.float().norm()


def both(model, device):
    patched = copy.deepcopy(model.to(device, torch.bfloat16))
    return model, patched, kernels.patch(patched, device=device)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(("act", "op"), [(nn.SiLU(), "silu_mul"), (nn.GELU("tanh"), "gelu_mul")])
def test_experts_in_a_loop_are_swapped(act, op, is_frozen, device):
    own, patched, report = both(Experts(act).requires_grad_(not is_frozen), device)
    assert (report.swapped, report.left) == ({"experts": 1}, {})
    with ops_run() as ran:
        assert_alike(outcome(patched, device), outcome(own, device))
    assert ran[op] == 1


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        (lambda s, a, b: gated(s, b, a), "no sum of gated experts"),
        (lambda s, a, b: gated(s, a.clamp(max=10), b), "no sum of gated experts"),
        (lambda s, a, b: gated(s, a, b) * (len(a) < 100), "no sum of gated experts"),
        (lambda s, a, b: gated(s, a, b.detach()), "ours would differ"),
        (lambda s, a, b: F.dropout(gated(s, a, b), 0.1, s.training), "between training"),
        (lambda s, a, b: setattr(s, "last", a) or gated(s, a, b), "sets last"),
        (lambda s, a, b: gated(s, a, b) * (random.random() > 1e-9), "no sum of gated experts"),
        (lambda s, a, b: gated(s, a, b) * (np.random.rand() > 1e-9), "no sum of gated experts"),
        (lambda s, a, b: gated(s, a, b) * (torch.rand(()) > 1e-9), "draws random numbers"),
    ],
    ids=["order", "clamp", "capacity", "detach", "dropout", "keeps", "random", "numpy", "torch"],
)
def test_a_look_alike_is_left_alone_with_a_reason(gate, reason, device):
    report = both(type("Other", (Experts,), {"gate": gate})().eval(), device)[2]
    assert not report.swapped
    assert reason in str(report.left["experts"])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.config, "capacity", 1),
        lambda model: setattr(model, "act", nn.Tanh()),
        lambda model: model.act.register_forward_hook(lambda module, args, result: -result),
    ],
    ids=["setting", "activation", "hook"],
)
def test_changed_experts_run_their_own_code(change, device):
    own, patched, _ = both(Experts(), device)
    change(own), change(patched)
    assert_alike(outcome(patched, device), outcome(own, device))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_those_of_transformers(implementation, device):
    config = transformers.MixtralConfig(
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_local_experts=COUNT,
        num_attention_heads=2,
        experts_implementation=implementation,
    )
    experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    for each in experts.parameters():
        nn.init.normal_(each, std=0.3)
    own, patched, report = both(experts, device)
    assert report.swapped == {"experts": 1}, report
    with ops_run() as ran:
        assert_alike(outcome(patched, device, 0), outcome(own, device, 0))
    assert ran["silu_mul"] == 1


def test_experts_with_a_large_capacity_are_left_alone(device):
    model = Experts()
    model.config.capacity = 4096
    assert "limited number of rows" in str(both(model, device)[2].left["experts"])


def test_a_mixture_with_an_identity_expert_is_left_alone(device):
    class WithIdentity(Experts):
        def forward(self, x, chosen, shares):
            kept = (shares * (chosen == COUNT)).sum(1, keepdim=True) * x
            return Experts.forward(self, x, chosen, shares) + kept

    assert "besides those that are stacked" in str(both(WithIdentity(), device)[2].left["experts"])


@pytest.fixture
def stale_memory():
    """glibc fills each new block with one byte, so two reads of unwritten memory agree."""
    set_option, perturb = ctypes.CDLL(None).mallopt, -6
    assert set_option(perturb, 0xC0)
    yield
    set_option(perturb, int(os.environ.get("MALLOC_PERTURB_", 0)))


@pytest.mark.parametrize("mode", [0, 2])
def test_unwritten_memory_is_not_taken_for_an_expert(mode, stale_memory, device):
    class Skipping(Experts):
        def forward(self, x, chosen, shares):
            unwritten = torch.empty_like(x) * shares[:, :1]
            return Experts.forward(self, x, chosen, shares).where(chosen[:, :1] < COUNT, unwritten)

    torch.set_deterministic_debug_mode(mode)
    try:
        assert both(Skipping(), device)[2].swapped == {"experts": 1}
        assert torch.get_deterministic_debug_mode() == mode
    finally:
        torch.set_deterministic_debug_mode(0)
