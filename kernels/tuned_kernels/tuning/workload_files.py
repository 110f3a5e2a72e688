"""Reading a workload file, as an editor on any system may have left it."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tuned_kernels.tuning.workload import Entry
from tuning_db import json_records
from tuning_db.text import brief, printable

KIND = json_records.kind("a workload", "op", "args")

_MOST_PROBLEMS_SHOWN = 10
# To suggest what a bad line meant is slow, so reading stops after so many.
_MOST_BAD_LINES = 100


def read(path: Path, check: Callable[[Entry], object]) -> list[Entry]:
    """Raises ValueError, naming each line that is no entry or for which `check` raises it."""
    found, bad_lines, places = [], 0, defaultdict[str, list[str]](list)
    try:
        # A comment may be in any encoding.
        text = json_records.decode(json_records.read_bytes(path), errors="replace")
        for where, value, problem in json_records.records(text):
            try:
                if problem:
                    raise ValueError(problem)
                check(entry := Entry.from_json(value, f"{path}, {where}"))
                found.append(entry)
            except ValueError as error:
                places[brief(str(error))].append(where)
                if (bad_lines := bad_lines + 1) == _MOST_BAD_LINES:
                    break
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    if places:
        problems = [f"{path}, {at[0]}: {cause}{_others(at[1:])}" for cause, at in places.items()]
        stop = f"\nReading stopped at {where}." if bad_lines == _MOST_BAD_LINES else ""
        raise ValueError(listing(problems) + stop)
    return found


def _others(places: Sequence[str]) -> str:
    if not places:
        return ""
    more = f" and {len(places) - 3} more" if places[3:] else ""
    return f" (also {', '.join(places[:3])}{more})"


def listing(problems: Sequence[str]) -> str:
    lines = [printable(each) for each in problems[:_MOST_PROBLEMS_SHOWN]]
    if hidden := len(problems) - len(lines):
        lines.append(f"and {hidden} more lines")
    return "\n".join(lines)


@lru_cache(maxsize=1024)
def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def check_signature(entry: Entry, function: Callable[..., Any]) -> None:
    """Raises ValueError unless the entry gives the op's arguments."""
    parameters = signature(function).parameters
    for name in entry.args.keys() - parameters.keys():
        raise ValueError(f"{entry.op} has no argument {name!r}. It takes {', '.join(parameters)}.")
    for name, each in parameters.items():
        is_needed = each.default is each.empty and each.kind != each.VAR_POSITIONAL
        if is_needed and name not in entry.args:
            raise ValueError(f"{entry.op} needs the argument {name!r}")
