"""`record`: writing down the calls that a program makes, for the tuner."""

from __future__ import annotations

import inspect
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from math import isinf
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime import public, sparsity
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.workload import Entry, decode, encode, file_text

# Round values of these have kernels of their own, as a square does. Others are counted as one.
_FORMING = ("exponent", "p", "alpha", "beta")


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the calls made within the block, in any thread, as a workload for the tuner.

    The file holds shapes, strides, dtypes and counts, and no tensor's data. It is replaced when the
    block ends, even if that is by an exception.
    """
    target = Path(path).absolute()
    if target.is_dir():
        raise IsADirectoryError(f"record: path {path} is a folder")
    draft = target.with_name(f"{target.name}.{os.getpid()}-{threading.get_ident()}.part")
    try:
        draft.touch()  # A path that cannot be written fails now, and not after the run.
    except OSError as error:
        raise type(error)(f"record: path {path} cannot be written: {error.strerror}") from None
    recorder = _Recorder()
    public.observers.append(recorder)
    try:
        yield
    finally:
        public.observers.remove(recorder)
        draft.write_text(file_text(recorder.entries()), encoding="utf-8")
        draft.replace(target)
        for reason in recorder.left_out:
            warnings.warn(f"record: {reason}, so those calls are left out", stacklevel=3)


def entry_for(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Entry:
    """One call as a workload entry. Raises ValueError if the format cannot hold an argument."""
    named = inspect.signature(function).bind(*args, **kwargs).arguments
    described = {parameter: decode(encode(value)) for parameter, value in named.items()}
    module = getattr(function, "home", None)
    if name == "matmul" and module is None:
        name = sparsity.product_of(named["input"], named["other"]) or name
    return Entry(name, described, module=module)


class _Recorder:
    def __init__(self) -> None:
        self.left_out: set[str] = set()
        self._entries: dict[Hashable, Entry | None] = {}
        self._counts: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def __call__(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        key: tuple[Any, ...] = function, outline(args), outline(tuple(kwargs.items()))
        key += tuple(_deciding(function, args, kwargs))
        with self._lock:
            if key not in self._entries:
                try:
                    self._entries[key] = entry_for(name, function, args, kwargs)
                except (TypeError, ValueError) as error:
                    self._entries[key] = None
                    self.left_out.add(f"{name}: {error}")
            self._counts[key] = self._counts.get(key, 0) + 1

    def entries(self) -> list[Entry]:
        with self._lock:
            counted = [(entry, self._counts[key]) for key, entry in self._entries.items() if entry]
        launchers = {entry.op for entry, _ in counted if entry.module}
        return [
            replace(entry, count=count, module=entry.module or _ours_if(entry.op in launchers))
            for entry, count in counted
        ]


def _deciding(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[Hashable]:
    """What an outline leaves out, and yet may choose another kernel."""
    for name, value in (*zip(_parameters(function), args, strict=False), *kwargs.items()):
        if isinstance(value, bool):  # It equals an integer, and promotes otherwise.
            yield name, bool
        elif isinstance(value, float) and name in _FORMING and (value % 0.5 == 0 or isinf(value)):
            yield name, value


@lru_cache(maxsize=1024)
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _ours_if(is_ambiguous: bool) -> str | None:
    return public.HOME if is_ambiguous else None


def outline(value: object) -> Any:
    """What two arguments share if they need the same work. A float's value does not count."""
    if isinstance(value, torch.Tensor):
        if sparsity.is_sparse(value):
            is_coalesced = value.is_sparse and value.is_coalesced()
            return value.layout, value.shape, is_coalesced, outline(sparsity.parts(value))
        if value.layout != torch.strided:
            return value.layout
        phase, is_lazy = value.data_ptr() % WIDEST_ACCESS, value.is_conj() or value.is_neg()
        return value.shape, value.stride(), value.dtype, value.device, phase, is_lazy
    if isinstance(value, tuple | list):
        return tuple(map(outline, value))
    if isinstance(value, slice):
        return slice, *map(outline, (value.start, value.stop, value.step))
    is_named = isinstance(value, int | str | torch.dtype | torch.memory_format)
    return value if is_named else type(value)
