"""Running kernels on CPU tensors."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from tuned_kernels.runtime.arguments import lay_out, slot_value
from tuned_kernels.runtime.backends.base import Backend, Extent
from tuned_kernels.runtime.backends.codegen import Function
from tuned_kernels.runtime.backends.emulator import compiler
from tuned_kernels.runtime.cards import CARDS, requested_card
from tuned_kernels.runtime.errors import EmulationWarning, KernelFault
from tuned_kernels.runtime.faults import FaultRecord
from tuned_kernels.runtime.sources import Kernel, Launch
from tuning_db.rows import Gpu

# Whichever card it stands for, its rows are its own: no GPU has this name or architecture.
EMULATED_GPU = Gpu("emulated", "emulated", 1)
# With one multiprocessor, small cases take the paths that large ones take on a GPU.
_USUAL_CARD = replace(CARDS["h100"], name="the emulator", multiprocessors=1)

reverse_order: ContextVar[bool] = ContextVar("reverse_order", default=False)


@contextmanager
def thread_order(*, reverse: bool) -> Iterator[None]:
    """Runs blocks and threads last to first, or first to last. A race gives two results."""
    token = reverse_order.set(reverse)
    try:
        yield
    finally:
        reverse_order.reset(token)


class _Region(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_void_p), ("end", ctypes.c_void_p), ("writable", ctypes.c_bool))


class EmulatorBackend(Backend):
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.gpu = EMULATED_GPU
        self.card = requested_card() or _USUAL_CARD
        self.faults = FaultRecord()  # Stays clear: no fault outlives its launch.
        self._record = FaultRecord()
        self._kernels: dict[Kernel, int] = {}
        self._warned = False
        # The scheduler has one set of fibers. A fork waits until they are idle.
        self._running = threading.Lock()
        os.register_at_fork(
            before=self._running.acquire,
            after_in_parent=self._running.release,
            after_in_child=self._running.release,
        )

    @property
    def toolchain(self) -> str:
        return compiler.toolchain()

    def check_setup(self) -> None:
        compiler.toolchain()

    def build(self, kernels: Iterable[Kernel]) -> None:
        compiler.build(kernel for kernel in kernels if kernel not in self._kernels)

    def add_launch(self, function: Function, launch: Launch, extents: Mapping[int, Extent]) -> None:
        self.warn_once()
        launch_kernel, kernel = self._launch_kernel, self._load(launch.kernel)
        record = ctypes.addressof(self._record)
        fields, size = lay_out(launch.arguments, lambda is_awaited: record)
        layout, arguments = function.packing(fields)

        def run(parameters: bytes, *tensors: tuple[int, int, bool]) -> None:
            regions = [*tensors, (record, ctypes.sizeof(FaultRecord), True)]
            allowed = (_Region * len(regions))(
                *(_Region(at, at + n, may) for at, n, may in regions)
            )
            with self._running:
                fault = launch_kernel(
                    *(kernel, launch.blocks, launch.threads, launch.shared_bytes, launch.cluster),
                    *(parameters, size, allowed, len(regions), reverse_order.get()),
                )
                # Taken under the lock, so that it is raised in the thread that caused it.
                bad_index = self._record.take() if self._record.ready else None
            if fault:
                raise KernelFault(f"{launch.kernel.name}: {fault.decode()}")
            if bad_index:
                raise bad_index

        tensors = ", ".join(
            f"({slot_value(slot)}, {n}, {may})" for slot, (n, may) in extents.items()
        )
        function.add(f"{{run}}({{pack}}({arguments}), {tensors})", run=run, pack=layout.pack)

    def synchronize(self) -> None:
        """Launches have finished, and raised their faults, when they return."""

    @cached_property
    def _launch_kernel(self) -> Any:
        function = compiler.scheduler_library().emulator_launch
        pointer, count = ctypes.c_void_p, ctypes.c_uint
        function.argtypes = (
            *(pointer, count, count, count, count, pointer, ctypes.c_ulong),
            *(pointer, count, ctypes.c_bool),
        )
        function.restype = ctypes.c_char_p
        return function

    def _load(self, kernel: Kernel) -> int:
        if kernel not in self._kernels:
            library = compiler.kernel_library(kernel)
            export = ctypes.c_char.in_dll(library, compiler.symbol(kernel))
            self._kernels[kernel] = ctypes.addressof(export)
        return self._kernels[kernel]

    def warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "tuned_kernels runs CPU tensors on its CUDA emulator, which is for checking and "
                "is far slower than PyTorch. Move the tensors to a GPU for speed.",
                EmulationWarning,
                stacklevel=_depth_of_caller(),
            )


def _depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside this package."""
    package = str(Path(__file__).parents[3])
    frames = traceback.walk_stack(sys._getframe(1))
    return 1 + sum(
        1 for _ in takewhile(lambda at: at[0].f_code.co_filename.startswith(package), frames)
    )
