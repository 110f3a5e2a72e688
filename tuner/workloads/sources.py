"""Where the calls to tune come from: the user's file, or else a built-in list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from conformance.engine.subject import Subject
from conformance.recipes import Arguments, Assembled
from tuned_kernels._torch_compat import tree_map_only
from tuned_kernels.runtime import dtypes
from tuned_kernels.runtime.registry import HOME, OPERATIONS
from tuned_kernels.tuning import workload_files
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry, TensorEntry
from tuner.errors import UsageProblem
from tuner.usual_calls import usual_calls
from tuner.workloads import entries
from tuner.workloads.catalog import Catalog

# The widths of the typical calls, and the size of their other dimensions.
_TYPICAL_SIZES = {"cuda": ((1024, 4096), 3072), "cpu": ((256,), 48)}
_TYPICAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With this count, the least of the usual calls outweighs the largest typical one.
_USUAL_COUNT = 1000


def read(path: Path, catalog: Catalog) -> list[Entry]:
    """Every entry of a file. Raises `UsageProblem`, naming each bad line."""
    try:
        found = workload_files.read(
            path, lambda entry: workload_files.check_signature(entry, catalog.find(entry).function)
        )
    except OSError as error:
        raise UsageProblem(f"--workload: {path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise UsageProblem(str(error)) from error
    if not found:
        raise UsageProblem(f"--workload: {path} has no calls in it")
    return found


def refuse(problems: Sequence[str]) -> None:
    if problems:
        raise UsageProblem(workload_files.listing(problems))


def built_in(catalog: Catalog, device: torch.device) -> list[Entry]:
    """On a GPU the usual calls, and then typical ones of each op. With a target, only its own."""
    if catalog.target:
        return [each for theirs in catalog.theirs.values() for each in _typical(theirs, device)]
    usual = usual_calls() if device.type == "cuda" else []
    found = [replace(each, count=_USUAL_COUNT) for each in usual]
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
