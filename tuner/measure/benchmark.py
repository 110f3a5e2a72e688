"""Measuring one row of the benchmark: it is checked, and then timed beside its peers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance import terminal
from conformance.bounds import Inputs, Verify, as_outputs, with_writes
from conformance.comparison import Wrong, first_line
from conformance.engine.trial import BadSpec
from conformance.measuring import timing, traffic
from conformance.oracles.one_call import backward_pass, verify_gradients
from conformance.recipes import Arguments
from conformance.spec import Spec, own_spec, written_by
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.runtime.vendor import Vendor
from tuner import machine
from tuner.benchmarks import COMPILE, EAGER, Benchmark, Form
from tuner.errors import UsageProblem
from tuner.measure.peers import admission
from tuner.measure.peers.admission import MakesWork
from tuner.workloads import entries

Record = dict[str, Any]
# It is given a run's results so far, so that a run that is stopped loses none of them.
Save = Callable[[Record], None]

REPEATS = 21
# Calls that take so long vary little, and would be most of the run.
_LONG_US, _REPEATS_IF_LONG, _TIMED_ONCE_US = 20_000, 3, 500_000
# A row with a roof target may be this much slower than eager PyTorch, and no more.
_BEHIND_EAGER = 1.03
# The host takes as long to launch a peer as to make so many calls of ours.
_CALLS_IN_A_PEER = 3


def choose_device(gpu: str | None) -> torch.device:
    if gpu == "emulated" or not machine.installed_gpus():
        raise UsageProblem("bench needs a CUDA device: the emulator's times say nothing of a GPU's")
    device = machine.find_devices(gpu)[0]
    torch.cuda.set_device(device)
    return device


def heading(device: torch.device, **more: str) -> Record:
    """Prints what a run's figures were measured on, and returns it for the results."""
    gpu, roof = backend_for(device).gpu.name, round(timing.roof_bytes_per_us(device) / 1e6, 3)
    parts = gpu, f"torch {torch.__version__}", *more.values(), f"roof {roof} TB/s"
    terminal.console().print(", ".join(parts))
    return {"gpu": gpu, "torch": torch.__version__, **more, "roof_tb_per_s": roof}


def check(row: Benchmark, device: torch.device) -> None:
    """Of the call as it is dispatched, and of our own kernels. Raises `Wrong`."""
    call, spec, dispatched = row.call(device), own_spec(row.op), OPERATIONS[row.op]
    ours, _ = _without_vendor(dispatched, call)
    verify = _verifier(spec, call, row.checks_every)
    for function in dict.fromkeys((dispatched, ours)):
        verify(_outputs(spec, function, call))
    del verify
    if row.with_backward:
        _check_gradients(*row.sampled(dispatched, spec.reference, call))


def _check_gradients(function: Form, reference: Form, call: Arguments) -> None:
    def gradients(*args: Any, **kwargs: Any) -> Sequence[Tensor]:
        return backward_pass(partial(function, **kwargs), args)()

    for each in dict.fromkeys((gradients, _without_vendor(gradients, call)[0])):
        got = each(*call.args, **call.kwargs)
        verify_gradients(partial(reference, **call.kwargs), call.args, got)


def peers_of(row: Benchmark, device: torch.device, *, with_compile: bool) -> list[str]:
    """Without `torch.compile` a run is meant to be quick, so it keeps only a target's peer."""
    offered = admission.offered(row, device)
    return [name for name in offered if with_compile or name == row.over != COMPILE]


def admit_peer(row: Benchmark, device: torch.device, name: str) -> MakesWork:
    return admission.admit(row, device, name, partial(_verifier, own_spec(row.op), step=1))


def time_row(
    row: Benchmark, device: torch.device, peers: Mapping[str, MakesWork], roof_rate: float
) -> Record:
    """`roof_rate` is in bytes for each µs."""
    call, dispatched = row.call(device), row.whole(OPERATIONS[row.op])
    size = traffic.least_bytes(
        row.op, call.args, call.kwargs, dispatched(*call.args, **call.kwargs)
    )
    ours, choice = _without_vendor(dispatched, call)
    functions = {"ours": ours, EAGER: row.whole(row.eager)}
    functions |= {} if ours is dispatched else {"dispatched": dispatched}
    works: dict[str, timing.Work] = {
        name: partial(each, *call.args, **call.kwargs) for name, each in functions.items()
    }
    # A library's kernel may work in place, so it has tensors of its own.
    for name, make in peers.items():
        works[name] = make(call if name == COMPILE else row.call(device))
    calls = _CALLS_IN_A_PEER if peers else 1
    times = dict(zip(works, times_us([*works.values()], device, calls), strict=True))
    times["roof"] = size / roof_rate
    gib = _peak_gib(works["ours"], call) if row.most_gib and device.type == "cuda" else None
    rounded = {name: max(round(time_us, 1), 0.1) for name, time_us in times.items()}
    return {
        "name": row.name,
        "op": row.op,
        "call": entries.summary(row.entry()),
        "beside": row.beside,
        "roof_us": rounded["roof"],
        "eager_us": rounded[EAGER],
        **{field: rounded.get(name) for name, field in admission.FIELDS.items()},
        "ours_us": rounded["ours"],
        "dispatched_us": rounded.get("dispatched", rounded["ours"]),
        **({"gib": round(gib, 2)} if gib else {}),
        "target": row.target,
        "met": is_met(row, times, gib),
        "choice": str(choice),
        "dispatched_choice": str(kernels.explain(OPERATIONS[row.op], *call.args, **call.kwargs)),
    }


def is_met(row: Benchmark, times: Mapping[str, float], gib: float | None) -> bool | None:
    """None if the row has no target, or the peer that its target names was not timed."""
    if not row.target or row.over not in times:
        return None
    ours = times["ours"]
    if row.roof:
        return times["roof"] / ours >= row.roof and ours <= _BEHIND_EAGER * times[EAGER]
    return times[row.over] / ours >= (row.speedup or 0) and (gib or 0) <= (row.most_gib or 0)


def fault(error: Exception) -> str:
    """Why a call was not timed."""
    if isinstance(error, Wrong):
        return f"it is wrong: {error.message}"
    if isinstance(error, BadSpec):
        return str(error)
    return f"it raised {type(error).__name__}: {first_line(error)}"


def _peak_gib(work: timing.Work, call: Arguments) -> float:
    """With the inputs and the results."""
    inputs = sum(map(traffic.distinct_bytes, call.args))
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() - inputs
    work()
    return (torch.cuda.max_memory_allocated() - others) / 2**30


def times_us(works: Sequence[timing.Work], device: torch.device, calls: int = 1) -> list[float]:
    """Each work's median time, of fewer repeats if they are long."""
    times = dict(enumerate(timing.median_us(works, device, 1)))
    again = {number: works[number] for number in times if times[number] < _TIMED_ONCE_US}
    repeats = REPEATS if sum(map(times.__getitem__, again)) < _LONG_US else _REPEATS_IF_LONG
    medians = timing.median_us([*again.values()], device, repeats, warm_up=False, calls=calls)
    return [*(times | dict(zip(again, medians, strict=True))).values()]


def _outputs(spec: Spec, function: Callable[..., Any], call: Arguments) -> Sequence[Tensor]:
    """With what the call writes to its arguments, which then get their old values back."""
    written = written_by(spec, call.args, call.kwargs)
    before = {name: each.clone() for name, each in written.items()}
    outputs = as_outputs(with_writes(function(*call.args, **call.kwargs), written))
    for name, each in written.items():
        each.copy_(before[name])
    return outputs


def _verifier(spec: Spec, call: Arguments, step: int) -> Verify:
    inputs = Inputs(spec.reference, call.args, call.kwargs)
    if step == 1:
        return spec.judge(inputs)
    verify = spec.judge(inputs.mapped(lambda x: x[::step] if isinstance(x, Tensor) else x))
    return lambda got: verify([each[::step] for each in got])


def _without_vendor(
    function: Callable[..., Any], call: Arguments
) -> tuple[Callable[..., Any], Choice]:
    """The op as it runs under KERNELS_NO_VENDOR=1, and the choice for its first step there."""
    plans = _plans(function, call)
    if all(plan.choice.variant != Vendor.name for plan in plans):
        return function, plans[0].choice
    with mock.patch.dict(os.environ, KERNELS_NO_VENDOR="1"):
        plans = _plans(function, call)

    def planned(*args: Any, **kwargs: Any) -> Any:
        upcoming = iter(plans)
        with planned_here(lambda _: next(upcoming)):
            return function(*args, **kwargs)

    return planned, plans[0].choice


def _plans(function: Callable[..., Any], call: Arguments) -> list[Plan]:
    plans = []

    def note(step: Call) -> Plan:
        plans.append(step.plan(step.choose()))
        return plans[-1]

    with planned_here(note):
        function(*call.args, **call.kwargs)
    return plans


@contextmanager
def planned_here(make_plan: Callable[[Call], Plan]) -> Iterator[None]:
    """`planned_by`, for backward passes too, which autograd would run in threads of its own."""
    with planned_by(make_plan), torch.autograd.set_multithreading_enabled(False):
        yield


def profile_once(name: str, work: timing.Work) -> None:
    """Only a warm call lies between the profiler's start and stop."""
    work()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(name.replace("×", "x")):
        work()
        torch.cuda.synchronize()
    print(terminal.shown(f"{name}: {kernels.explain(work)}"))
