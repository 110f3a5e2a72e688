"""`bench --target`: a user's kernels beside their references, by the benchmark's method."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tuned_kernels as kernels
from conformance import terminal
from conformance.comparison import POISONS, first_line
from conformance.engine import triton_launches
from conformance.engine.subject import Subject
from conformance.engine.trial import Trial
from conformance.measuring import timing, traffic
from conformance.spec import suggest
from tuned_kernels.tuning.workload import Entry
from tuner.errors import UsageProblem
from tuner.measure import benchmark
from tuner.measure.benchmark import Record, Save
from tuner.measure.peers import by_compile
from tuner.measure.worker import baselines_of, is_claimed
from tuner.workloads import entries, sources
from tuner.workloads.catalog import catalog_of

Calls = list[tuple[Entry, Subject]]


def calls_of(target: str, workload: Path | None, ops: Sequence[str], device: torch.device) -> Calls:
    """The calls of the target's functions that the tuner would take."""
    catalog = catalog_of(target)
    for name in set(ops) - catalog.theirs.keys():
        hint = suggest(name, catalog.theirs)
        raise UsageProblem(f"--op {name}: {target} has no such function. {hint}")
    chosen = sources.chosen(workload, ops or list(catalog.theirs), catalog, device)
    return [(entry, catalog.find(entry)) for entry in chosen]


def run(calls: Calls, device: torch.device, save: Save, *, with_compile: bool) -> Record:
    """Prints the table, and returns the same figures."""
    console = terminal.console()
    results: Record = benchmark.heading(device) | {"wrong": [], "rows": []}
    if device.type == "cpu":
        console.print("These are the CPU's times, which say nothing of a GPU's.")
    for entry, subject in calls:
        name = entries.summary(entry)
        try:
            with _trial(entry, subject, device) as trial:
                results["rows"].append(_measure(name, subject, trial, device, with_compile))
        except NotImplementedError as error:
            console.print(f"{name} was declined: {first_line(error)}")
        except kernels.SetupError:
            raise
        except Exception as error:
            results["wrong"].append(name)
            console.print(f"{name} was not timed, as {benchmark.fault(error)}")
        save(results)
    console.print(_table(results["rows"]))
    return results


def profile(calls: Calls, device: torch.device) -> None:
    for entry, subject in calls:
        name = entries.summary(entry)
        try:
            with _trial(entry, subject, device) as trial:
                benchmark.profile_once(name, partial(subject.function, *trial.args, **trial.kwargs))
        except NotImplementedError as error:
            print(terminal.shown(f"{name} was declined: {first_line(error)}"))


@contextmanager
def _trial(entry: Entry, subject: Subject, device: torch.device) -> Iterator[Trial]:
    interpreting = triton_launches.for_checking(device) if device.type == "cpu" else nullcontext()
    with torch.no_grad(), interpreting:
        arguments, out = entries.to_arguments(entry, subject)
        trial = Trial(subject.spec, arguments, device, seed=0, strict=False, out=out)
        if not is_claimed(subject, trial):
            raise NotImplementedError("it is outside only= or dtypes=")
        yield trial


def _measure(
    name: str, subject: Subject, trial: Trial, device: torch.device, with_compile: bool
) -> Record:
    trial.expect()
    outputs = trial.run(subject.function, poison=POISONS[0])
    size = traffic.least_bytes(subject.spec.name, trial.args, trial.kwargs, outputs)
    del outputs
    works: dict[str, Callable[[], object]] = {
        "ours": partial(subject.function, *trial.args, **trial.kwargs)
    }
    if reference := next(
        baselines_of(subject.spec.baseline or subject.spec.reference, trial), None
    ):
        works["eager"] = reference
        if with_compile and (compiled := _compiled(name, reference)):
            works["compile"] = compiled
    before = trial.restore if trial.writes_in_place else None
    times = timing.median_us(list(works.values()), device, benchmark.REPEATS, before)
    times_us = {each: max(round(us, 1), 0.1) for each, us in zip(works, times, strict=True)}
    return {
        "name": name,
        "op": subject.name,
        "roof_us": round(size / timing.roof_bytes_per_us(device), 1),
        **{f"{each}_us": times_us.get(each) for each in ("eager", "compile", "ours")},
        "choice": str(kernels.explain(works["ours"])),
    }


def _compiled(name: str, reference: partial[Any]) -> timing.Work | None:
    """A failure of `torch.compile` costs a cell, and not the run."""
    work = partial(by_compile.compiled(reference.func), *reference.args, **reference.keywords)
    try:
        work()
    except Exception as error:
        terminal.console().print(f"{name}: torch.compile failed: {first_line(error)}")
        return None
    return work


def _table(records: Sequence[Record]) -> object:
    numbers = ("roof µs", "reference µs", "compile µs", "yours µs", "of roof", "× reference")
    table = terminal.table("call", numbers=numbers, then=["choice"])
    for each in records:
        times = [each[f"{name}_us"] for name in ("roof", "eager", "compile", "ours")]
        roof, eager, _, ours = times
        shares = f"{roof / ours:.0%}", f"{eager / ours:.2f}" if eager else "-"
        table.add_row(each["name"], *map(terminal.number, times), *shares, each["choice"])
    return table
