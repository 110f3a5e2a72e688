"""The command line."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import torch

from conformance import terminal
from conformance.engine.devices import WrongMachine, choose_device
from conformance.judge import report
from conformance.judge.journal import Journal, fingerprint
from conformance.judge.pairing import tasks_for
from conformance.judge.results import BAD_PROBLEM, FAILING, BadInput, Result, Settings, Task
from conformance.judge.supervisor import Supervisor
from tuned_kernels import SetupError
from tuning_db import files
from tuning_db.termination import unwinding_on_sigterm
from tuning_db.text import brief

F = TypeVar("F", bound=Callable[..., Any])

_PATH = click.Path(path_type=Path)
_INTERRUPTED = 130


def _limit(name: str, default: float, unit: str, help: str) -> Callable[[F], F]:
    def positive(context: click.Context, option: click.Parameter, value: float) -> float:
        if not 0 < value < math.inf:
            raise click.BadParameter(f"it should be a number above 0, not {value:g}")
        return value

    return click.option(
        name,
        type=float,
        default=default,
        metavar=unit,
        callback=positive,
        help=f"{help} [default: {default}]",
    )


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("problem", type=_PATH)
@click.argument("solution", type=_PATH)
@click.option(
    "--json",
    "lines",
    type=_PATH,
    metavar="FILE",
    help="Write a line of JSON for each solution. A rerun goes on from the lines that are there.",
)
@click.option("--html", type=_PATH, metavar="FILE", help="Write the results as one page.")
@click.option(
    "--device", type=click.Choice(["cuda", "cpu"]), help="By default, every GPU, or else the CPU."
)
@click.option(
    "--workloads",
    type=_PATH,
    metavar="FILE",
    multiple=True,
    help="The workloads of a FlashInfer Trace definition, if they are not in the usual place.",
)
@click.option("--compile", "against_compile", is_flag=True, help="Also time torch.compile.")
@click.option(
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="How many solutions to judge at once. By default, one for each GPU, or for each core.",
)
@_limit("--timeout", 60, "SECONDS", "The limit on one call of a solution.")
@_limit("--build-timeout", 900, "SECONDS", "The limit on building a solution.")
@_limit("--memory", 16, "GIB", "The limit on the host memory of a solution's process.")
@click.option(
    "--seed", type=click.IntRange(0, 2**31), default=0, metavar="N", help="Selects the inputs."
)
def judge(
    problem: Path,
    solution: Path,
    lines: Path | None,
    html: Path | None,
    device: str | None,
    workloads: Sequence[Path],
    against_compile: bool,
    jobs: int | None,
    timeout: float,
    build_timeout: float,
    memory: float,
    seed: int,
) -> None:
    """Judge generated kernels: right, fragile, wrong, cheats, error or unchecked.

    PROBLEM and SOLUTION are two files or two folders, in the format of KernelBench or of FlashInfer
    Trace. A solution is code, and it runs with your rights.

    The exit status is 1 if any solution cheats, has an error or is wrong, and 2 for wrong usage.
    """
    try:
        with _naming(problem):
            tasks = tasks_for(problem, solution, workloads)
        kind = choose_device(device).type
        if against_compile and kind == "cpu":
            raise BadInput("--compile: nothing is timed without a GPU")
        if html and lines and html.resolve() == lines.resolve():
            raise BadInput(f"{html}: --json and --html need a file each")
        if html:
            with _naming(html):
                files.check(html, report.PAGE)
        settings = Settings(kind, timeout, build_timeout, memory, against_compile, seed)
        with unwinding_on_sigterm(), _naming(lines):
            results = _results(tasks, settings, Journal(lines) if lines else None, jobs)
        if not (lines and lines.resolve() == Path("/dev/stdout").resolve()):
            report.print_table(results)
        if html:
            with _naming(html):
                report.write_page(html, results)
        # The other solutions have been judged all the same.
        findings = (each for result in results for each in result.findings)
        if broken := dict.fromkeys(x.message for x in findings if x.kind == BAD_PROBLEM):
            raise BadInput("\n".join(broken))
    except (BadInput, WrongMachine, SetupError) as error:
        click.echo(f"Error: {terminal.shown(error)}", err=True)
        sys.exit(2)
    except KeyboardInterrupt:
        click.echo("Stopped." + " The same command goes on from here." * bool(lines), err=True)
        sys.exit(_INTERRUPTED)
    sys.exit(any(each.verdict in FAILING for each in results))


def _results(
    tasks: Sequence[Task], settings: Settings, journal: Journal | None, jobs: int | None
) -> list[Result]:
    prints = {each: fingerprint(each, settings) for each in tasks}
    earlier = {each: journal.earlier(each, prints[each]) for each in tasks} if journal else {}
    done = {task: result for task, result in earlier.items() if result}
    if done:
        click.echo(f"{len(done)} of {len(tasks)} solutions were judged already.", err=True)
    if left := [each for each in tasks if each not in done]:
        gpus = _gpus() if settings.device == "cuda" else []
        jobs = min(jobs or len(gpus) or len(os.sched_getaffinity(0)), len(left))
        with closing(Supervisor(settings, gpus, jobs).results(left)) as results:
            for task, result in results:
                result.fingerprint, done[task] = prints[task], result
                if journal:
                    journal.add(result)
                if len(tasks) > 1:
                    line = f"[{len(done)}/{len(tasks)}] {result.verdict:9} {brief(result.solution)}"
                    click.echo(line, err=True)
    return [done[each] for each in tasks]


def _gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` must name each, for a process that is to see only that one."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(each) for each in range(count)]


@contextmanager
def _naming(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_draft = ".tuned-kernels-" in str(error.filename)
        named = path if is_draft or not error.filename else error.filename
        raise BadInput(f"{named}: {error.strerror or error}") from None
