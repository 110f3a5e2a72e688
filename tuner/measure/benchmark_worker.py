"""The steps of a benchmark's row, as a worker process runs them."""

from __future__ import annotations

import gc
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from conformance.comparison import first_line
from conformance.engine.devices import is_usable
from conformance.engine.memory_budget import release_memory
from tuner.benchmarks import COMPILE, Benchmark
from tuner.measure import benchmark
from tuner.measure.benchmark import Record
from tuner.measure.peers import by_compile, by_cupy
from tuner.measure.peers.admission import MakesWork
from tuner.measure.threads import one_thread
from tuner.measure.worker_pool import GpuTurns

T = TypeVar("T")

# By the names of the row and the peer, until the row is timed.
_admitted: dict[tuple[str, str], MakesWork] = {}


class LostContext(Exception):
    """A fault on the GPU has ended the worker's use of it."""


def serve(step: Callable[..., T], row: bytes, device: torch.device, *args: Any) -> T:
    by_compile.configure_inductor()
    try:
        return step(pickle.loads(row), device, *args)
    except Exception as error:
        if not is_usable(device):
            raise LostContext(first_line(error)) from None
        # Its traceback would keep the row's tensors from the other workers.
        raise error.with_traceback(None) from None
    finally:
        for release in (release_memory, by_cupy.free_memory):
            with suppress(Exception):  # The step's result stands, even if CuPy is broken.
                release()
        gc.freeze()  # With Inductor loaded, a collection of every object takes longer than a row.


def check(row: Benchmark, device: torch.device) -> None:
    with one_thread():
        benchmark.check(row, device)


def admit(row: Benchmark, device: torch.device, peer: str, lock: Path) -> None:
    """With as many threads as `time_row` has, or Dynamo would compile the graph again there."""
    if (row.name, peer) not in _admitted:
        with by_compile.among_workers(GpuTurns(lock)) if peer == COMPILE else nullcontext():
            _admitted[row.name, peer] = benchmark.admit_peer(row, device, peer)


def time_row(
    row: Benchmark, device: torch.device, peers: Sequence[str], lock: Path, roof_rate: float
) -> Record:
    for peer in peers:  # A worker that takes a crashed one's place has none yet.
        admit(row, device, peer, lock)
    admitted = {peer: _admitted.pop((row.name, peer)) for peer in peers}
    return benchmark.time_row(row, device, admitted, roof_rate)
