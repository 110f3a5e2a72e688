"""What both back ends do around their compilers."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tuned_kernels.runtime import log
from tuned_kernels.runtime.backends import cache
from tuned_kernels.runtime.sources import Kernel


def missing_from_cache(
    kernels: Iterable[Kernel], file_name: Callable[[Kernel], str]
) -> list[Kernel]:
    missing = []
    for kernel in sorted(set(kernels)):
        if cache.has(name := file_name(kernel)):
            log.cache.debug("found %s as %s", kernel.name, name)
        else:
            missing.append(kernel)
    return missing


@contextmanager
def logging_compile(kernels: Sequence[Kernel], toolchain: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    what = "; ".join(kernel.expression for kernel in kernels)
    log.compiles.debug("%.2f s with %s: %s", time.monotonic() - started, toolchain, what)


def core_count() -> int:
    """The number of cores that this process may use."""
    return len(os.sched_getaffinity(0))
