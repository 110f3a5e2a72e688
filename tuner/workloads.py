"""Where the calls to tune come from: the user's file, or else a built-in list."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from conformance.recipes import Arguments, Assembled
from conformance.subject import Subject
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.public import HOME, OPERATIONS
from tuned_kernels.runtime.recording import entry_for
from tuned_kernels.runtime.workload import Entry, TensorEntry
from tuner import entries
from tuner.benchmarks import all_benchmarks
from tuner.catalog import Catalog
from tuner.errors import UsageProblem

# The widths of the typical calls, and the size of their other dimensions.
_TYPICAL_SIZES = {"cuda": ((1024, 4096), 3072), "cpu": ((256,), 48)}
_TYPICAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_PROBLEMS_SHOWN = 10


def read(path: Path, catalog: Catalog) -> list[Entry]:
    """Every entry of a file. Raises `UsageProblem`, naming each bad line."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageProblem(f"--workload: {path} cannot be read: {error.strerror}") from error
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    found, problems = [], []
    for number, line in enumerate(text.split("\n"), start=1):
        line, origin = line.strip().removeprefix("\ufeff"), f"{path}, line {number}"
        if not line or line.startswith("#"):
            continue
        try:
            entry = Entry.from_json(json.loads(line), origin)
            entries.check_signature(entry, catalog.find(entry))
            found.append(entry)
        except json.JSONDecodeError as error:
            problems.append(f"{origin}: it is not JSON: {error.msg} at column {error.colno}")
        except (ValueError, RecursionError) as error:
            problems.append(f"{origin}: {error}")
    refuse(problems)
    if not found:
        raise UsageProblem(f"--workload: {path} has no calls in it")
    return found


def refuse(problems: Sequence[str]) -> None:
    if problems:
        hidden = len(problems) - _MOST_PROBLEMS_SHOWN
        lines = [*problems[:_MOST_PROBLEMS_SHOWN], *[f"and {hidden} more lines"] * (hidden > 0)]
        raise UsageProblem("\n".join(lines))


def built_in(catalog: Catalog, device: torch.device) -> list[Entry]:
    """Typical calls of each op, and on a GPU the benchmark's. With a target, only its own."""
    if catalog.target:
        return [each for theirs in catalog.theirs.values() for each in _typical(theirs, device)]
    found = [row.entry() for row in all_benchmarks()] if device.type == "cuda" else []
    for name in OPERATIONS:
        found += _typical(catalog.find(Entry(name, {}, module=HOME)), device)
    return found


def _typical(subject: Subject, device: torch.device) -> Iterator[Entry]:
    """The spec's simplest case, at sizes that models use."""
    widths, other_size = _TYPICAL_SIZES[device.type]
    usual = [dtype for dtype in _TYPICAL_DTYPES if dtype in subject.dtypes]
    for dtype in usual or subject.dtypes[:1]:
        simplest = subject.draw({"dtype": dtypes.name(dtype)})
        typical = subject.spec.typical
        calls = (
            [typical(simplest.draw, other_size, width) for width in widths]
            if typical
            else [simplest.arguments]
        )
        try:
            found = [entry_for(subject.name, subject.function, *_described(each)) for each in calls]
        except (TypeError, ValueError):
            continue  # The function cannot be called as the simplest case is.
        if not typical:
            sizes = entries.distinct_sizes(found[0])
            # Unequal sizes stay unequal, so that each can be varied alone.
            others = {size: other_size + 16 * number for number, size in enumerate(sizes[:-1])}
            found = [
                entries.resized(found[0], {**others, sizes[-1]: width}) for width in widths if sizes
            ]
        yield from (replace(each, origin="") for each in found)


def _described(call: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    whole = tree_map_only(Assembled, lambda each: each.entry, (call.args, dict(call.kwargs)))
    return Arguments(*whole).made_with(
        lambda each: TensorEntry(each.shape, each.dtype, each.strides, on_host=each.on_host)
    )
