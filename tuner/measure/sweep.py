"""`bench --sweep`: ordinary calls as dispatched, beside eager PyTorch, the losers first."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from conformance import terminal
from conformance.bounds import Inputs, as_outputs
from conformance.comparison import first_line
from conformance.engine.devices import is_usable
from conformance.engine.memory_budget import release_memory
from conformance.oracles.one_call import backward_pass, verify_gradients
from conformance.recipes import Arguments
from conformance.spec import own_spec, suggest
from tuned_kernels import SetupError, preload
from tuned_kernels.runtime.flags import conv_precision, matmul_precision
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.runtime.vendor import Vendor
from tuned_kernels.tuning.workload import file_text
from tuner.errors import UsageProblem
from tuner.measure import benchmark
from tuner.measure.benchmark import Record, Save
from tuner.sweep.calls import BACKWARD, SweptCall, draw
from tuner.workloads import entries

# CUDA events cannot tell calls apart that differ by less.
TIE_US = 2.0
_CALLS_IN_A_BACKWARD_PASS = 8


def calls_of(seed: int, ops: Sequence[str]) -> list[SweptCall]:
    named = [(each.entry().op, each) for each in draw(seed)]
    known = {op for op, _ in named}
    for name in set(ops) - known:
        raise UsageProblem(f"--op {name}: seed {seed} draws no such call. {suggest(name, known)}")
    return [each for op, each in named if not ops or op in ops]


def as_workload(calls: Sequence[SweptCall]) -> str:
    return file_text(each.entry() for each in calls if each.family != BACKWARD)


def run(calls: Sequence[SweptCall], device: torch.device, save: Save) -> Record:
    """Prints the tables, and returns the same figures."""
    console, rows, wrong = terminal.console(), list[Record](), list[str]()
    results = benchmark.heading(device)
    results |= {"wrong": wrong, "rows": rows, "families": []}
    with console.status("Compiling") as status:
        if device.type == "cuda":
            with suppress(Exception):  # The call that is at fault says why, in its turn.
                compile_ahead(calls, device)
        for each in calls:
            status.update(name := _name(each))
            try:
                rows.append(measure(each, device))
            except torch.OutOfMemoryError as error:
                console.print(f"{name} was not timed: {first_line(error)}")
            except SetupError:
                raise
            except Exception as error:
                wrong.append(name)
                console.print(f"{name} was not timed, as {benchmark.fault(error)}")
            rows.sort(key=speedup)
            results["families"] = _summaries(rows)
            save(results)
            if not is_usable(device):
                console.print("That fault has ended this process's use of the GPU, and the sweep.")
                break
            release_memory()
    console.print(_calls_table(rows), _families_table(results["families"]))
    return results


def compile_ahead(calls: Sequence[SweptCall], device: torch.device) -> None:
    """The kernels of the forward calls, on every core."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as workload:
        print(file_text(each.entry() for each in calls), file=workload, flush=True)
        preload(workload.name, device)


def profile(calls: Sequence[SweptCall], device: torch.device) -> None:
    for each in calls:
        op, call = each.on(device)
        with torch.autograd.set_multithreading_enabled(False):  # The NVTX range is this thread's.
            benchmark.profile_once(_name(each), _work(each, OPERATIONS[op], call))


def measure(swept: SweptCall, device: torch.device) -> Record:
    torch.manual_seed(0)
    op, call = swept.on(device)
    spec = own_spec(op)
    ours = _work(swept, OPERATIONS[op], call)
    with _noting_choices() as choices:
        results = ours()
    if swept.family == BACKWARD:
        tf32 = (conv_precision if op.startswith("conv") else matmul_precision)() == "tf32"
        verify_gradients(partial(spec.reference, **call.kwargs), call.args, results, tf32=tf32)
    else:
        spec.judge(Inputs(spec.reference, call.args, call.kwargs))(as_outputs(results))
    del results
    eager = _work(swept, spec.baseline or spec.reference, call)
    calls = _CALLS_IN_A_BACKWARD_PASS if swept.family == BACKWARD else 1
    ours_us, eager_us = benchmark.times_us([ours, eager], device, calls)
    return {
        "name": _name(swept),
        "family": swept.family,
        "op": op,
        "eager_us": round(eager_us, 1),
        "dispatched_us": round(ours_us, 1),
        "by_vendor": any(each.variant == Vendor.name for each in choices),
        "choice": "; ".join(dict.fromkeys(map(str, choices))),
    }


def speedup(row: Record) -> float:
    eager_us, ours_us = row["eager_us"], row["dispatched_us"]
    return 1.0 if abs(eager_us - ours_us) < TIE_US else float(eager_us / ours_us)


def summary(family: str, rows: Sequence[Record]) -> Record:
    speedups = list(map(speedup, rows))
    return {
        "family": family,
        "calls": len(rows),
        "speedup": round(statistics.geometric_mean(speedups), 3),
        "over_5_percent_behind": sum(1 / each > 1.05 for each in speedups),
        "over_15_percent_behind": sum(1 / each > 1.15 for each in speedups),
        "worst": round(min(speedups), 3),
        "by_vendor": sum(row["by_vendor"] for row in rows),
    }


def _summaries(rows: Sequence[Record]) -> list[Record]:
    families = dict.fromkeys(row["family"] for row in rows)
    found = [summary(x, [row for row in rows if row["family"] == x]) for x in families]
    return [*found, summary("all", rows)] if rows else []


def _name(swept: SweptCall) -> str:
    return entries.summary(swept.entry()) + (", backward" if swept.family == BACKWARD else "")


def _work(swept: SweptCall, function: Callable[..., Any], call: Arguments) -> Callable[[], Any]:
    if swept.family == BACKWARD:
        return backward_pass(partial(function, **call.kwargs), call.args)
    return partial(function, *call.args, **call.kwargs)


@contextmanager
def _noting_choices() -> Iterator[list[Choice]]:
    choices = []

    def note(step: Call) -> Plan:
        choices.append(step.choose())
        return step.plan(choices[-1])

    with benchmark.planned_here(note):
        yield choices


def _calls_table(rows: Sequence[Record]) -> object:
    table = terminal.table("call", numbers=("eager µs", "ours µs", "× eager"), then=["choice"])
    for row in rows:
        times = map(terminal.number, (row["eager_us"], row["dispatched_us"]))
        table.add_row(row["name"], *times, f"{speedup(row):.2f}", row["choice"])
    return table


def _families_table(summaries: Sequence[Record]) -> object:
    numbers = ("calls", "× eager", "over 5% behind", "over 15% behind", "worst", "by vendor")
    table = terminal.table("family", numbers=numbers)
    for each in summaries:
        table.add_row(*(f"{x:.2f}" if isinstance(x, float) else str(x) for x in each.values()))
    return table
