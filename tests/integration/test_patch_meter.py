"""A patched model times its steps, and suspends the swaps that do not pay. Times are scripted."""

import copy
import io
import threading

import pytest
import torch
from ops_run import ops_run
from torch import nn
from torch.utils.checkpoint import checkpoint

import tuned_kernels as kernels
from tuned_kernels.integration.patching import meter

WIDTH = 32
# The host's and the GPU's time for a forward pass, with the swap and without it.
HOST_BOUND, GPU_BOUND = ((30, 10), (25, 20)), ((10, 30), (8, 40))
STARVED_BUT_FASTER = (30, 10), (25, 40)


class Machine:
    """A host that queues kernels, and a GPU that runs them in order."""

    def __init__(self, monkeypatch):
        self.host_ms = self.gpu_done_ms = 0.0
        self.costs, self.has_room = HOST_BOUND, True
        monkeypatch.setattr(meter, "perf_counter", lambda: self.host_ms / 1e3)
        monkeypatch.setattr(meter, "_mark", lambda _: Mark(self))
        monkeypatch.setattr(meter, "_is_on_gpu", lambda _: True)
        monkeypatch.setattr(meter, "_has_room", lambda _: self.has_room)

    def work(self, is_swapped):
        host_ms, gpu_ms = self.costs[not is_swapped]
        self.gpu_done_ms = max(self.gpu_done_ms, self.host_ms) + gpu_ms
        self.host_ms += host_ms

    def wait(self):
        self.host_ms = max(self.host_ms, self.gpu_done_ms)


class Mark:
    def __init__(self, machine):
        self._machine, self.ms = machine, max(machine.host_ms, machine.gpu_done_ms)

    def query(self):
        return self.ms <= self._machine.host_ms

    def elapsed_time(self, later):
        assert self.query()
        assert later.query()
        return later.ms - self.ms


class WrittenOut(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))


class Model(nn.Module):
    """`history` says, for each call, whether its layer was swapped."""

    machine = None

    def __init__(self, layer):
        super().__init__()
        self.layer, self.history = layer, []

    def forward(self, x, is_checkpointed=False):
        with ops_run() as ran:
            y = checkpoint(self.layer, x, use_reentrant=False) if is_checkpointed else self.layer(x)
        self.history.append(bool(ran))
        self.machine.work(bool(ran))
        return y


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(Model, "machine", Machine(monkeypatch))
    return Model.machine


@pytest.fixture
def model(machine, device):
    model = Model(nn.LayerNorm(WIDTH)).to(device)
    model.report = kernels.patch(model, device=device)
    return model


def train(model, device, steps=45, rows=lambda step: 4, **options):
    for step in range(steps):
        x = torch.randn(rows(step), WIDTH, device=device, requires_grad=True)
        model(x, **options).sum().backward()
        model.machine.wait()
    return model.history[-1]


def test_a_swap_that_makes_the_step_wait_on_the_host_is_suspended(model, device):
    assert train(model, device, 2)
    assert model.report.is_measuring
    assert not train(model, device)
    assert not model.report.is_measuring


def test_a_swap_that_gains_is_kept_though_the_gpu_waits(machine, model, device):
    machine.costs = STARVED_BUT_FASTER
    assert train(model, device)
    assert not all(model.history)


@pytest.mark.parametrize("setting", [{"costs": GPU_BOUND}, {"has_room": False}])
def test_a_busy_or_full_gpu_never_runs_fewer_swaps(machine, model, device, setting):
    vars(machine).update(setting)
    train(model, device, 12)
    assert all(model.history)
    assert not model.report.is_measuring


def test_each_size_has_its_own_decision(machine, model, device):
    assert not train(model, device)
    machine.costs = GPU_BOUND
    assert train(model, device, 12, lambda step: 64)
    assert not train(model, device, 1)


def test_a_decision_is_renewed(machine, model, device, monkeypatch):
    monkeypatch.setattr(meter, "_LIFETIME", 50)
    assert not train(model, device)
    machine.costs = GPU_BOUND
    assert train(model, device, 12)


def test_deterministic_algorithms_run_every_swap(model, device):
    assert not train(model, device)
    torch.use_deterministic_algorithms(True)
    try:
        train(model, device, 12)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(model.history[-12:])


@pytest.mark.parametrize(("rows", "is_kept"), [(lambda n: 16, True), (lambda n: 16 + n % 9, False)])
def test_a_swap_of_several_kernels_is_tried_only_if_shapes_change(machine, device, rows, is_kept):
    model = Model(WrittenOut())
    assert kernels.patch(model, device=device).swapped
    assert train(model, device, rows=rows) == all(model.history) == is_kept


def test_a_checkpoint_runs_the_same_swaps_twice_whatever_the_level(model, device):
    for _ in range(20):
        x = torch.randn(4, WIDTH, device=device, requires_grad=True)
        early = checkpoint(model.layer, x, use_reentrant=False)
        later = model(x, is_checkpointed=True) + model(x)
        assert model.history[-2]
        (got,) = torch.autograd.grad((early * later).sum(), x)
        (right,) = torch.autograd.grad((2 * torch.layer_norm(x, (WIDTH,)) ** 2).sum(), x)
        torch.testing.assert_close(got, right, rtol=0, atol=1e-4)
    assert not all(model.history)


def test_a_second_thread_may_call_the_model_in_a_trial(model, device):
    def call_in_a_thread(*_):
        hook.remove()
        other = threading.Thread(target=train, args=(model, device, 1))
        other.start()
        other.join()

    hook = model.layer.register_forward_hook(call_in_a_thread)
    assert not train(model, device)
    assert len(model.history) == 46


def test_a_model_with_suspended_swaps_is_copied_saved_and_unpatched(machine, model, device):
    del model.report
    assert not train(model, device)
    assert train(copy.deepcopy(model), device, 1)
    assert not train(model, device, 1)
    torch.save(model, file := io.BytesIO())
    assert b"tuned_kernels" not in file.getvalue()
    kernels.unpatch(model)
    assert (type(model), type(model.layer)) == (Model, nn.LayerNorm)
