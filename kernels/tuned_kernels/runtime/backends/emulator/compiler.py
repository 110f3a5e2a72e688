"""Building kernels, and the scheduler that runs them, with the host's C++ compiler."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.building import core_count, logging_compile, missing_from_cache
from tuned_kernels.runtime.errors import CompileError, SetupError
from tuned_kernels.runtime.sources import Kernel, digest, flatten

Found = TypeVar("Found")

_HERE = Path(__file__).parent
_COMMON_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-pipe",
    "-fno-plt",
    "-fno-exceptions",
    "-fno-rtti",
)
# Fortified longjmp refuses to jump between stacks.
_SCHEDULER_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
_KERNEL_FLAGS = (
    *("-O1", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fvisibility=hidden"),
    *("-fno-asynchronous-unwind-tables", "-fno-stack-protector", "-nostartfiles", "-s"),
    *("-fsanitize=kernel-address,alignment", "-fno-sanitize-recover=alignment"),
)
# Makes each access a call to the scheduler's hooks, with no shadow memory.
_ADDRESS_SETTINGS = ("asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0")
# Building a kernel takes longer than running it, and these passes are g++'s slowest.
_GCC_FLAGS = (
    *("--param=max-inline-insns-single=8", "-fno-tree-pta", "-fno-tree-loop-optimize"),
    *("-fno-tree-dominator-opts", "-fno-tree-bit-ccp"),
)
# No kernel uses the C++ library, and reading its symbols is most of the linker's time.
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")
# Starting the compiler costs as much as a few kernels, so they are built together.
_SMALLEST_BATCH, _LARGEST_BATCH = 4, 48
_SCHEDULER, _BUILT = "scheduler.so", "library.so"


@cache
def command() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for words in [named] if named else [["g++"], ["clang++"]]:
        if program := shutil.which(words[0]):
            return [str(Path(program).absolute()), *words[1:]]
    missing = f"CXX={named[0]} was" if named else "g++ and clang++ were"
    raise SetupError(
        f"CPU tensors run on the emulator, which needs a C++ compiler, and {missing} not found: "
        "install g++ (`apt install g++`) or set CXX."
    )


@cache
def toolchain() -> str:
    version = subprocess.run([*command(), "--version"], capture_output=True, text=True)
    return version.stdout.partition("\n")[0]


@cache
def _environment() -> str:
    """A digest of everything besides its own source that a kernel's library depends on."""
    texts = ((_HERE / name).read_text(encoding="utf-8") for name in ("cuda.h", "scheduler.cpp"))
    flags = (*_COMMON_FLAGS, *_SCHEDULER_FLAGS, *_KERNEL_FLAGS, *_ADDRESS_SETTINGS)
    return digest(toolchain(), os.uname().machine, *texts, *flags, *_GCC_FLAGS, *_LIBRARIES)


def scheduler_library() -> ctypes.CDLL:
    return from_cache(disk.load_library, _scheduler_name(), _build_scheduler)


def symbol(kernel: Kernel) -> str:
    """The name of the kernel's `EmulatedKernel`, and of the library that holds it."""
    return f"{kernel.name}_{kernel.digest(_environment())}"


def kernel_library(kernel: Kernel) -> ctypes.CDLL:
    """The scheduler must have been loaded."""
    return from_cache(disk.load_library, f"{symbol(kernel)}.so", lambda: build([kernel]))


def build(kernels: Iterable[Kernel]) -> None:
    """Compiles into the disk cache, in parallel, those kernels that it lacks."""
    missing = missing_from_cache(kernels, lambda kernel: f"{symbol(kernel)}.so")
    if not missing:
        return
    scheduler, cores = from_cache(disk.read, _scheduler_name(), _build_scheduler), core_count()
    size = min(max(-(-len(missing) // cores), _SMALLEST_BATCH), _LARGEST_BATCH)
    batches = [missing[start : start + size] for start in range(0, len(missing), size)]
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(lambda batch: _build_batch(batch, scheduler), batches))


def from_cache(find: Callable[[str], Found | None], name: str, make: Callable[[], None]) -> Found:
    for _ in range(3):  # Another process may clear the cache at any time.
        if found := find(name):
            return found
        make()
    raise CompileError(f"{name} was removed from the cache each time that it was built")


def _scheduler_name() -> str:
    return f"scheduler-{_environment()}.so"


def _build_scheduler() -> None:
    name = _scheduler_name()
    try:
        _compile([*_SCHEDULER_FLAGS, f"-Wl,-soname,{name}", str(_HERE / "scheduler.cpp")], [name])
    except CompileError as error:
        raise SetupError(
            f"{shlex.join(command())} cannot build the emulator, which needs a C++17 compiler: "
            f"install g++ (`apt install g++`) or set CXX.\n{error}"
        ) from error


def _build_batch(kernels: Sequence[Kernel], scheduler: bytes) -> None:
    if "clang" in toolchain():
        settings = [word for each in _ADDRESS_SETTINGS for word in ("-mllvm", f"-{each}")]
    else:
        settings = [*(f"--param={each}" for each in _ADDRESS_SETTINGS), *_GCC_FLAGS]
    inputs = ["-include", str(_HERE / "cuda.h"), "-x", "c++", "-", "-x", "none", _SCHEDULER]
    names = [f"{symbol(kernel)}.so" for kernel in kernels]
    arguments = [*_KERNEL_FLAGS, *settings, *inputs, *_LIBRARIES]
    with logging_compile(kernels, f"{Path(command()[0]).name} for the emulator"):
        _compile(arguments, names, _batch_source(kernels), scheduler)


def _batch_source(kernels: Sequence[Kernel]) -> str:
    """Each file stands in a namespace of its own, so any kernels can be built together."""
    lines = []
    for number, (source, group) in enumerate(groupby(kernels, lambda kernel: kernel.source)):
        lines += [f"namespace {{ namespace file{number} {{", flatten(source)]
        exports = []
        for kernel in group:
            name = symbol(kernel)
            lines.append(
                f"namespace {name} {{ {kernel.preamble}\n"
                f"constexpr auto kernel = &{kernel.expression}; }}"
            )
            exports.append(
                f'extern "C" __attribute__((visibility("default"))) const EmulatedKernel {name} = '
                f"emulator::describe<file{number}::{name}::kernel>();"
            )
        lines += ["} }", *exports]
    return "\n".join(lines)


def _compile(
    arguments: Sequence[str], names: Sequence[str], source: str = "", scheduler: bytes = b""
) -> None:
    words = [*command(), *_COMMON_FLAGS, *arguments, "-o", _BUILT]
    with workspace() as folder:
        (folder / _SCHEDULER).write_bytes(scheduler)
        result = subprocess.run(words, input=source, capture_output=True, text=True, cwd=folder)
        if result.returncode:
            raise CompileError(f"{toolchain()} failed on {names[0]}:\n{result.stderr}")
        disk.store((folder / _BUILT).read_bytes(), *names)


@contextmanager
def workspace() -> Iterator[Path]:
    """Its path means nothing to another process, so start the compiler in it."""
    try:
        with disk.workspace() as folder:
            yield folder
    except OSError as error:
        raise SetupError(
            f"the emulator cannot build its kernels: {error}. Set KERNELS_CACHE to a folder "
            "that has room and can be written."
        ) from error
