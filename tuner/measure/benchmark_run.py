"""A run of the benchmark. Workers prepare the rows side by side, and then time them one by one.

Every row is timed beside eager PyTorch before any other peer runs, and then again beside its peers.
So a peer that fails, or a run that is stopped while they compile, loses no row.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch

from conformance import terminal
from conformance.comparison import first_line
from conformance.engine.devices import toolchain
from conformance.engine.worker import Hung, Worker
from conformance.measuring import timing
from conformance.spec import suggest
from tuned_kernels.runtime.backends.building import core_count
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.workload import file_text
from tuner.benchmarks import COMPILE, Benchmark, HostCost, all_benchmarks, all_host_costs
from tuner.errors import UsageProblem
from tuner.measure import benchmark, benchmark_results, benchmark_worker, host_costs
from tuner.measure.benchmark import Record, Save
from tuner.measure.peers import admission
from tuner.measure.worker_pool import WorkerPool

T = TypeVar("T")

# A check, a peer's compile or a timing that takes longer has hung.
_STEP_SECONDS = 300.0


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
    rows: Rows,
    device: torch.device,
    save: Save,
    *,
    with_compile: bool,
    compile_seconds: float = math.inf,
) -> Record:
    """Prints the tables, even after Ctrl-C, and returns the same figures."""
    results = benchmark.heading(device, toolchain=toolchain(device))
    results |= {"wrong": [], "rows": [], "summary": []}
    for name in admission.missing():
        terminal.console().print(f"{name} is not installed, so it is no row's peer.")
    workers = min(core_count(), len(rows.on_gpu))
    try:
        with closing(WorkerPool(benchmark_worker.__name__, device, workers)) as pool:
            session = _Session(pool, device, results, save)
            timed = session.time_rows(rows.on_gpu)
            session.time_host(rows.on_host)
            peers = {
                x.name: benchmark.peers_of(x, device, with_compile=with_compile) for x in timed
            }
            session.time_peers([row for row in timed if peers[row.name]], peers, compile_seconds)
    finally:
        benchmark_results.print_all(results)
    return results


class _Session:
    """Fills in `results`, and saves them after each row."""

    def __init__(self, pool: WorkerPool, device: torch.device, results: Record, save: Save) -> None:
        self._pool, self._device, self._results, self._save = pool, device, results, save
        self._console, self._roof = terminal.console(), timing.roof_bytes_per_us(device)
        self._records: dict[str, Record] = {}

    def time_rows(self, rows: Sequence[Benchmark]) -> list[Benchmark]:
        """Returns those that were timed. A check that failed beside the others is redone alone."""
        errors: dict[str, Exception] = {}

        def check(worker: Worker, row: Benchmark) -> None:
            try:
                self._call(worker, benchmark_worker.check, row)
            except Exception as error:
                errors[row.name] = error

        with self._stage("Checking the rows"):
            self._pool.drain(deque(rows), check)
        with self._stage("Timing the rows"):
            worker = self._pool.workers[0]
            for row in rows:
                with self._row(row.name):
                    if isinstance(error := errors.get(row.name), Hung):
                        raise error
                    if error:
                        self._call(worker, benchmark_worker.check, row)
                    self._records[row.name] = self._time(worker, row, []) | {"left_out": {}}
                    self._results["rows"].append(self._records[row.name])
        return [row for row in rows if row.name in self._records]

    def time_host(self, rows: Sequence[HostCost]) -> None:
        if not rows:
            return
        self._results["host"] = []
        # With no status, whose thread would take the interpreter from the calls that are timed.
        for row in rows:
            with self._row(f"the host's cost of {row.name}"):
                self._results["host"].append(host_costs.measure(row, self._device))
        with self._row("the host's cost of changing shapes"):
            self._results |= {
                "two_shapes_us": host_costs.two_shapes_us(self._device),
                "new_shape_us": host_costs.new_shape_us(self._device),
            }

    def time_peers(
        self, rows: Sequence[Benchmark], peers: Mapping[str, list[str]], compile_seconds: float
    ) -> None:
        """A row is timed by the worker that holds its peers."""
        if not rows:
            return
        compile_until, homes = time.monotonic() + compile_seconds, dict[str, Worker]()

        def prepare(worker: Worker, row: Benchmark) -> None:
            homes[row.name] = worker
            if COMPILE in peers[row.name] and time.monotonic() >= compile_until:
                self._records[row.name]["left_out"][COMPILE] = "the time for compiling ran out"
            self._admit(worker, row, peers[row.name], is_alone=False)

        # Inductor compiles dozens of kernels for a product, so those begin first.
        by_cost = sorted(rows, key=lambda row: ".products." not in OPERATIONS[row.op].__module__)
        with self._stage("Preparing the peers"):
            self._pool.drain(deque(by_cost), prepare)
        with self._stage("Timing the peers"):
            for row in rows:
                worker, record = homes[row.name], self._records[row.name]
                if admitted := self._admit(worker, row, peers[row.name], is_alone=True):
                    try:
                        record |= self._time(worker, row, admitted)
                    except Exception as error:
                        record["left_out"] |= dict.fromkeys(admitted, _reason(error))
                self._checkpoint()

    def _admit(
        self, worker: Worker, row: Benchmark, peers: Sequence[str], *, is_alone: bool
    ) -> list[str]:
        """Returns the peers that are not left out. The worker admits each of them only once."""
        left_out = self._records[row.name]["left_out"]
        for peer in (each for each in peers if each not in left_out):
            try:
                self._call(worker, benchmark_worker.admit, row, peer, self._pool.lock)
            except Exception as error:
                # Other workers may have taken the memory. CuPy and Inductor wrap that error.
                if is_alone or "out of memory" not in str(error).lower():
                    left_out[peer] = _reason(error)
        return [each for each in peers if each not in left_out]

    def _time(self, worker: Worker, row: Benchmark, peers: Sequence[str]) -> Record:
        step = benchmark_worker.time_row
        return self._call(worker, step, row, peers, self._pool.lock, self._roof)

    def _call(self, worker: Worker, step: Callable[..., T], row: Benchmark, *args: Any) -> T:
        question = step, cloudpickle.dumps(row), self._device, *args
        try:
            return worker.call(benchmark_worker.serve, *question, timeout=_STEP_SECONDS)
        except benchmark_worker.LostContext:
            worker.retire()
            raise

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        with self._console.status(name):
            yield
        self._console.print(f"{name} took {time.monotonic() - started:.0f} s.")

    @contextmanager
    def _row(self, name: str) -> Iterator[None]:
        """An error in the block costs only this row."""
        try:
            yield
        except Exception as error:
            self._results["wrong"].append(name)
            self._console.print(f"{name} was not timed, as {benchmark.fault(error)}")
        self._checkpoint()

    def _checkpoint(self) -> None:
        self._results["summary"] = benchmark_results.summary(self._results["rows"])
        self._save(self._results)


def _reason(error: Exception) -> str:
    """Why a peer was left out."""
    if isinstance(error, admission.Disagrees):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"
