"""`python -m tuner`. Each command imports what it needs, so that `--help` and `db` are quick."""

from __future__ import annotations

import json
import math
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from conformance import terminal
from tuner.cli.common import (
    FILE,
    Output,
    database_option,
    op_option,
    read_existing,
    refusals,
    seconds_option,
)
from tuner.cli.db import db
from tuner.search.options import Options
from tuning_db import files, json_records, store

_RESULTS = json_records.kind("a benchmark's results", "gpu", "torch", "roof_tb_per_s")
_TABLES = json_records.kind("a file of replay's tables", "name", "parameters", "times_us")
_REPORT = files.Kind("a tuning report", lambda head: b"<title>Tuning report: " in head[:1024])

_gpu_option = click.option(
    "--gpu", metavar="NAME", help='Such as "h100", or "emulated". Default: the GPUs that are here.'
)


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@_gpu_option
@op_option
@seconds_option("--budget", 300, "Wall time in all.")
@click.option("--workload", type=FILE, help="The calls to tune, as kernels.record writes them.")
@click.option("--target", metavar="MODULE", help="A module, or a .py file, of tunable functions.")
@database_option
@click.option(
    "--storage",
    metavar="URL",
    envvar="KERNELS_STORAGE",
    help="Optuna storage through which machines share the run. Also KERNELS_STORAGE.",
)
@click.option("--refresh", is_flag=True, help="Check and time stored winners, with no search.")
@seconds_option("--timeout", 15, "When a trial has hung.")
@seconds_option("--lease", 30, "When a worker has died.")
@click.pass_context
def main(context: click.Context, /, **given: Any) -> None:
    """Search launch parameters, and store the winners that pass conformance.

    \b
    python -m tuner --gpu h100
    python -m tuner --gpu h100 --workload calls.jsonl --budget 60
    python -m tuner --gpu emulated --op relu

    Exit status: 0 done, 1 a check failed, 2 wrong usage or the wrong machine.
    """
    if command := context.invoked_subcommand:
        for name in given.keys() - {"database"}:
            if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError(f"give options after the command {command!r}, not before it")
        return
    if given["refresh"] and given["workload"]:
        raise click.UsageError("--refresh works on the stored rows, and takes no --workload")
    started = time.monotonic()
    from conformance.engine.worker import Worker

    # The worker imports torch while this process does.
    with refusals(), closing(Worker("tuner.measure.preload")) as worker:
        from tuner.search.tune import tune

        status = tune(Options(**given), worker, started)
    sys.exit(status)


@main.command()
@_gpu_option
@op_option
@click.option("--target", metavar="MODULE", help="Time this module's tunable functions, not ours.")
@click.option("--workload", type=FILE, help="With --target, the calls to time.")
@click.option("--sweep", is_flag=True, help="Time ordinary calls that are drawn from a seed.")
@click.option("--neighbours", is_flag=True, help="Move each row's sizes by up to a fifth.")
@click.option("--seed", type=int, help="Of --sweep or --neighbours. By default it is a new one.")
@database_option
@click.option("--no-compile", is_flag=True, help="Leave out the peers, which take a while.")
@seconds_option("--compile-budget", math.inf, "When to start no more rows under torch.compile.")
@click.option("--json", "json_file", type=FILE, help="Also write the results to this file.")
@click.option(
    "--profile", is_flag=True, help="Run each row once in an NVTX range, for ncu or nsys."
)
@click.option("--record", type=FILE, help="Only write the rows to this file, as a workload.")
def bench(
    gpu: str | None,
    ops: tuple[str, ...],
    target: str | None,
    workload: Path | None,
    sweep: bool,
    neighbours: bool,
    seed: int | None,
    database: Path,
    no_compile: bool,
    compile_budget: float,
    json_file: Path | None,
    profile: bool,
    record: Path | None,
) -> None:
    """Time our kernels, or yours, beside eager PyTorch, its peers and the memory roof.

    The peers are torch.compile, and for our rows Liger-Kernel and CuPy if they are installed.

    \b
    python -m tuner bench --op where
    python -m tuner bench --neighbours --no-compile
    python -m tuner bench --sweep --seed 7
    python -m tuner bench --target my_kernels.py --workload calls.jsonl
    ncu --profile-from-start off --nvtx python -m tuner bench --op add --profile
    """
    if workload and not target:
        raise click.UsageError("--workload goes with --target: our own rows are fixed")
    if record and target:
        raise click.UsageError("--record writes our own rows. For yours, use kernels.record.")
    if sweep and target:
        raise click.UsageError("--sweep draws calls of our own ops, and takes no --target")
    if neighbours and (sweep or target):
        raise click.UsageError("--neighbours moves our own rows, and takes no --sweep or --target")
    if seed is not None and not (sweep or neighbours):
        raise click.UsageError("--seed goes with --sweep or --neighbours: the other rows are fixed")
    from tuned_kernels.tuning import workload_files
    from tuner import machine
    from tuner.measure import benchmark, benchmark_run, target_benchmark
    from tuner.measure import sweep as sweeping

    with refusals():
        suite: Any = sweeping if sweep else target_benchmark if target else benchmark_run
        if sweep or neighbours:
            seed = random.randrange(10**6) if seed is None else seed
            print(f"The seed is {seed}.")
        rows: Any = None
        if not target:
            rows = sweeping.calls_of(seed or 0, ops) if sweep else suite.calls_of(ops, seed)
        if record:
            Output(record, workload_files.KIND, database).write(suite.as_workload(rows))
            return
        output = Output(json_file, _RESULTS, database) if json_file else None
        is_a_trial_run = target and gpu == "emulated" and not profile
        device = machine.find_devices(gpu)[0] if is_a_trial_run else benchmark.choose_device(gpu)
        if target:
            rows = target_benchmark.calls_of(target, workload, ops, device)
        if profile:
            suite.profile(rows, device)
            return
        seeded = {} if seed is None else {"seed": seed}

        def save(so_far: dict[str, Any]) -> None:
            if output:
                output.checkpoint(_as_json(so_far | seeded | {"unfinished": True}))

        if sweep:
            results = sweeping.run(rows, device, save)
        elif target:
            results = target_benchmark.run(rows, device, save, with_compile=not no_compile)
        else:
            results = benchmark_run.run(
                rows, device, save, with_compile=not no_compile, compile_seconds=compile_budget
            )
        if output:
            output.write(_as_json(results | seeded))
    sys.exit(int(bool(results["wrong"] or (target and not results["rows"]))))


def _as_json(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=1) + "\n"


@main.command()
@database_option
@click.option("-o", "--output", type=FILE, default="tuning-report.html", show_default=True)
def report(database: Path, output: Path) -> None:
    """Write the database as one self-contained HTML page."""
    from tuner.cli.report import render

    with refusals():
        rows, page = read_existing(database), Output(output, _REPORT, database)
        text = render(rows, database, store.read_searches(database))
        page.write(terminal.shown(text), str(output))


@main.command()
@click.argument("tables", type=FILE)
@click.option("--measure", is_flag=True, help="First time every configuration, and write TABLES.")
@click.option("--seeds", type=click.IntRange(min=1), default=20, show_default=True)
def replay(tables: Path, measure: bool, seeds: int) -> None:
    """Replay the search, and random search, on tables of every configuration's time."""
    from tuner.search import replay

    with refusals():
        if measure:
            Output(tables, _TABLES).write(replay.measure_tables())
        replay.print_comparison(replay.read_tables(tables), seeds)


@main.command()
@database_option
def doctor(database: Path) -> None:
    """Print what this machine has, and compile and run one kernel.

    Exit status: 0 kernels run here, 1 they do not, and the last lines say what to do.
    """
    from tuner.cli.doctor import diagnose

    sys.exit(diagnose(database))


main.add_command(db)
