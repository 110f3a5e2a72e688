"""Building kernels, and the scheduler that runs them, with the host's C++ compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from pathlib import Path

from tuned_kernels.runtime import cache as disk
from tuned_kernels.runtime.backend import core_count
from tuned_kernels.runtime.errors import CompileError, SetupError
from tuned_kernels.runtime.sources import Kernel, digest, flatten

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


@cache
def _command() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={named[0]} was" if named else "g++ and clang++ were"
    raise SetupError(
        f"CPU tensors run on the emulator, which needs a C++ compiler, and {missing} not found: "
        "install g++ (`apt install g++`) or set CXX."
    )


@cache
def toolchain() -> str:
    version = subprocess.run([*_command(), "--version"], capture_output=True, text=True)
    return version.stdout.partition("\n")[0]


@cache
def _environment() -> str:
    """A digest of everything besides its own source that a kernel's library depends on."""
    texts = ((_HERE / name).read_text(encoding="utf-8") for name in ("cuda.h", "scheduler.cpp"))
    flags = (*_COMMON_FLAGS, *_SCHEDULER_FLAGS, *_KERNEL_FLAGS, *_ADDRESS_SETTINGS)
    return digest(toolchain(), os.uname().machine, *texts, *flags, *_GCC_FLAGS, *_LIBRARIES)


def scheduler_library() -> Path:
    name = f"scheduler-{_environment()}.so"
    if not disk.find(name):
        _compile([*_SCHEDULER_FLAGS, f"-Wl,-soname,{name}", str(_HERE / "scheduler.cpp")], [name])
    return _built(name)


def symbol(kernel: Kernel) -> str:
    """The name of the kernel's `EmulatedKernel`, and of the library that holds it."""
    return f"{kernel.name}_{kernel.digest(_environment())}"


def kernel_library(kernel: Kernel) -> Path:
    build([kernel])
    return _built(f"{symbol(kernel)}.so")


def build(kernels: Iterable[Kernel]) -> None:
    """Compiles into the disk cache, in parallel, those kernels that it lacks."""
    missing = sorted(kernel for kernel in set(kernels) if not disk.find(f"{symbol(kernel)}.so"))
    if not missing:
        return
    scheduler, cores = scheduler_library(), core_count()
    size = min(max(-(-len(missing) // cores), _SMALLEST_BATCH), _LARGEST_BATCH)
    batches = [missing[start : start + size] for start in range(0, len(missing), size)]
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(lambda batch: _build_batch(batch, scheduler), batches))


def _build_batch(kernels: Sequence[Kernel], scheduler: Path) -> None:
    if "clang" in toolchain():
        settings = [word for each in _ADDRESS_SETTINGS for word in ("-mllvm", f"-{each}")]
    else:
        settings = [*(f"--param={each}" for each in _ADDRESS_SETTINGS), *_GCC_FLAGS]
    inputs = ["-include", str(_HERE / "cuda.h"), "-x", "c++", "-", "-x", "none", str(scheduler)]
    names = [f"{symbol(kernel)}.so" for kernel in kernels]
    _compile([*_KERNEL_FLAGS, *settings, *inputs, *_LIBRARIES], names, _batch_source(kernels))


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


def _compile(arguments: Sequence[str], names: Sequence[str], source: str = "") -> None:
    with disk.workspace() as folder:
        built = folder / "library.so"
        command = [*_command(), *_COMMON_FLAGS, *arguments, "-o", str(built)]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(f"{toolchain()} failed on {names[0]}:\n{result.stderr}")
        disk.publish(built, *names)


def _built(name: str) -> Path:
    if path := disk.find(name):
        return path
    raise CompileError(f"{name} was removed from the cache just after it was built")
