"""`patch` on the steps around a norm: what it fuses, and all that a delayed step could disturb."""

# Models are written in these ways.
# ruff: noqa: RET504, SIM108

import copy
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tuned_kernels as kernels
from conformance.pytest_support.suites import Settings
from tuned_kernels.integration.patching import around_norms
from tuned_kernels.runtime.planning.introspection import planned_by

pytestmark = pytest.mark.slow
SHAPE = 3, 4, 2, 4


class Block(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.bn, self.other, self.group = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.relu, self.skip, self.norm = act or nn.ReLU(True), nn.Identity(), nn.LayerNorm(4)
        self.stack = nn.Sequential(nn.BatchNorm2d(4), nn.Identity())
        self.absent, self.twice = None, True


def with_forward(forward, *args):
    return type("Written", (Block,), {"forward": forward})(*args)


def outcome(model, x):
    x = x.detach().requires_grad_()
    result = model(x * 1)
    weights = torch.arange(result.numel(), device=x.device).sin().view(result.shape)
    wanted = [x, *model.parameters()]
    grads = torch.autograd.grad((result * weights).sum(), wanted, materialize_grads=True)
    return result, result.stride(), grads, model.state_dict()


def patched(own, device, **options):
    torch.manual_seed(0)
    for each in own.to(device).parameters():
        nn.init.normal_(each)
    kernels.patch(model := copy.deepcopy(own), device=device, **options)
    return model


def fused_calls(own, model, device, run=outcome):
    """The forward ops that ran, each with its residual and activation, if both give the same."""
    x, calls = torch.randn(SHAPE, device=device), []

    def plan(call):
        name = call.op.name
        if name.endswith("_norm_act"):
            added = "+" if call.operands[3] is not None else ""
            calls.append(f"{name.partition('_')[0]}{added} {call.options[3] or ''}".strip())
        elif name.endswith("layer_norm"):
            calls.append(name)
        return call.plan(call.choose())

    with planned_by(plan), torch.autograd.set_multithreading_enabled(False):
        got = run(model, x)
    torch.testing.assert_close(got, run(own, x), rtol=1e-4, atol=1e-4)
    return calls


def as_torchvision(self, x):
    identity = x
    out = self.bn(x * 2)
    if self.absent is None:
        identity = self.other(x)
    out += identity
    out = self.relu(out)
    return out


def nested(self, x):
    out = F.relu(self.bn(x), inplace=True)
    out = self.relu(x + self.skip(self.stack(out)))
    return out


def in_a_branch(self, x, scale=None, **kwargs):
    if scale is not None:
        y = self.group(x) * scale
    else:
        y = self.group(x)
    return F.silu(y)


def by_a_choice(self, x):
    y = self.stack(x)
    return x + y if self.twice else y


def as_a_decoder(self, x):
    x = x + self.skip(x).sin()
    residual = x
    return residual + self.skip(self.norm(x))


def read_again(self, x):
    y = self.bn(x)
    z = F.relu(y)
    return z * y


def read_earlier_in_the_line(self, x):
    y = self.bn(x)
    return y + F.relu(y)


def under_another_name(self, x):
    y = self.bn(x)
    z = y
    y += x
    return z


def never_read(self, x):
    y = self.bn(x)
    y = x
    return self.relu(self.other(y))


def added_into_another(self, x):
    total = x.sin()
    view = total[:]
    total += self.bn(x)
    return view


def broadcast(self, x):
    return self.relu(self.bn(x) + x[:1])


def one_norm_twice(self, x):
    return self.bn(x) + self.bn(x.exp())


def bound_in_one_branch(self, x):
    if not self.twice:
        y = self.bn(x)
    x = self.other(x)
    if not self.twice:
        return self.relu(y)
    return x


def taken_in_one_branch(self, x):
    y = self.bn(x)
    if self.twice:
        x = self.relu(y)
    z = self.other(x)
    if self.twice:
        x = z + x
    return x


def statistics_are_read(self, x):
    y = self.bn(x)
    has_grown = self.bn.running_mean > 0
    return self.relu(y) + has_grown


def captured(self, x):
    y = self.bn(x)

    def read():
        return y

    return F.relu(y) + read()


def in_another_mode(self, x):
    y = self.bn(x)
    with torch.no_grad():
        z = F.relu(y)
    return y + z


def a_term_is_written(self, x):
    y = x.sin()
    total = x + y
    y.zero_()
    return self.norm(total)


def a_sum_of_numbers(self, x):
    y = 1 + self.twice
    return self.norm(x + y)


FORWARDS = {
    as_torchvision: ["batch", "batch+ relu"],
    nested: ["batch relu", "batch+ relu"],
    in_a_branch: ["group silu"],
    by_a_choice: ["batch+"],
    as_a_decoder: ["add_layer_norm"],
    read_again: ["batch"],
    read_earlier_in_the_line: ["batch"],
    under_another_name: ["batch"],
    never_read: ["batch", "batch relu"],
    added_into_another: ["batch"],
    broadcast: ["batch"],
    one_norm_twice: ["batch", "batch+"],
    bound_in_one_branch: ["batch"],
    taken_in_one_branch: ["batch relu", "batch+"],
    statistics_are_read: ["batch"],
    captured: ["batch"],
    in_another_mode: ["batch"],
    a_term_is_written: ["layer_norm"],
    a_sum_of_numbers: ["layer_norm"],
}


@pytest.fixture(scope="module")
def blocks(request):
    """They are patched together, so that each fused op is confirmed once."""
    own, device = nn.ModuleList(map(with_forward, FORWARDS)), Settings.of(request.config).device
    return dict(zip(FORWARDS, zip(own, patched(own, device), strict=True), strict=True))


@pytest.mark.parametrize("forward", FORWARDS)
def test_only_steps_that_no_one_can_tell_apart_are_fused(forward, blocks, device):
    own, model = copy.deepcopy(blocks[forward])
    for training in (True, False):
        assert fused_calls(own.train(training), model.train(training), device) == FORWARDS[forward]


def shortcut_writes_the_input(self, x):
    out = self.bn(x)
    out += self.relu(x)
    return out


def test_a_norm_runs_before_a_call_that_could_write_to_its_input(device):
    own = with_forward(shortcut_writes_the_input)
    run = torch.no_grad()(lambda model, x: model(x.clone()))
    assert fused_calls(own, patched(own, device), device, run) == ["batch"]


def test_hooks_and_later_changes_are_followed(blocks, device):
    (own, model), seen = copy.deepcopy(blocks[nested]), []
    model.stack[0].register_forward_hook(lambda _, __, result: seen.append(type(result)))
    assert fused_calls(own, model, device) == ["batch relu", "batch"]
    assert seen == [torch.Tensor]

    own, model = copy.deepcopy(blocks[nested])
    for each in (own, model):
        each.relu, each.bn.momentum = nn.Tanh(), None
    assert fused_calls(own, model, device) == ["batch relu", "batch+"]


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def test_an_activation_is_known_by_what_it_computes(device):
    activations = nn.Hardtanh(0, 6), Swish(), nn.Hardtanh(0, 5), nn.LeakyReLU(1e-3)
    own = nn.Sequential(*(x for act in activations for x in (nn.GroupNorm(2, 4), act)))
    expected = ["group relu6", "group silu", "group", "group"]
    assert fused_calls(own, patched(own, device), device) == expected


def test_kinds_can_be_excluded(device):
    own = with_forward(nested)
    model = patched(own, device, exclude={"norm_act", "residual", "group_norm", "layer_norm"})
    assert fused_calls(own, model, device) == ["batch", "batch"]
    assert not kernels.patch(nn.BatchNorm2d(4), device=device, exclude={"batch_norm"}).swapped


def test_a_kernel_that_leaves_other_statistics_is_not_installed(device, monkeypatch):
    right = around_norms.rows.batch_norm_act
    monkeypatch.setattr(around_norms.rows, "batch_norm_act", lambda *a, **k: right(*a, 0.11, **k))
    report = kernels.patch(nn.BatchNorm2d(4), device=device)
    assert "ours would differ" in next(iter(report.left["batch_norm"]))


def test_a_forward_whose_file_has_changed_is_left_alone(device, tmp_path):
    text = "import torch\nclass GroupNorm(torch.nn.Module):\n    def forward(self, x):\n"
    text += "        return torch.nn.functional.group_norm(x, 2)\n"
    (path := tmp_path / "edited.py").write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("2)", "4)"))
    report = kernels.patch(module.GroupNorm(), device=device)
    assert (report.swapped, list(report.left)) == ({}, ["group_norm"])


SEEN = []


class Tap(nn.Module):
    def forward(self, x):
        SEEN.append(x)
        return x


def test_a_layer_with_an_effect_elsewhere_is_neither_probed_nor_skipped(device):
    SEEN.clear()
    model = patched(nn.Sequential(nn.BatchNorm2d(4), Tap()), device)
    assert not SEEN
    results = [model(torch.randn(SHAPE, device=device)) for _ in range(2)]
    assert list(map(id, SEEN)) == list(map(id, results))


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize(
    ("convert", "calls"), [(torch.fx.symbolic_trace, ["batch"]), (torch.jit.script, [])]
)
def test_a_patched_model_can_be_traced_and_scripted(convert, calls, blocks, device):
    own, model = (convert(each.stack) for each in copy.deepcopy(blocks[nested]))
    assert fused_calls(own, model, device) == calls


class StaticGroupNorm(nn.Module):
    @staticmethod
    def forward(x):
        return F.group_norm(x, 2)


class FinalGroupNorm(nn.GroupNorm):
    def __init_subclass__(cls):
        raise TypeError("it is final")


def test_a_class_that_cannot_hold_a_swap_is_left_alone(device):
    layers = StaticGroupNorm(), FinalGroupNorm(2, 4), nn.LazyBatchNorm2d(affine=False)
    report = kernels.patch(nn.Sequential(*layers), device=device)
    assert (report.swapped, sum(map(len, report.left.values()))) == ({}, 3)
