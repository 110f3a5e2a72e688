"""A baseline under `torch.compile`, at its strongest."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from tuned_kernels import _torch_compat as compat
from tuner.measure.worker_pool import GpuTurns

# A CUDA graph saves only the host's time, which is not measured, and it would copy the inputs.
MODE = "max-autotune-no-cudagraphs"


def compiled(baseline: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps only a few graphs for one code object, so each baseline gets its own."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return baseline(*args, **kwargs)

    own = FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__)
    return torch.compile(own, dynamic=False, mode=MODE)


def configure_inductor() -> None:
    """Inductor takes one core, and prints no tables.

    It reads these when it is imported, which as little as an op on the meta device may cause.
    """
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS"] = "0"
    os.environ["TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED"] = "0"


@contextmanager
def among_workers(turns: GpuTurns) -> Iterator[None]:
    """Inductor has the GPU to itself whenever it times a candidate."""
    timer = compat.inductor_benchmarker()
    logging.disable(logging.ERROR)  # It logs a traceback for each tile that does not fit.
    try:
        with mock.patch.object(timer, "benchmark_gpu", turns.held()(timer.benchmark_gpu)):
            yield
    finally:
        logging.disable(logging.NOTSET)
