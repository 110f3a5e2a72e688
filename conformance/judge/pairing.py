"""Finding the problem of each solution, in two files or two folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from conformance.judge.formats import kernelbench, trace_files
from conformance.judge.results import BadInput, Task
from tuning_db import json_records

_SUFFIXES = (".py", ".json")
# As KernelBench names the samples of a run, and its problems.
_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+")


def tasks_for(problem: Path, solution: Path, workloads: Sequence[Path] = ()) -> list[Task]:
    """Raises `BadInput` for any file that is not what it should be, before anything is judged."""
    problems, solutions = _files(problem), _files(solution)
    if solution.is_dir():
        # Any other file may be a solution that was cut short.
        others = {each.resolve() for each in problems}
        others |= {x.resolve() for each in solutions for x in kernelbench.imported_by(each)}
        solutions = [
            each
            for each in solutions
            if _is_solution(each) or not (each.resolve() in others or each.name == "__init__.py")
        ]
    index = _Index(problems) if problem.is_dir() else None

    @cache
    def validated(path: Path) -> tuple[Path, ...]:
        if path.suffix == ".py":
            kernelbench.parsed(path)
            return ()
        definition = trace_files.definition(path)
        files = tuple(workloads or trace_files.workload_files(path, definition["name"]))
        if not trace_files.workloads(files, definition) and workloads:
            raise BadInput(f"{workloads[0]}: it has no workload of {definition['name']}")
        return files

    tasks = []
    for each in solutions:
        is_one_of_many = solution.is_dir()
        if is_one_of_many and each.suffix == ".json" and not _is_solution(each):
            list(trace_files.records_in(each))  # It may be a solution that was cut short.
            continue
        own = index.problem_of(each) if index else problem
        if own is None and (not is_one_of_many or _is_solution(each)):
            raise BadInput(f"{each}: no problem in {problem} goes with it. {_rule_for(each)}")
        if own is None:
            continue
        files = validated(own)
        if mismatch := _mismatch(own, each):
            if is_one_of_many:
                continue
            raise BadInput(mismatch)
        tasks.append(Task(own, each, files))
    if not tasks:
        raise BadInput(f"{solution}: it holds no solution of {problem}")
    return tasks


class _Index:
    def __init__(self, problems: Sequence[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in problems:
            for name in _names_of_problem(path):
                self._by_name[name].append(path)

    def problem_of(self, solution: Path) -> Path | None:
        for name in _names_sought_by(solution):
            found = [each for each in self._by_name.get(name, ()) if each != solution]
            # Of namesakes, the one whose folders are named as the solution's are.
            shared = {x: len(set(x.parent.parts) & set(solution.parent.parts)) for x in found}
            best = [each for each in found if shared[each] == max(shared.values())]
            if len(best) > 1:
                raise BadInput(f"{solution}: both {best[0]} and {best[1]} could be its problem")
            if best:
                return best[0]
        return None


def _names_of_problem(path: Path) -> Iterator[str]:
    if path.suffix == ".json":
        if '"reference"' in _text_of(path) and not _is_solution(path):
            yield f"definition {trace_files.definition(path)['name']}"
    elif not _is_solution(path):
        yield path.stem
        if number := re.match(r"\d+(?=_)", path.stem):
            level = re.fullmatch(r"level_?(\d+)", path.absolute().parent.name)
            yield f"level {level[1] if level else 'any'} problem {int(number[0])}"


def _names_sought_by(path: Path) -> Iterator[str]:
    """The most specific first."""
    if path.suffix == ".json":
        yield f"definition {trace_files.solution(path)['definition']}"
        return
    if sample := _SAMPLE.match(path.stem):
        yield from (f"level {level} problem {int(sample[2])}" for level in (sample[1], "any"))
    yield path.stem
    yield path.absolute().parent.name
    yield from (path.stem[: x.start()] for x in reversed(list(re.finditer(r"[-_.]", path.stem))))


def _rule_for(solution: Path) -> str:
    if solution.suffix == ".json":
        return f"Its definition is {trace_files.solution(solution)['definition']!r}."
    return "For relu.py, name it relu.py or relu_ANYTHING.py, or put it in a folder named relu."


def _mismatch(problem: Path, solution: Path) -> str | None:
    if problem.suffix != solution.suffix:
        return f"{solution}: a solution of {problem} must be a {problem.suffix} file"
    if problem.suffix == ".json":
        wanted = trace_files.solution(solution)["definition"]
        if wanted != (name := trace_files.definition(problem)["name"]):
            return f"{solution}: it solves {wanted!r}, and {problem} defines {name!r}"
    return None


def _is_solution(path: Path) -> bool:
    if path.suffix != ".py":
        return '"entry_point"' in _text_of(path)
    return "ModelNew" in _text_of(path) and not kernelbench.is_only_a_problem(path)


def _text_of(path: Path) -> str:
    return json_records.decode(path.read_bytes(), "replace")


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = (each for each in path.rglob("*") if each.suffix in _SUFFIXES and each.is_file())
        parts = {each: each.relative_to(path).parts for each in found}
        return sorted(x for x in parts if not any(part.startswith(".") for part in parts[x]))
    if not path.is_file():
        raise BadInput(f"{path}: there is no such file or folder")
    if path.suffix not in _SUFFIXES:
        raise BadInput(f"{path}: it should be a .py file of KernelBench's, or FlashInfer's .json")
    return [path]
