"""Where the calls to tune come from: the user's file, or else a built-in list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from conformance import terminal
from conformance.draw import Pairwise
from conformance.engine.subject import Drawn, Subject
from conformance.inference.matching import typical_sizes
from conformance.inference.specs import InferredSpec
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
from tuner.workloads.named_sizes import NamedSizes
from tuner.workloads.spelling import declared

# The widths of the typical calls, and the size of their other dimensions.
_TYPICAL_SIZES = {"cuda": ((1024, 4096), 3072), "cpu": ((256,), 48)}
_TYPICAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With this count, the least of the usual calls outweighs the largest typical one.
_USUAL_COUNT = 1000
_MOST_DRAWS = 50


def chosen(
    path: Path | None, ops: Sequence[str], catalog: Catalog, device: torch.device
) -> list[Entry]:
    """The calls of `ops`, or of any op, in the file or else in the built-in workload."""
    found = read(path, catalog) if path else built_in(catalog, device)
    if not (found := [entry for entry in found if not ops or entry.op in ops]):
        source, names = path or "the built-in workload", " or ".join(ops or catalog.theirs)
        raise UsageProblem(f"{source} has no call of {names}. Record some with kernels.record.")
    return found


def read(path: Path, catalog: Catalog) -> list[Entry]:
    """Every entry of a file. Raises `UsageProblem`, naming each bad line."""
    try:
        found = workload_files.read(
            path, lambda entry: workload_files.check_signature(entry, declared(catalog.find(entry)))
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
        typical = {name: list(_typical(theirs, device)) for name, theirs in catalog.theirs.items()}
        for name in (name for name, calls in typical.items() if not calls):
            print(terminal.shown(f"{name} takes no typical call of its spec: give --workload."))
        # With an origin, a call that cannot be planned is reported, and not dropped.
        return [replace(each, origin=name) for name, calls in typical.items() for each in calls]
    usual = usual_calls() if device.type == "cuda" else []
    found = [replace(each, count=_USUAL_COUNT) for each in usual]
    for name in OPERATIONS:
        found += _typical(catalog.find(Entry(name, {}, module=HOME)), device)
    return found


def _typical(subject: Subject, device: torch.device) -> Iterator[Entry]:
    """The spec's simplest case, at sizes that models use. A user's example is a call too."""
    widths, other_size = _TYPICAL_SIZES[device.type]
    spec = subject.spec
    if isinstance(spec, InferredSpec) and spec.example:
        yield (example := _example(subject, spec))
        yield from _at_typical_sizes(NamedSizes.of(example, subject), device)
        return
    usual = [dtype for dtype in _TYPICAL_DTYPES if dtype in subject.dtypes]
    for dtype in usual or subject.dtypes[:1]:
        simplest = _simplest(subject, dtypes.name(dtype))
        typical = subject.spec.typical
        calls = (
            [typical(simplest.draw, other_size, width) for width in widths]
            if typical
            else [simplest.arguments]
        )
        try:
            found = [_entry(subject, *_described(each)) for each in calls]
        except (TypeError, ValueError):
            continue  # The function cannot be called as the simplest case is.
        if named := NamedSizes.of(found[0], subject):
            found = _at_typical_sizes(named, device)
        elif not typical:
            sizes = entries.distinct_sizes(found[0])
            # Unequal sizes stay unequal, so that each can be varied alone.
            others = {size: other_size + 16 * number for number, size in enumerate(sizes[:-1])}
            found = [
                entries.resized(found[0], {**others, sizes[-1]: width}) for width in widths if sizes
            ]
        yield from (replace(each, origin="") for each in found)


def _at_typical_sizes(named: NamedSizes | None, device: torch.device) -> list[Entry]:
    widths, rows = _TYPICAL_SIZES[device.type]
    if named is None:
        return []
    return [named.at(typical_sizes(named.match, named.signature, rows, n)) for n in widths]


def _simplest(subject: Subject, dtype: str) -> Drawn:
    """A user's spec may begin with sizes of 1, which do not say what can be enlarged."""
    drawn, pick = subject.draw({"dtype": dtype}), Pairwise(subject.spec.name)
    for _ in range(0 if subject.is_ours else _MOST_DRAWS):
        if any(each.numel > 1 for each in drawn.arguments.recipes):
            break
        drawn = subject.draw({"dtype": dtype, "layout": "contiguous"}, pick)
    return drawn


def _example(subject: Subject, spec: InferredSpec) -> Entry:
    assert spec.example
    (args, kwargs), stated = spec.example, spec.signature.arguments
    try:
        return _entry(subject, (*args, *(stated[name].values for name in spec.weights)), kwargs)
    except (TypeError, ValueError) as error:
        raise UsageProblem(f"--target: the example of {subject.name}: {error}") from error


def _entry(subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
    """From a call as the checker makes it."""
    spec = subject.spec
    if isinstance(spec, InferredSpec) and not spec.passes_weights:
        args = args[: len(args) - len(spec.weights)]
    return entry_for(subject.name, declared(subject), args, kwargs)


def _described(call: Arguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    whole = tree_map_only(Assembled, lambda each: each.entry, (call.args, dict(call.kwargs)))
    return Arguments(*whole).made_with(
        lambda each: TensorEntry(each.shape, each.dtype, each.strides, on_host=each.on_host)
    )
