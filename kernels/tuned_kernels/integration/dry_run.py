"""Going through a workload's calls on blank tensors, to see which ops they would run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels._torch_compat import tree_map
from tuned_kernels.runtime import sparsity
from tuned_kernels.runtime.observing import unobserved
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.runtime.registry import HOME, OPERATIONS
from tuned_kernels.tuning import workload_files
from tuned_kernels.tuning.workload import AnyDevice, Entry, SparseEntry, TensorEntry


def dry_run(
    caller: str, path: str | os.PathLike[str], device: torch.device
) -> Iterator[tuple[Entry, list[Call]]]:
    """Each entry of ours, with its calls of ops. Those of users' launchers are left out."""
    try:
        entries = workload_files.read(Path(path), _check)
    except OSError as error:
        raise type(error)(f"{caller}: workload {path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{caller}: {error}") from None
    for entry in entries:
        if entry.module in (None, HOME):
            # The entries hold the dtypes that autocast gave them.
            with unobserved(), compat.DisableAutocast():
                calls = _calls(caller, entry, device)
            yield entry, calls


def _check(entry: Entry) -> None:
    if entry.module in (None, HOME):
        if entry.op not in OPERATIONS:
            raise ValueError(f"there is no op {entry.op!r}. If it is your own, define it first.")
        workload_files.check_signature(entry, OPERATIONS[entry.op])


def _calls(caller: str, entry: Entry, device: torch.device) -> list[Call]:
    function, calls = OPERATIONS[entry.op].__wrapped__, []  # type: ignore[attr-defined]

    # Only these calls launch anything: what a sparse op runs next depends on what it finds.
    is_run = any(isinstance(each, SparseEntry) for each in entry.args.values())

    def note(call: Call) -> Any:
        results = tuple(_ones(each) for each in call.problem.outputs)
        calls.append(call)
        if is_run:
            return call.plan(call.choose())
        return SimpleNamespace(run=lambda *call: results if results[1:] else results[0])

    bound = inspect.signature(function).bind_partial()
    bound.arguments.update(tree_map(lambda value: _blank(value, device), dict(entry.args)))
    gpus = [device] if device.type == "cuda" else []
    with planned_by(note), torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            function(*bound.args, **bound.kwargs)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if not calls:  # After its first op, an operation may object to made-up data.
                raise ValueError(f"{caller}: {entry.origin}: {error}") from None
    return calls


def _ones(output: Any) -> torch.Tensor:
    """An operation that reads back a count or a range must go on to its next op."""
    tensor = torch.empty_strided(
        output.shape, output.strides, dtype=output.dtype, device=output.device
    )
    with suppress(RuntimeError):
        tensor.fill_(1)
    return tensor


def _blank(value: object, device: torch.device) -> object:
    if isinstance(value, AnyDevice):
        return device
    if isinstance(value, SparseEntry):
        return _matrix_like(value, device)
    if not isinstance(value, TensorEntry):
        return value
    reach = sum((n - 1) * step for n, step in zip(value.shape, value.strides, strict=True))
    place = "cpu" if value.on_host else device
    memory = torch.zeros(value.offset + max(reach, 0) + 1, dtype=value.dtype, device=place)
    tensor = memory.as_strided(value.shape, value.strides, value.offset)
    if not value.lazy:
        return tensor
    return tensor.conj() if tensor.is_complex() else compat.neg_view(tensor)


def _matrix_like(entry: SparseEntry, device: torch.device) -> torch.Tensor:
    """Ones from the diagonal on. The first line is the longest, and the others share the rest."""
    is_csc = entry.layout == torch.sparse_csc
    lines, width = entry.shape[::-1] if is_csc else entry.shape
    longest = entry.longest_column if is_csc else entry.longest_row
    shared = torch.arange(lines) * (entry.entries - longest) // max(lines - 1, 1)
    pointers = torch.cat((shared.new_zeros(1), longest + shared))
    line = torch.repeat_interleave(pointers.diff())
    places = (line + torch.arange(entry.entries) - pointers[line]) % max(width, 1)
    is_coo = entry.layout == torch.sparse_coo
    indices = [torch.stack((line, places))] if is_coo else [pointers, places]
    parts = [each.to(device, entry.index_dtype) for each in indices]
    ones = torch.ones(entry.entries, dtype=entry.dtype, device=device)
    return sparsity.assemble(entry.layout, entry.shape, *parts, ones)
