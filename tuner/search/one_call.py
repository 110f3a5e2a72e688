"""What `kernels.tune` does: a run whose workload is one call, in the user's own process."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.engine.worker import Worker
from tuned_kernels import RawKernel
from tuned_kernels.runtime.op import OPS
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import first_call
from tuned_kernels.runtime.registry import OPERATIONS, short_name
from tuned_kernels.runtime.variant import Choice
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry
from tuner.errors import UsageProblem
from tuner.measure.worker import key_info_of
from tuner.search.kept_trials import KeptTrials
from tuner.search.options import Options
from tuner.search.progress import Display
from tuner.search.tune import check_machine, run_jobs
from tuner.workloads import entries, parcels
from tuner.workloads.catalog import catalog_of, is_loading
from tuning_db import schema, store


def tune_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    budget: float,
    timeout: float,
) -> Choice:
    started, database = time.monotonic(), schema.default_path()
    launcher = getattr(function, "launcher", None)
    entry = _entry(function, args, kwargs)
    if launcher:
        launcher.look_again()
    call = _first_call(function, args, kwargs, entry)
    if is_loading.get():
        return call.choose()
    store.read(database)  # A file that cannot be used is refused before any work.
    if launcher and KeptTrials(database, budget, timeout).is_done(key_info_of(call)):
        return call.choose()

    devices = [call.problem.output.device]
    with ExitStack() as cleanup:
        # The worker imports torch while this process reads the claims.
        worker = cleanup.enter_context(closing(Worker("tuner.measure.preload")))
        is_users = hasattr(function, "like")
        target = cleanup.enter_context(parcels.packed(function)) if is_users else None
        for op in [launcher] if launcher else OPS.values():
            cleanup.callback(op.forget_plans)
        try:
            check_machine(catalog_of(target), devices)
            options = Options(budget=budget, timeout=timeout, database=database, target=target)
            display = run_jobs(
                options, devices, lambda run, _: partial(run.tune, [entry]), worker, started
            )
        except UsageProblem as problem:
            raise RuntimeError(f"tune: {problem}") from None
    failed = [result for result in display.results if not result.row]
    if failed or not key_info_of(call).is_tuned:
        why = _why_no_winner(display, budget)
        raise RuntimeError(f"tune: no winner was stored for {entries.summary(entry)}: {why}")
    return call.choose()


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Entry:
    name = getattr(function, "__name__", repr(function))
    if launcher := getattr(function, "launcher", None):
        for given in kwargs.keys() & launcher.space.values.keys():
            raise TypeError(f"tune: {given} is what {name} is tuned over, so leave it out")
    elif not hasattr(function, "like"):
        full = next((each for each, ours in OPERATIONS.items() if ours is function), None)
        if isinstance(function, RawKernel):
            raise TypeError(
                f"tune: {function.name} is a kernel. Put @kernels.tunable on a function that "
                "launches it, and tune that."
            )
        if full is None:
            raise TypeError(f"tune: {name} has nothing to tune. Put @kernels.tunable on it.")
        name = short_name(full)
    try:
        return replace(entry_for(name, function, args, kwargs), origin=name)
    except (TypeError, ValueError) as error:
        raise TypeError(f"tune: the arguments of {name}: {error}") from None


def _first_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], entry: Entry
) -> Call:
    call = first_call(function, *args, **kwargs)
    if call is None or call.problem.is_empty:
        raise ValueError(f"tune: {entries.summary(entry)} has no work to do, so nothing to tune")
    launcher = getattr(function, "launcher", None)
    if launcher and not launcher.takes(call.operands, call.options):
        raise ValueError(f"tune: {entries.summary(entry)} is outside the launcher's only=")
    return call


def _why_no_winner(display: Display, budget: float) -> str:
    for result in display.results:
        if not result.row:
            kinds = (f"{result.trials[x]} {x}, such as {why}" for x, why in result.faults.items())
            return "no configuration passed.\n  " + "\n  ".join(kinds)
    for _, reason in display.reasons:
        return f"it is {reason}"
    return f"the budget of {budget:g} s ran out. The trials are kept, and a larger one goes on."
