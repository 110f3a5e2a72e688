"""Opening a task in whichever format it is."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from conformance.judge.formats import flashinfer, kernelbench
from conformance.judge.problem import Problem, Solution
from conformance.judge.results import Task


def opened(task: Task, folder: Path) -> tuple[Sequence[Problem], Solution]:
    """The problem at each workload, and the solution, which may unpack itself into `folder`."""
    if task.problem.suffix == ".py":
        problem = kernelbench.KernelBenchProblem(task.problem)
        return [problem], kernelbench.KernelBenchSolution(task.solution, problem)
    problems = flashinfer.problems(task.problem, task.workloads)
    return problems, flashinfer.TraceSolution(task.solution, problems[0], folder)
