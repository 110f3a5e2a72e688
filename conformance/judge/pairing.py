"""Finding the problem of each solution, in two files or two folders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from conformance.judge.formats import kernelbench, trace_files
from conformance.judge.results import BadInput, Task
from tuning_db import json_records

_SUFFIXES = (".py", ".json")
# As KernelBench names the samples of a run, and its problems.
_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+")


@dataclass(frozen=True)
class _File:
    """What is known of a file is found once, however many others it is compared with."""

    path: Path

    @property
    def is_json(self) -> bool:
        return self.path.suffix == ".json"

    @cached_property
    def is_solution(self) -> bool:
        if self.is_json:
            return self.mentions('"entry_point"')
        return self.mentions("ModelNew") and not kernelbench.is_only_a_problem(self.path)

    @cached_property
    def definition(self) -> trace_files.Json:
        return trace_files.definition(self.path)

    @cached_property
    def solves(self) -> str:
        return str(trace_files.solution(self.path)["definition"])

    def mentions(self, word: str) -> bool:
        return word in json_records.decode(self.path.read_bytes(), "replace")


def tasks_for(problem: Path, solution: Path, workloads: Sequence[Path] = ()) -> list[Task]:
    """Raises `BadInput` for any file that is not what it should be, before anything is judged."""
    file_at, is_one_of_many = cache(_File), solution.is_dir()
    problems, solutions = ([*map(file_at, _files(each))] for each in (problem, solution))
    if is_one_of_many:
        # Any other file may be a solution that was cut short.
        others = {each.path.resolve() for each in problems}
        others |= {x.resolve() for each in solutions for x in kernelbench.imported_by(each.path)}
        solutions = [
            x
            for x in solutions
            if x.is_solution or not (x.path.resolve() in others or x.path.name == "__init__.py")
        ]
    index = _Index(problems) if problem.is_dir() else None

    @cache
    def validated(own: _File) -> tuple[Path, ...]:
        if not own.is_json:
            kernelbench.parsed(own.path)
            return ()
        name = own.definition["name"]
        files = tuple(workloads or trace_files.workload_files(own.path, name))
        if not trace_files.workloads(files, own.definition) and workloads:
            raise BadInput(f"{workloads[0]}: it has no workload of {name}")
        return files

    tasks = []
    for each in solutions:
        if is_one_of_many and each.is_json and not each.is_solution:
            list(trace_files.records_in(each.path))  # It may be a solution that was cut short.
            continue
        own = index.problem_of(each) if index else problems[0]
        if own is None and (not is_one_of_many or each.is_solution):
            raise BadInput(f"{each.path}: no problem in {problem} goes with it. {_rule_for(each)}")
        if own is None:
            continue
        files = validated(own)
        if mismatch := _mismatch(own, each):
            if is_one_of_many:
                continue
            raise BadInput(f"{each.path}: {mismatch}")
        tasks.append(Task(own.path, each.path, files))
    if not tasks:
        raise BadInput(f"{solution}: it holds no solution of {problem}")
    return tasks


class _Index:
    def __init__(self, problems: Sequence[_File]) -> None:
        self._by_name: dict[str, list[_File]] = defaultdict(list)
        for file in problems:
            for name in _names_of_problem(file):
                self._by_name[name].append(file)

    def problem_of(self, solution: _File) -> _File | None:
        folders = set(solution.path.parent.parts)
        for name in _names_sought_by(solution):
            found = [each for each in self._by_name.get(name, ()) if each != solution]
            # Of namesakes, the one whose folders are named as the solution's are.
            shared = {x: len(folders.intersection(x.path.parent.parts)) for x in found}
            best = [each for each in found if shared[each] == max(shared.values())]
            if len(best) > 1:
                both = f"{best[0].path} and {best[1].path}"
                raise BadInput(f"{solution.path}: both {both} could be its problem")
            if best:
                return best[0]
        return None


def _names_of_problem(file: _File) -> Iterator[str]:
    path = file.path
    if file.is_solution:
        return
    if file.is_json:
        if file.mentions('"reference"'):
            yield f"definition {file.definition['name']}"
        return
    yield path.stem
    if number := re.match(r"\d+(?=_)", path.stem):
        level = re.fullmatch(r"level_?(\d+)", path.absolute().parent.name)
        yield f"level {level[1] if level else 'any'} problem {int(number[0])}"


def _names_sought_by(file: _File) -> Iterator[str]:
    """The most specific first."""
    path = file.path
    if file.is_json:
        yield f"definition {file.solves}"
        return
    if sample := _SAMPLE.match(path.stem):
        yield from (f"level {level} problem {int(sample[2])}" for level in (sample[1], "any"))
    yield path.stem
    yield path.absolute().parent.name
    yield from (path.stem[: x.start()] for x in reversed(list(re.finditer(r"[-_.]", path.stem))))


def _rule_for(solution: _File) -> str:
    if solution.is_json:
        return f"Its definition is {solution.solves!r}."
    return "For relu.py, name it relu.py or relu_ANYTHING.py, or put it in a folder named relu."


def _mismatch(problem: _File, solution: _File) -> str | None:
    if problem.is_json != solution.is_json:
        return f"a solution of {problem.path} must be a {problem.path.suffix} file"
    if problem.is_json and solution.solves != (name := problem.definition["name"]):
        return f"it solves {solution.solves!r}, and {problem.path} defines {name!r}"
    return None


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
