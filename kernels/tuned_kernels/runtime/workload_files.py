"""Reading a workload file, as an editor on any system may have left it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tuned_kernels.runtime.workload import Entry

_MOST_PROBLEMS_SHOWN = 10


def read(path: Path, check: Callable[[Entry], object]) -> list[Entry]:
    """Raises ValueError, naming each line that is no entry or for which `check` raises it."""
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    found, problems = [], []
    for number, line in enumerate(text.split("\n"), start=1):
        line, origin = line.strip().removeprefix("\ufeff"), f"{path}, line {number}"
        if not line or line.startswith("#"):
            continue
        try:
            check(entry := Entry.from_json(json.loads(line), origin))
            found.append(entry)
        except json.JSONDecodeError as error:
            problems.append(f"{origin}: it is not JSON: {error.msg} at column {error.colno}")
        except (ValueError, RecursionError) as error:
            problems.append(f"{origin}: {error}")
    if problems:
        raise ValueError(listing(problems))
    return found


def listing(problems: Sequence[str]) -> str:
    hidden = len(problems) - _MOST_PROBLEMS_SHOWN
    lines = [*problems[:_MOST_PROBLEMS_SHOWN], *[f"and {hidden} more lines"] * (hidden > 0)]
    return "\n".join(lines)


def check_signature(entry: Entry, function: Callable[..., Any]) -> None:
    """Raises ValueError unless the entry gives the op's arguments."""
    parameters = inspect.signature(function).parameters
    for name in entry.args.keys() - parameters.keys():
        raise ValueError(f"{entry.op} has no argument {name!r}. It takes {', '.join(parameters)}.")
    for name, each in parameters.items():
        is_needed = each.default is each.empty and each.kind != each.VAR_POSITIONAL
        if is_needed and name not in entry.args:
            raise ValueError(f"{entry.op} needs the argument {name!r}")
