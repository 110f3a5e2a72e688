"""`enable` times its calls, and removes the overrides that do not pay. The times are scripted."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tuned_kernels as kernels
from tuned_kernels.integration.override import decisions, kernel, meter, routing, timing
from tuned_kernels.integration.override.meter import OVERRIDE_US, WINDOW_CALLS, Cost, Meter


class Machine:
    """A host that queues kernels, and a GPU that runs them in order."""

    def __init__(self, monkeypatch):
        self.host_us = self.gpu_done_us = 0.0
        self.removed = set()
        self.meter = Meter(self.removed.update)
        monkeypatch.setattr(meter, "perf_counter", lambda: self.host_us / 1e6)
        monkeypatch.setattr(timing, "mark", self.mark)

    def mark(self, args):
        done_us = self.gpu_done_us
        return lambda: done_us <= self.host_us

    def step(self, calls, *, enabled=True):
        """A call is its op, the host's time, and PyTorch's and our times on the GPU."""
        started = self.host_us
        for op, host_us, torch_us, our_us in calls:
            is_routed = enabled and op is not None and op not in self.removed
            self.host_us += host_us
            if is_routed:
                with torch.no_grad():
                    self.meter.arrive(())
                self.meter.note(Cost(op, OVERRIDE_US, torch_us, torch_us - our_us))
                self.host_us += OVERRIDE_US
            gpu_us = our_us if is_routed else torch_us
            self.gpu_done_us = max(self.gpu_done_us, self.host_us) + gpu_us
        self.host_us = self.gpu_done_us  # The program reads its loss.
        return self.host_us - started

    def gain(self, calls):
        """Over eager, once four windows have passed with no removal."""
        eager_us, seen = self.step(calls, enabled=False), 0
        while seen < 4 * WINDOW_CALLS:
            routed = [op for op, *_ in calls if op and op not in self.removed]
            us = self.step(calls)
            seen = 0 if self.removed.intersection(routed) else seen + (len(routed) or 10**6)
        return eager_us / us


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


TRAINING = [("mm", 25, 400, 400), ("mul", 15, 150, 70), ("add", 15, 3, 3), (None, 40, 90, 90)] * 200
DECODING = [("mm", 25, 12, 12), ("mul", 15, 3, 3), ("add", 15, 3, 3)] * 60


def test_a_step_that_keeps_the_gpu_busy_keeps_its_gain(machine):
    assert machine.gain(TRAINING) > 1.13
    assert "mul" not in machine.removed


def test_a_step_that_waits_on_the_host_loses_every_override(machine):
    assert machine.gain(DECODING) == 1
    assert machine.removed == {"mm", "mul", "add"}


def test_a_gain_is_kept_though_it_leaves_the_gpu_waiting(machine):
    small = [("add", 12, 4, 4)] * 4
    assert machine.gain([("conv", 30, 200, 40), *small] * 30) > 1.7
    assert machine.removed == {"add"}


def test_a_pause_and_a_short_slow_phase_end_no_gain(machine):
    gain = [machine.gain(TRAINING) for _ in range(3)][-1]
    machine.host_us += 60e6
    machine.gain(DECODING)
    assert machine.gain(TRAINING) >= 0.999 * gain


@pytest.mark.parametrize("seed", range(40))
def test_no_drawn_step_ends_over_three_percent_behind(machine, seed):
    draw = torch.Generator().manual_seed(seed)

    def uniform(low, high):
        return low + (high - low) * torch.rand((), generator=draw).item()

    scale, layer = 2 ** uniform(1, 8), []
    for _ in range(int(uniform(8, 40))):
        op, torch_us = int(uniform(0, 12)), scale * 2 ** uniform(-3, 2)
        our_us = torch_us * (uniform(0.3, 1) if op % 2 and torch_us > 10 else 1)
        layer.append((f"op {op}" if op < 10 else None, uniform(8, 40), torch_us, our_us))
    assert machine.gain(layer * int(uniform(4, 24))) > 0.97


@pytest.fixture
def metered(device, monkeypatch):
    """`enable` as on an idle GPU. Every call is large, and its kernels take `times` by turns."""
    scripted = SimpleNamespace(times=(10.0, 5.0), timed=0)

    def kernel_us(run, device):
        run()
        scripted.timed += 1
        return scripted.times[(scripted.timed - 1) % 2]

    ticks = iter(range(10**9))
    for module in (meter, decisions):
        monkeypatch.setattr(module, "perf_counter", lambda: next(ticks) * 400e-6)
    monkeypatch.setattr(routing, "_meters", {device.type.upper(): Meter(routing._remove)})
    monkeypatch.setattr(timing, "kernel_us", kernel_us)
    monkeypatch.setattr(timing, "mark", lambda args: lambda: True)
    monkeypatch.setattr(kernel, "_has_large", lambda args: True)
    monkeypatch.setattr(decisions, "reason_to_decline", lambda call: None)
    scripted.x = torch.ones(3, device=device)
    with kernels.enable(device=device) as scripted.routed:
        yield scripted


def _repeat(step, windows=3):
    with torch.no_grad():
        for _ in range(windows * WINDOW_CALLS):
            step()


def test_a_call_is_timed_once_and_declined_if_we_are_slower(metered):
    metered.x.exp(), metered.x.exp()
    metered.times = 10.0, 11.0
    metered.x.sin(), metered.x.sin()
    assert (metered.timed, metered.routed.calls) == (4, {"exp": 2})
    assert metered.routed.declined["sin"] == {"PyTorch's kernel measured faster": 2}


def test_a_call_that_writes_is_timed_on_a_copy(metered):
    x = metered.x
    assert x.add_(x).mul_(3).tolist() == [6] * 3
    assert (metered.timed, x._version) == (4, 2)
    assert timing.repeatable(torch.ops.aten.uniform_.default, (x,), {}) is None
    _, named = timing.repeatable(torch.ops.aten.exp.out, (x,), {"out": x})
    assert named["out"].data_ptr() != x.data_ptr()


def test_an_override_removes_itself_during_its_own_call(metered):
    _repeat(metered.x.exp)
    routed = metered.routed
    assert routed.removed == {"exp"}
    assert ("exp" in routed.ops, "sin" in routed.ops) == (False, True)
    assert WINDOW_CALLS < routed.calls["exp"] < 3 * WINDOW_CALLS
    assert "did not pay: exp" in str(routed)
    assert "tuned_kernels" not in torch._C._dispatch_dump("aten::exp")


def test_shapes_that_keep_changing_are_not_taken_for_a_warm_up(metered, monkeypatch):
    monkeypatch.setattr(decisions, "_WARM_UP_DECISIONS", 2)
    monkeypatch.setattr(meter, "WINDOW_CALLS", 16)
    monkeypatch.setattr(timing, "mark", lambda args: lambda: False)
    monkeypatch.setattr(meter, "_BUSY_POLLS", 0)
    with torch.no_grad():
        for length in range(40):
            metered.x.new_empty(16 * length + 3).exp()
    assert metered.routed.removed == {"exp"}


def test_overrides_go_only_between_training_steps(metered, monkeypatch):
    monkeypatch.setattr(meter, "WINDOW_CALLS", 16)
    x, seen = metered.x.requires_grad_(), []

    def layers(x):
        for _ in range(30):
            x = x.sin()
            seen.append("sin" in metered.routed.ops)
        return x

    for _ in range(3):
        seen.clear()
        checkpoint(layers, x.exp(), use_reentrant=False).backward(x)
        assert len(set(seen)) == 1
    assert "sin" in metered.routed.removed


def test_nothing_depends_on_timing_under_deterministic_algorithms(metered):
    metered.times = 10.0, 20.0
    torch.use_deterministic_algorithms(True)
    try:
        _repeat(metered.x.exp)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (metered.timed, metered.routed.calls["exp"]) == (0, 3 * WINDOW_CALLS)


def test_no_override_is_removed_while_two_threads_make_calls(metered):
    metered.x.exp()
    (thread := threading.Thread(target=metered.x.exp)).start()
    thread.join()
    _repeat(metered.x.exp)
    assert not metered.routed.removed


@pytest.mark.gpu
def test_a_gpu_s_calls_are_timed_and_its_queue_is_seen():
    x = torch.ones(1 << 24, device="cuda")
    assert timing.kernel_us(x.exp, x.device) > 0
    has_caught_up = timing.mark((x,))
    torch.cuda.synchronize()
    assert has_caught_up()
    with kernels.enable() as routed:
        assert x.add_(1).max().item() == 2
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(20):
                x.mul_(2)
    graph.replay()
    assert x.max().item() == 2**21
    assert routed.calls["mul"] == 20
