"""Routing a solution's builds and launches through the judge, which has a process to itself."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import cpp_extension

import tuned_kernels
from conformance.engine import triton_launches
from conformance.engine.worker import untimed
from tuned_kernels._torch_compat import tree_leaves
from tuned_kernels.raw.observing import Launched, observing_launches, report_launch

P = ParamSpec("P")
T = TypeVar("T")

# What builds and launches have raised. A solution may catch it and fall back on torch, and is not
# to blame if a GPU would have raised nothing.
obstacles: list[Exception] = []
# Functions of extensions that have returned a number. Their host code can read any result unseen.
returned_numbers: set[str] = set()
_MOST_INTERPRETED_PROGRAMS = 1024


def noting_obstacles(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def noting(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            obstacles.append(error)
            raise

    return noting


def install(device: torch.device) -> None:
    """For the rest of this process."""

    torchs, emulated = cpp_extension.load_inline, tuned_kernels.load_inline

    @noting_obstacles
    def load_inline(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device", None)
        given = dict(zip(inspect.signature(torchs).parameters, args, strict=False)) | kwargs
        with untimed():  # A build has a time limit of its own.
            is_emulated = device.type == "cpu"
            module = emulated(**given, device="cpu") if is_emulated else _built_apart(torchs, given)
        for name, member in list(getattr(module, "__dict__", {}).items()):
            if callable(member) and not isinstance(member, type):
                reported = _reported(name, member, shows_launches=is_emulated)
                setattr(module, name, noting_obstacles(reported))
        return module

    cpp_extension.load_inline = tuned_kernels.load_inline = load_inline
    kernel: Any = tuned_kernels.RawKernel
    kernel.__call__, kernel.compile = map(noting_obstacles, (kernel.__call__, kernel.compile))
    triton_launches.MOST_PROGRAMS = _MOST_INTERPRETED_PROGRAMS
    if importlib.util.find_spec("triton"):
        _report_triton_launches()
    if device.type == "cuda":
        _report_replays(torch.cuda.CUDAGraph)


@contextmanager
def observed() -> Iterator[list[Launched]]:
    launched: list[Launched] = []
    with observing_launches(launched.append):
        yield launched


def extent(tensor: Tensor) -> range:
    """The addresses of its whole storage."""
    memory = tensor.untyped_storage()
    return range(memory.data_ptr(), memory.data_ptr() + memory.nbytes())


def _reported(name: str, function: Callable[P, T], *, shows_launches: bool) -> Callable[P, T]:
    """An extension's launches on a GPU cannot be seen, so each call of it counts as one."""

    def reporting(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        if not all(each is None or isinstance(each, Tensor) for each in tree_leaves(result)):
            returned_numbers.add(name)
        if not shows_launches:
            report_launch(Launched("an extension"))
        return result

    return reporting


def _built_apart(load_inline: Callable[..., T], given: dict[str, Any]) -> T:
    """torch builds by name, which solutions share, and waits for ever on a killed build's lock."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    key = repr((given, torch.__version__, sys.version))
    folder = Path(root, f"judge-{hashlib.sha256(key.encode()).hexdigest()[:24]}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)
        return load_inline(**{**given, "build_directory": str(folder)})


def _report_replays(graph: Any) -> None:
    """Replaying a CUDA graph repeats the launches that were seen while it was captured."""
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        self.capture = ExitStack()
        self.captured = self.capture.enter_context(observed())

    def capture_end(self: Any) -> None:
        self.capture.close()
        end(self)

    def reporting(self: Any) -> None:
        replay(self)
        for each in self.captured:
            report_launch(each)

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, reporting


def _report_triton_launches() -> None:
    """As a `RawKernel` reports its own. A launch may have written any tensor that it was given."""
    from triton.runtime.jit import KernelInterface

    with_grid = KernelInterface.__getitem__

    def reporting(kernel: Any, grid: Any) -> Callable[..., Any]:
        @noting_obstacles
        def launch(*args: Any, **kwargs: Any) -> Any:
            result = with_grid(kernel, grid)(*args, **kwargs)
            # A descriptor, or a tensor that is read as another dtype, holds its tensor.
            given = (getattr(each, "base", each) for each in tree_leaves((args, kwargs)))
            reach = [extent(each) for each in given if isinstance(each, Tensor)]
            report_launch(Launched("a Triton kernel", reach, reach))
            return result

        return launch

    KernelInterface.__getitem__ = reporting
