"""Writing a recording, which the processes of one run may share."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from tuned_kernels.runtime.registry import HOME
from tuned_kernels.tuning import workload_files
from tuned_kernels.tuning.runs import Writers
from tuned_kernels.tuning.workload import Entry
from tuning_db import files, json_records, locks

# How often each call was made. A call is its op, its module, and its arguments as JSON.
Call: TypeAlias = tuple[str, str | None, str]
Calls: TypeAlias = Counter[Call]

# For each path, the calls that this process last put there, and the file that it left.
_written: dict[Path, tuple[Calls, object]] = {}
os.register_at_fork(after_in_child=_written.clear)


def call_of(entry: Entry) -> Call:
    """Raises ValueError if a workload cannot hold it."""
    args = json.dumps(entry.to_json()["args"])
    json_records.check_nesting(args, wrapping=-1)
    if len(args) > json_records.MAX_LINE_LENGTH - 4096:
        raise ValueError("its arguments are longer than a workload's line may be")
    return entry.op, None if entry.module == HOME else entry.module, args


class Recording:
    """The file of one `record` block. Raises OSError at once if it could not be written."""

    def __init__(self, path: Path) -> None:
        files.check(path, workload_files.KIND)
        self._path, self._found = path, _stamp(path)
        self.left_out: list[str] = []

    def has_changed(self) -> bool:
        return _stamp(self._path) != self._found

    def write(self, calls: Calls) -> None:
        """Puts the calls in place of this process's earlier ones, and of other runs'.

        With no calls, it only makes sure that there is a file.
        """
        path = self._path
        if files.is_stream(path):
            files.write(path, self._encode(calls), workload_files.KIND)
            return
        with locks.writing(path):
            if not calls and path.exists():
                return
            here, earlier, others = Writers.here(), Writers.of(path), Counter[Call]()
            mine, left = _written.get(path.resolve(), (Counter(), None))
            if path.exists() and (
                self.has_changed()
                or _stamp(path) == left
                or here.share_a_run_with(earlier, path.stat().st_mtime)
            ):
                others = _read(path) - mine
                here = here._replace(ranks=here.ranks | earlier.ranks)
            data = self._encode(others + calls)
            files.write(path, data, workload_files.KIND, here.attributes(data))
            _written[path.resolve()] = calls, _stamp(path)

    def _encode(self, calls: Calls) -> bytes:
        if len(calls) > (most := json_records.MAX_RECORDS):
            self.left_out.append(f"a workload holds no calls beyond the {most:,} most frequent")
            calls = Counter(dict(calls.most_common(most)))
        launchers = {op for op, module, _ in calls if module}
        lines = []
        for (op, module, args), count in calls.items():
            home = module or (HOME if op in launchers else None)
            names = json.dumps({"op": op, "module": home} if home else {"op": op})
            lines.append(f'{names[:-1]}, "args": {args}, "count": {count}}}\n')
        return "".join(lines).encode()


class Spool:
    """Where forked children leave their calls as they make them, for most never end the block."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def add(self, call: Call, count: int) -> None:
        with self._locked():
            # The line break comes first, to end the half line of a child that was killed.
            self._file.write(f"\n{json.dumps([call, count])}".encode())

    def take(self) -> Calls:
        calls = Counter[Call]()
        if os.fstat(self._file.fileno()).st_size:
            with self._locked():
                self._file.seek(0)
                lines = self._file.read().splitlines()
                self._file.truncate(0)
            for line in lines:
                with suppress(ValueError):
                    (op, module, args), count = json.loads(line)
                    calls[op, module, args] += count
        return calls

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)  # Unlike flock's, this lock is not shared by a fork.
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


def _read(path: Path) -> Calls:
    """Nothing, if the file is damaged: no process of this run left it so."""
    calls = Counter[Call]()
    with suppress(ValueError):
        for entry in workload_files.read(path, lambda entry: None):
            calls[call_of(entry)] += entry.count
    return calls


def _stamp(path: Path) -> object:
    if not path.is_file():
        return None
    with path.open("rb") as file:  # That makes NFS ask its server, where `stat` may not.
        status = os.fstat(file.fileno())
    return status.st_ino, status.st_mtime_ns, status.st_size
