"""The JSON Lines file of results, from which a run goes on where an earlier one stopped."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.judge.formats.kernelbench import imported_by
from conformance.judge.results import BAD_PROBLEM, BadInput, Result, Settings, Task
from tuning_db import files, json_records

_KIND = json_records.kind("a file of the judge's results", "problem", "solution", "verdict")


def fingerprint(task: Task, settings: Settings) -> str:
    """A result stands for as long as the files and the settings are the same."""
    digest = hashlib.sha256(repr(tuple(settings)).encode())
    for path in (task.problem, task.solution, *task.workloads, *imported_by(task.solution)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


class Journal:
    """It has one line for each solution. The lines of solutions that are not judged now stay."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_stream = path, files.is_stream(path)
        files.check(path, _KIND)
        self._records: dict[tuple[Path, Path], Mapping[str, Any]] = {}
        self._can_append = False
        if path.is_file() and not self._is_stream:
            self._read()

    def earlier(self, task: Task, fingerprint: str) -> Result | None:
        record = self._records.get(_key(task.problem, task.solution), {})
        try:
            result = Result.from_record({**record})
        except (KeyError, TypeError):
            return None
        # What was lacking may have been installed since, as may what a problem failed for.
        is_settled = not any(map(result.has, ("lacking", BAD_PROBLEM, "judge")))
        return result if result.fingerprint == fingerprint and is_settled else None

    def add(self, result: Result) -> None:
        key, record = _key(result.problem, result.solution), result.to_record()
        is_new = key not in self._records
        self._records[key] = record
        if self._is_stream:
            files.write(self._path, _line(record), _KIND)
        elif is_new and self._can_append:
            with self._path.open("ab") as file:
                file.write(_line(record))
        else:
            files.write(self._path, b"".join(map(_line, self._records.values())), _KIND)
            self._can_append = True

    def _read(self) -> None:
        try:
            text = json_records.decode(json_records.read_bytes(self._path))
            records = list(json_records.records(text))
        except ValueError as error:
            raise BadInput(f"{self._path}: {error}") from None
        if records and records[-1].problem and not text.endswith("\n"):
            records.pop()  # A run was killed as it wrote this line.
        for where, value, problem in records:
            names = [value.get(x) for x in ("problem", "solution")] if type(value) is dict else [0]
            if not all(isinstance(each, str) for each in names):
                reason = problem or "it is not a result of the judge's"
                raise BadInput(f"{self._path}: {where}: {reason}. Mend or remove that line.")
            self._records[_key(value["problem"], value["solution"])] = value


def _key(problem: str | Path, solution: str | Path) -> tuple[Path, Path]:
    return Path(problem).absolute(), Path(solution).absolute()


def _line(record: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(record)}\n".encode()
