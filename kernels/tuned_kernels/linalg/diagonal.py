"""Checking the diagonal of a triangle first, so that the host need not wait for the solve."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tuned_kernels.linalg.failures import Report
from tuned_kernels.linalg.problem import LinalgProblem, Task
from tuned_kernels.runtime.arguments import Argument, Indexer, compound, u64
from tuned_kernels.runtime.layout import ceil_div
from tuned_kernels.runtime.sources import Kernel, Launch, instantiate

DIAGONAL = Path(__file__).with_name("diagonal.cu")
_THREADS = 256
_NULL = u64(0)


def checks_first(problem: LinalgProblem) -> bool:
    """Solving a small triangle takes no longer than checking it."""
    report = problem.task.operands[0]
    assert isinstance(report, Report)
    return report.explain is not None and problem.side > 8


def unchecked(problem: LinalgProblem) -> LinalgProblem:
    """The solve that follows the check."""
    report, *others = problem.task.operands
    assert isinstance(report, Report)
    return replace(problem, task=replace(problem.task, operands=[report.silenced(), *others]))


def check(problem: LinalgProblem, counters: Argument = _NULL, counter_bytes: int = 0) -> Launch:
    work = Task(problem.dtype, problem.matrix.batch, problem.task.operands[:2], ())
    kernel = Kernel(DIAGONAL, instantiate("check_diagonal", work.ctype, work.rank))
    span, words = compound("Span", work.shape(), u64(0)), counter_bytes // 8
    arguments = [span, *work.arguments(), Indexer(64).divisor(problem.side), counters, u64(words)]
    blocks = ceil_div(max(work.count * problem.side, words), _THREADS)
    return Launch(kernel, blocks, _THREADS, arguments, ends_wait=True)
