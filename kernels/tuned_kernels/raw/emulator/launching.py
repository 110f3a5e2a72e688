"""The emulator's runtime library, and one launch on it."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_uint, c_ulong, c_void_p
from functools import cache

from tuned_kernels.raw.emulator import toolchain
from tuned_kernels.raw.emulator.faults import Built, Report, error_of
from tuned_kernels.raw.launch import Launch
from tuned_kernels.raw.observing import Launched, report_launch
from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.emulator.backend import reverse_order
from tuned_kernels.runtime.backends.emulator.compiler import from_cache
from tuned_kernels.runtime.cards import CARDS, Card, requested_card
from tuned_kernels.runtime.errors import SetupError

_BLOCKS_PER_MULTIPROCESSOR = 32

# Held while any code that calls the runtime runs, as it has one launch at a time. A fork waits.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class _Configuration(ctypes.Structure):
    _fields_ = (
        *(("kernel", c_void_p), ("parameters", c_void_p)),
        *(("blocks", c_uint * 3), ("threads", c_uint * 3)),
        *(("dynamic_bytes", c_uint), ("most_shared_bytes", c_uint), ("most_resident", c_uint)),
        *(("is_cooperative", c_bool), ("is_reversed", c_bool), ("may_hide_tensors", c_bool)),
    )


class OpenLaunch:
    """Give it the memory that the kernel may touch, and then run it."""

    def __init__(self, name: str, built: Built, card: Card) -> None:
        self._name, self._built, self._card, self._runtime = name, built, card, _runtime()
        self._addresses: list[int] = []
        self.launched: Launched | None = None

    def add_buffer(
        self, name: str, address: int, size: int, item_bytes: int, phase: int | None = None
    ) -> int:
        """Its address for the kernel. With `phase`, its offset in its storage, that is a copy's."""
        self._addresses.append(address)
        placed: int = self._runtime.emulator_add_buffer(
            name.encode(), address, size, item_bytes, phase is not None, phase or 0
        )
        if not placed:
            raise SetupError(
                "the emulator reserves 128 GiB of addresses around each tensor, though no memory, "
                "and this process may not: run `ulimit -v unlimited`."
            )
        return placed

    def run(
        self, kernel: int, parameters: int, launch: Launch, *, may_hide_tensors: bool = False
    ) -> None:
        """Given the addresses of an `emulator::Kernel`, and of a pointer to each parameter."""
        runtime, resident = self._runtime, self._most_resident(launch)
        if launch.is_cooperative and math.prod(launch.grid) > resident:
            raise ValueError(
                f"{self._name}: grid has {math.prod(launch.grid):,} blocks, and a cooperative "
                f"launch on {self._card.name} may have {resident:,} of this size"
            )
        configuration = _Configuration(
            *(kernel, parameters, launch.grid, launch.block, launch.shared_bytes),
            *(self._card.shared_bytes, resident, launch.is_cooperative, reverse_order.get()),
            may_hide_tensors,
        )
        runtime.emulator_start(ctypes.byref(configuration))
        while runtime.emulator_run():
            pass  # Python gets to see Ctrl-C.
        if (report := runtime.emulator_report().contents).fault:
            raise error_of(report, self._name, self._built)
        self.launched = Launched(self._name, list(self._touched(0)), list(self._touched(2)))

    def _touched(self, field: int) -> Iterator[range]:
        for number, address in enumerate(self._addresses):
            begin, end = self._runtime.emulator_touched(number)[field : field + 2]
            if end:
                yield range(address + begin, address + end)

    def _most_resident(self, launch: Launch) -> int:
        card = self._card
        by_threads = card.multiprocessor_threads // math.prod(launch.block)
        limits = by_threads, card.resident_blocks(launch.shared_bytes), _BLOCKS_PER_MULTIPROCESSOR
        return card.multiprocessors * min(limits)


@contextmanager
def launching(name: str, built: Built, card: Card) -> Iterator[OpenLaunch]:
    runtime, launch = _runtime(), OpenLaunch(name, built, card)
    with lock:
        try:
            yield launch
        finally:
            printed = runtime.emulator_printed().decode(errors="replace")
            runtime.emulator_end(launch.launched is not None)
            if printed:
                sys.stdout.write(printed)
    if launch.launched:
        report_launch(launch.launched)


def emulated_card() -> Card:
    return requested_card() or CARDS["h100"]


def load(name: str, make: Callable[[], None]) -> tuple[ctypes.CDLL, bytes]:
    """A library from the cache, which `make` puts there, and its file's contents."""

    def with_lock(name: str) -> ctypes.CDLL | None:
        with lock:  # Its constructors call the runtime.
            return disk.load_library(name)

    _runtime()
    return from_cache(with_lock, name, make), from_cache(disk.read, name, make)


@cache
def _runtime() -> ctypes.CDLL:
    library = from_cache(disk.load_library, toolchain.runtime_name(), toolchain.build_runtime)
    library.emulator_add_buffer.argtypes = c_char_p, c_void_p, c_ulong, c_ulong, c_bool, c_ulong
    library.emulator_add_buffer.restype = c_void_p
    library.emulator_touched.restype = POINTER(c_ulong)
    library.emulator_run.restype = c_bool
    library.emulator_report.restype = POINTER(Report)
    library.emulator_printed.restype = c_char_p
    return library
