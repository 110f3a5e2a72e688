"""`record`: writing down the calls that a program makes, for the tuner."""

from __future__ import annotations

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from math import isinf
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime import observing, sparsity
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.tuning.recording_files import Call, Calls, Recording, Spool, call_of
from tuned_kernels.tuning.workload import Entry, decode, encode
from tuned_kernels.tuning.workload_files import signature

# Round values of these have kernels of their own, as a square does. Others are counted as one.
_FORMING = ("exponent", "p", "alpha", "beta")
# A forked child passes a call on whenever its count has grown by this share.
_SPOOLED_SHARE = 1 / 64


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records the calls that any thread makes within the block, as a workload for the tuner.

        with kernels.record("calls.jsonl"):
            train_one_step()

    The file holds shapes, strides, dtypes and counts, and no tensor data. Plain torch calls are
    recorded only under `enable`.

    Args:
        path: The file to write. It is replaced when the block ends, even if the block ends with an
            exception. If the block made no call, an existing file is left alone. The ranks or
            other processes of one run may share a path, and the file then holds all their calls.
    """
    target = Path(path).absolute()
    with _naming(path):
        recording, spool = Recording(target), Spool()
    recorder, error = _Recorder(spool), None
    observing.observers.append(recorder)
    try:
        yield
    except BaseException as raised:
        error = type(raised).__name__
        raise
    finally:
        observing.observers.remove(recorder)
        with _naming(path), closing(spool):
            calls = recorder.take()
            is_in_vain = not (calls or recorder.is_forked or recording.has_changed())
            if calls or not (error or target.exists()):
                recording.write(calls)
        for reason in (*recorder.left_out, *recording.left_out):
            warnings.warn(f"record: {reason}, so those calls are left out", stacklevel=3)
        if is_in_vain:
            why = _why_nothing(error, recorder)
            warnings.warn(f"record: no call was written to {path}, because {why}", stacklevel=3)


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(f"record: path {path} cannot be written: {error.strerror}") from None


def _why_nothing(error: str | None, recorder: _Recorder) -> str:
    if recorder.left_out:
        return "every call was left out"
    if error:
        return f"{error} ended the block before any call had finished"
    return (
        "the block made no call of tuned_kernels. Plain torch calls are recorded only under "
        "kernels.enable(), and only those that it takes."
    )


def entry_for(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Entry:
    """One call as a workload entry. Raises ValueError if the format cannot hold an argument."""
    named = signature(function).bind(*args, **kwargs).arguments
    described = {parameter: decode(encode(value)) for parameter, value in named.items()}
    module = getattr(function, "home", None)
    if name == "matmul" and module is None:
        name = sparsity.product_of(named["input"], named["other"]) or name
    return Entry(name, described, module=module)


class _Recorder:
    def __init__(self, spool: Spool) -> None:
        self.left_out: set[str] = set()
        self.is_forked, self._spool = False, spool
        self._calls: dict[Hashable, Call | None] = {}
        self._counts, self._spooled = Counter[Call](), Counter[Call]()
        self._lock = threading.Lock()

    def forked(self) -> None:
        """The calls so far are the parent's, and so is a lock that another thread held."""
        self.is_forked, self._lock = True, threading.Lock()
        self._counts, self._spooled = Counter(), Counter()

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
            if key not in self._calls:
                try:
                    self._calls[key] = call_of(entry_for(name, function, args, kwargs))
                except (TypeError, ValueError) as error:
                    self._calls[key] = None
                    self.left_out.add(f"{name}: {error}")
            if call := self._calls[key]:
                self._counts[call] += 1
                if self.is_forked and self._counts[call] >= self._spooled[call] * _SPOOLED_SHARE:
                    with suppress(OSError):  # The next such call tries again.
                        self._spool.add(call, self._counts[call])
                        self._spooled[call] += self._counts.pop(call)

    def take(self) -> Calls:
        """This process's calls, and those that children have passed on and no one has taken."""
        with self._lock:
            return self._counts + self._spool.take()


def _after_fork() -> None:
    for observer in observing.observers:
        if isinstance(observer, _Recorder):
            observer.forked()


os.register_at_fork(after_in_child=_after_fork)


def _deciding(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[Hashable]:
    """What an outline leaves out, and yet may choose another kernel."""
    for name, value in (*zip(signature(function).parameters, args, strict=False), *kwargs.items()):
        if isinstance(value, bool):  # It equals an integer, and promotes otherwise.
            yield name, bool
        elif isinstance(value, float) and name in _FORMING and (value % 0.5 == 0 or isinf(value)):
            yield name, value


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
