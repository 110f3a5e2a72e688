"""Running the benchmark: each row is checked, and then timed beside its baselines in one run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

import tuned_kernels as kernels
from conformance import terminal
from conformance.bounds import Inputs, Verify, as_outputs, with_writes
from conformance.comparison import Wrong, first_line
from conformance.engine.devices import toolchain
from conformance.measuring import timing, traffic
from conformance.recipes import Arguments
from conformance.spec import Spec, own_spec, suggest, written_by
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.runtime.vendor import Vendor
from tuned_kernels.tuning.workload import file_text
from tuner import machine
from tuner.benchmarks import Benchmark, HostCost, Tensors, all_benchmarks, all_host_costs
from tuner.errors import UsageProblem

Record = dict[str, Any]
RowType = TypeVar("RowType", Benchmark, HostCost)

REPEATS = 21
# Calls that take so long vary little, and would be most of the run.
_LONG_US, _REPEATS_IF_LONG, _TIMED_ONCE_US = 20_000, 3, 500_000
# A row with a roof target may be this much slower than eager PyTorch, and no more.
_BEHIND_EAGER = 1.03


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


def run(ops: Sequence[str], device: torch.device, *, with_compile: bool) -> Record:
    """Prints the tables, and returns the same figures."""
    rows, tiny_rows = _chosen(ops)
    console = terminal.console()
    results = heading(device, toolchain=toolchain(device)) | {"wrong": [], "rows": []}
    with console.status("") as status:
        for row in rows:
            status.update(row.name)
            try:
                results["rows"].append(measure(row, device, with_compile=with_compile))
            except Wrong as wrong:
                results["wrong"].append(row.name)
                console.print(f"{row.name} is wrong, and was not timed: {wrong.message}")
    results["host"] = [measure_host(row, device) for row in tiny_rows]
    results["two_shapes_us"] = two_shapes_us(device)
    results["new_shape_us"] = new_shape_us(device)
    console.print(device_table(results["rows"]), host_table(results["host"]))
    console.print(
        "With two shapes by turns, add costs the host {ours} µs, and eager's {eager}.".format(
            **results["two_shapes_us"]
        )
    )
    console.print(f"The first call at a new shape costs the host {results['new_shape_us']:.0f} µs.")
    return results


def measure(row: Benchmark, device: torch.device, *, with_compile: bool) -> Record:
    torch.manual_seed(0)
    call, spec = row.inputs(Tensors(device)), own_spec(row.op)
    dispatched, baseline = OPERATIONS[row.op], _baseline(row)
    verify = _verifier(spec, call, row.checks_every)
    result = _outputs(spec, dispatched, call)
    verify(result)
    ours, choice = _without_vendor(dispatched, call)
    others = {}
    if ours is not dispatched:
        others["dispatched"] = dispatched
        verify(_outputs(spec, ours, call))
    size = traffic.least_bytes(row.op, call.args, call.kwargs, result)
    del verify, result

    if with_compile and (graph := compiled(row.name, baseline, call.args, call.kwargs)):
        others["compile"] = graph
    works = [
        partial(each, *call.args, **call.kwargs) for each in (ours, baseline, *others.values())
    ]
    ours_us, eager_us, *rest = times_us(works, device)
    others_us = {name: round(time_us, 1) for name, time_us in zip(others, rest, strict=True)}
    roof_us = size / timing.roof_bytes_per_us(device)

    is_met = eager_us / ours_us >= (row.speedup or 0)
    if row.roof:
        is_met &= roof_us / ours_us >= row.roof and ours_us <= _BEHIND_EAGER * eager_us
    return {
        "name": row.name,
        "op": row.op,
        "roof_us": round(roof_us, 1),
        "eager_us": round(eager_us, 1),
        "compile_us": others_us.get("compile"),
        "ours_us": round(ours_us, 1),
        "dispatched_us": others_us.get("dispatched", round(ours_us, 1)),
        "target": row.target,
        "met": is_met if row.target else None,
        "choice": str(choice),
        "dispatched_choice": str(kernels.explain(dispatched, *call.args, **call.kwargs)),
    }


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


def compiled(
    name: str, baseline: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any] | None:
    """The baseline under `torch.compile`, whose failure costs a cell and not the run."""
    torch.compiler.reset()
    graph = torch.compile(lambda *args, **kwargs: baseline(*args, **kwargs), dynamic=False)
    try:
        graph(*args, **kwargs)
    except Exception as error:
        terminal.console().print(f"{name}: torch.compile failed: {first_line(error)}")
        return None
    return graph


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
        with planned_by(lambda _: next(upcoming)):
            return function(*args, **kwargs)

    return planned, plans[0].choice


def _plans(function: Callable[..., Any], call: Arguments) -> list[Plan]:
    plans = []

    def note(step: Call) -> Plan:
        plans.append(step.plan(step.choose()))
        return plans[-1]

    with planned_by(note):
        function(*call.args, **call.kwargs)
    return plans


def measure_host(row: HostCost, device: torch.device) -> Record:
    call = row.inputs(Tensors(device))
    works = [
        partial(each, *call.args, **call.kwargs) for each in (OPERATIONS[row.op], _baseline(row))
    ]
    if row.with_backward:
        leaves = [each.requires_grad_() for each in call.args if isinstance(each, Tensor)]
        grad = torch.ones_like(works[0]())
        works = [partial(_both_passes, each, leaves, grad) for each in works]
    ours_us, eager_us = timing.host_us(works, device)
    return {
        "name": row.name,
        "eager_us": round(eager_us, 1),
        "ours_us": round(ours_us, 1),
        "limit": row.limit,
        "met": ours_us <= row.limit * eager_us,
    }


def _both_passes(forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> object:
    return torch.autograd.grad(forward(), leaves, grad)


def two_shapes_us(device: torch.device) -> dict[str, float]:
    """The host's time for a call when the op's last plan is never the one that it needs."""
    first, second = (torch.zeros(rows, 8, device=device) for rows in (8, 9))
    works = [
        lambda add=add: (add(first, first), add(second, second)) for add in (kernels.add, torch.add)
    ]
    ours, eager = timing.host_us(works, device, calls=100)
    return {"ours": round(ours / 2, 1), "eager": round(eager / 2, 1)}


def new_shape_us(device: torch.device) -> float:
    """The host's time for a call that needs a plan but no kernel, as each new length does."""
    bias = torch.zeros(64, device=device)
    inputs = [torch.zeros(length, 64, device=device) for length in range(1000, 1201)]
    kernels.add(inputs.pop(), bias)
    started = time.perf_counter()
    for each in inputs:
        kernels.add(each, bias)
    return round(1e6 * (time.perf_counter() - started) / len(inputs))


def as_workload(ops: Sequence[str]) -> str:
    return file_text(row.entry() for row in _chosen(ops)[0])


def profile(ops: Sequence[str], device: torch.device) -> None:
    for row in _chosen(ops)[0]:
        call = row.inputs(Tensors(device))
        profile_once(row.name, partial(OPERATIONS[row.op], *call.args, **call.kwargs))


def profile_once(name: str, work: timing.Work) -> None:
    """Only a warm call lies between the profiler's start and stop."""
    work()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(name.replace("×", "x")):
        work()
        torch.cuda.synchronize()
    print(terminal.shown(f"{name}: {kernels.explain(work)}"))


def device_table(records: Sequence[Record]) -> object:
    numbers = (
        "roof µs",
        "eager µs",
        "compile µs",
        "dispatched µs",
        "ours µs",
        "of roof",
        "× eager",
    )
    table = terminal.table("case", numbers=numbers, then=("target", "met", "choice"))
    for each in records:
        times = (each[f"{name}_us"] for name in ("roof", "eager", "compile", "dispatched", "ours"))
        shares = (
            f"{each['roof_us'] / each['ours_us']:.0%}",
            f"{each['eager_us'] / each['ours_us']:.2f}",
        )
        outcome = each["target"], {True: "yes", False: "NO", None: ""}[each["met"]], each["choice"]
        table.add_row(each["name"], *map(terminal.number, times), *shares, *outcome)
    return table


def host_table(records: Sequence[Record]) -> object:
    table = terminal.table(
        "host cost", numbers=("eager µs", "ours µs", "ratio", "limit"), then=["met"]
    )
    for each in records:
        ratios = f"{each['ours_us'] / each['eager_us']:.2f}", f"{each['limit']:.2f}"
        times = map(terminal.number, (each["eager_us"], each["ours_us"]))
        table.add_row(each["name"], *times, *ratios, "yes" if each["met"] else "NO")
    return table


def _chosen(ops: Sequence[str]) -> tuple[list[Benchmark], list[HostCost]]:
    known = {row.op for row in all_benchmarks()} | {row.op for row in all_host_costs()}
    for name in set(ops) - known:
        raise UsageProblem(f"--op {name}: the benchmark has no such row. {suggest(name, known)}")

    def only(rows: list[RowType]) -> list[RowType]:
        return [row for row in rows if not ops or row.op in ops]

    return only(all_benchmarks()), only(all_host_costs())


def _baseline(row: Benchmark | HostCost) -> Callable[..., Any]:
    spec = own_spec(row.op)
    return row.baseline or spec.baseline or spec.reference
