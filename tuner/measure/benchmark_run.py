"""A run of the benchmark. Workers prepare the rows side by side, and then time them one by one."""

from __future__ import annotations

import gc
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch

from conformance import terminal
from conformance.comparison import first_line
from conformance.engine.devices import is_usable, toolchain
from conformance.engine.memory_budget import release_memory
from conformance.engine.worker import Worker
from conformance.measuring import timing
from conformance.spec import suggest
from tuned_kernels import SetupError
from tuned_kernels.runtime.backends.building import core_count
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.workload import file_text
from tuner.benchmarks import COMPILE, Benchmark, HostCost, all_benchmarks, all_host_costs
from tuner.errors import UsageProblem
from tuner.measure import benchmark, benchmark_results
from tuner.measure.benchmark import Record
from tuner.measure.peers import admission, by_compile, by_cupy
from tuner.measure.peers.admission import Peers
from tuner.measure.worker_pool import GpuTurns, WorkerPool

T = TypeVar("T")


class Rows(NamedTuple):
    on_gpu: Sequence[Benchmark]
    on_host: Sequence[HostCost] = ()


def calls_of(ops: Sequence[str], seed: int | None = None) -> Rows:
    """With a `seed`, the rows are at neighbouring sizes, and the host's costs are left out."""
    rows, tiny_rows = all_benchmarks(), all_host_costs()
    known = {row.op for row in rows} | {row.op for row in tiny_rows}
    for name in set(ops) - known:
        raise UsageProblem(f"--op {name}: the benchmark has no such row. {suggest(name, known)}")
    rows = [row for row in rows if not ops or row.op in ops]
    if seed is not None:
        return Rows([row.at_neighbouring_sizes(seed) for row in rows])
    return Rows(rows, [row for row in tiny_rows if not ops or row.op in ops])


def as_workload(rows: Rows) -> str:
    return file_text(row.entry() for row in rows.on_gpu)


def profile(rows: Rows, device: torch.device) -> None:
    for row in rows.on_gpu:
        call = row.call(device)
        work = partial(row.whole(OPERATIONS[row.op]), *call.args, **call.kwargs)
        benchmark.profile_once(row.name, work)


def run(
    rows: Rows, device: torch.device, *, with_compile: bool, compile_seconds: float = math.inf
) -> Record:
    """Prints the tables, and returns the same figures."""
    results = benchmark.heading(device, toolchain=toolchain(device))
    for name in admission.missing():
        terminal.console().print(f"{name} is not installed, so it is no row's peer.")
    with closing(WorkerPool(__name__, device, min(core_count(), len(rows.on_gpu)))) as pool:
        session = _Session(pool, device, with_compile, time.monotonic() + compile_seconds)
        results |= session.measure(rows.on_gpu)
    results["summary"] = benchmark_results.summary(results["rows"])
    if rows.on_host:
        results["host"] = [benchmark.measure_host(row, device) for row in rows.on_host]
        results["two_shapes_us"] = benchmark.two_shapes_us(device)
        results["new_shape_us"] = benchmark.new_shape_us(device)
    benchmark_results.print_all(results)
    return results


class _Session:
    """A step that fails beside the others, as for want of memory, is done again alone."""

    def __init__(
        self, pool: WorkerPool, device: torch.device, with_compile: bool, compile_until: float
    ) -> None:
        self._pool, self._device, self._console = pool, device, terminal.console()
        self._with_compile, self._compile_until = with_compile, compile_until
        self._checked: set[str] = set()
        self._homes: dict[str, Worker] = {}  # The worker that holds each row's peers.
        self._too_late: set[str] = set()

    def measure(self, rows: Sequence[Benchmark]) -> Record:
        started, records, wrong = time.monotonic(), [], []
        # Inductor compiles dozens of kernels for a product, so those begin first.
        by_cost = sorted(rows, key=lambda row: ".products." not in OPERATIONS[row.op].__module__)
        steps: list[Callable[[Worker], None]] = [partial(self._check, row) for row in rows]
        steps += [partial(self._admit, row) for row in by_cost]
        with self._console.status("Checking the rows, and compiling their peers") as status:
            self._pool.drain(deque(steps), _attempt)
            self._console.print(f"The rows were ready in {time.monotonic() - started:.0f} s.")
            for row in rows:
                status.update(row.name)
                try:
                    records.append(self._time(row))
                except SetupError:
                    raise
                except Exception as error:
                    wrong.append(row.name)
                    self._console.print(f"{row.name} was not timed, as {benchmark.fault(error)}")
        return {"wrong": wrong, "rows": records}

    def _check(self, row: Benchmark, worker: Worker) -> None:
        self._call(worker, _check, row)
        self._checked.add(row.name)

    def _admit(self, row: Benchmark, worker: Worker) -> None:
        if self._with_compile and time.monotonic() > self._compile_until:
            self._too_late.add(row.name)
        self._call(worker, _admit, row, self._peers_of(row), self._pool.lock)
        self._homes[row.name] = worker

    def _time(self, row: Benchmark) -> Record:
        worker = self._homes.get(row.name, self._pool.workers[0])
        if row.name not in self._checked:
            self._check(row, worker)
        if row.name not in self._homes:
            self._admit(row, worker)
        roof = timing.roof_bytes_per_us(self._device)
        record = self._call(worker, _time, row, self._peers_of(row), self._pool.lock, roof)
        if row.name in self._too_late:
            record["left_out"][COMPILE] = "the time for compiling ran out"
        return record

    def _peers_of(self, row: Benchmark) -> set[str]:
        names = benchmark.peers_of(row, with_compile=self._with_compile)
        return names - {COMPILE} if row.name in self._too_late else names

    def _call(self, worker: Worker, step: Callable[..., T], row: Benchmark, *args: Any) -> T:
        try:
            return worker.call(_serve, step, cloudpickle.dumps(row), self._device, *args)
        except _LostContext:
            worker.retire()
            raise


def _attempt(worker: Worker, step: Callable[[Worker], None]) -> None:
    with suppress(Exception):
        step(worker)


# What follows runs in a worker.

_PEERS: dict[str, Peers] = {}


class _LostContext(Exception):
    """A fault on the GPU has ended the worker's use of it."""


def _serve(step: Callable[..., T], row: bytes, device: torch.device, *args: Any) -> T:
    try:
        return step(pickle.loads(row), device, *args)
    except Exception as error:
        if not is_usable(device):
            raise _LostContext(first_line(error)) from None
        # Its traceback would keep the row's tensors from the other workers.
        raise error.with_traceback(None) from None
    finally:
        with suppress(RuntimeError):
            release_memory()
            by_cupy.free_memory()
        gc.freeze()  # With Inductor loaded, a collection of every object takes longer than a row.


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Torch's spinning threads would hold up the other workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _check(row: Benchmark, device: torch.device) -> None:
    with _on_one_core():
        benchmark.check(row, device)


def _admit(row: Benchmark, device: torch.device, names: set[str], lock: Path) -> None:
    if row.name in _PEERS:
        return
    with _on_one_core(), ExitStack() as compiling:
        if COMPILE in names:
            compiling.enter_context(by_compile.among_workers(GpuTurns(lock)))
        _PEERS[row.name] = benchmark.admit_peers(row, device, names)


def _time(row: Benchmark, device: torch.device, names: set[str], lock: Path, roof: float) -> Record:
    _admit(row, device, names, lock)
    return benchmark.time_row(row, device, _PEERS.pop(row.name), roof)
