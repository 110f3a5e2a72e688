"""Compiling kernels with NVRTC, through the disk cache. This needs neither a GPU nor a driver.

A target such as "sm_80" gives a cubin, and one such as "compute_80" PTX for the driver to compile.
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tuned_kernels.runtime.backends import cache as disk
from tuned_kernels.runtime.backends.building import core_count, logging_compile, missing_from_cache
from tuned_kernels.runtime.backends.cuda.nvrtc_library import Compiled, Library, library
from tuned_kernels.runtime.sources import Kernel, flatten

_OPTIONS = (
    *("--std=c++17", "--device-as-default-execution-space"),
    *("--device-int128", "--generate-line-info"),
)


class Binary(NamedTuple):
    symbol: bytes
    image: bytes


def toolchain() -> str:
    return str(library()).lower()


def build(kernels: Iterable[Kernel], target: str) -> None:
    """Compiles into the disk cache, in parallel, those kernels that it lacks."""
    if missing := missing_from_cache(kernels, lambda kernel: _file_name(kernel, target)):
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(lambda kernel: _compile_to_cache(kernel, target), missing))


def load(kernel: Kernel, target: str) -> Binary:
    """The kernel from the disk cache, compiled first if it is missing or damaged."""
    if stored := disk.read(_file_name(kernel, target)):
        symbol, _, image = stored.partition(b"\n")
        return Binary(symbol, image)
    return _compile_to_cache(kernel, target)


def compile_kernel(kernel: Kernel, target: str) -> Binary:
    symbol, image, _ = compile_with(library(), kernel, target)
    return Binary(symbol, image)


def source_of(kernel: Kernel) -> str:
    return f"{flatten(kernel.source)}\n{kernel.preamble}"


def compile_with(compiler: Library, kernel: Kernel, target: str, *options: str) -> Compiled:
    source, every = source_of(kernel), (*_OPTIONS, *options)
    return compiler.compile(source, kernel.source.name, kernel.expression, target, every)


def compile_verbosely(compiler: Library, kernel: Kernel, target: str) -> Compiled:
    """The log gives registers and spills. From 12.9, a hit in the driver's cache would skip it."""
    uncached = ["--no-cache"] if compiler.version >= (12, 9) else []
    return compile_with(compiler, kernel, target, "--ptxas-options=-v", *uncached)


def _compile_to_cache(kernel: Kernel, target: str) -> Binary:
    with logging_compile([kernel], f"{toolchain()} for {target}"):
        binary = compile_kernel(kernel, target)
    with suppress(OSError):  # It is loaded from memory, so a full disk costs only time.
        disk.store(b"%s\n%s" % binary, _file_name(kernel, target))
    return binary


def _file_name(kernel: Kernel, target: str) -> str:
    return f"{kernel.name}-{kernel.digest(toolchain(), target, *_OPTIONS)}.{target}"
