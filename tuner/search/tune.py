"""A whole tuning run: what to tune, on which GPUs side by side, and how it ended."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

from conformance import terminal
from conformance.engine.devices import toolchain
from conformance.engine.worker import Worker
from conformance.spec import suggest
from tuned_kernels.runtime.cards import requested_card
from tuned_kernels.tuning.workload import Entry
from tuned_kernels.tuning.workload_files import check_signature
from tuner import machine
from tuner.errors import UsageProblem
from tuner.measure.client import WorkerClient
from tuner.measure.clock import Clock, OutOfTime
from tuner.measure.worker import KeyInfo
from tuner.search.leases import Leases, LocalLeases
from tuner.search.listener import NOT_CHECKABLE
from tuner.search.options import Options
from tuner.search.progress import Display, is_failure
from tuner.search.run import Run
from tuner.workloads import sources
from tuner.workloads.catalog import Catalog, catalog_of
from tuner.workloads.spelling import declared
from tuning_db import store
from tuning_db.rows import Row

INTERRUPTED = 130


def tune(options: Options, worker: Worker, started: float) -> int:
    """Returns the exit status. Raises `UsageProblem`, `SetupError` or `DatabaseError`."""
    devices, catalog = machine.find_devices(options.gpu), catalog_of(options.target)
    stored = store.read(options.database)  # A file that cannot be used is refused before any work.
    for name in options.ops:
        if name not in catalog.names:
            raise UsageProblem(f"--op {name}: there is no such op. {suggest(name, catalog.names)}")
    check_machine(catalog, devices)
    workload = (
        []
        if options.refresh
        else sources.chosen(options.workload, options.ops, catalog, devices[0])
    )

    def job(run: Run, number: int) -> Callable[[], None]:
        if not options.refresh:
            return partial(run.tune, workload)
        name = _gpu_name(devices[number])
        twins = [n for n, other in enumerate(devices) if _gpu_name(other) == name]
        rows = _to_refresh(options, catalog, stored, name)
        return partial(run.refresh, rows[twins.index(number) :: len(twins)])

    try:
        display = run_jobs(options, devices, job, worker, started)
    except KeyboardInterrupt:
        return INTERRUPTED
    lenient = [] if options.refresh else list(catalog.theirs)
    # The sizes of our built-in calls are guesses, but a user's launcher has to be checkable.
    unchecked = [entry.op for entry, why in display.reasons if why.startswith(NOT_CHECKABLE)]
    return int(
        any(name in catalog.theirs for name in unchecked)
        or any(is_failure(r, may_have_faults=r.entry.op in lenient) for r in display.results)
    )


def check_machine(catalog: Catalog, devices: Sequence[torch.device]) -> None:
    if (card := requested_card()) and devices[0].type == "cuda":
        raise UsageProblem(
            f"KERNELS_CARD={card.name} rules out some of what this GPU can run, so its winners "
            "would be stored as this GPU's and not be its best. Run `unset KERNELS_CARD` to tune."
        )
    if not catalog.target:
        for device in devices:
            toolchain(device)


def run_jobs(
    options: Options,
    devices: Sequence[torch.device],
    job: Callable[[Run, int], Callable[[], None]],
    worker: Worker,
    started: float,
) -> Display:
    """Runs the `job` for each device's run and number. It sums up after Ctrl-C too."""
    store.save(options.database, [])  # A file that cannot be written is refused before any work.
    clock, display = Clock.for_budget(started, options.budget), Display()
    leases, interruption = _leases(options), None
    with closing(leases):
        target, timeout = options.target, options.timeout
        clients = [WorkerClient(worker, target, device, clock, timeout) for device in devices]
        runs = [Run(client, options, leases, clock, display) for client in clients]
        try:
            jobs = [partial(_until_out_of_time, job(run, n)) for n, run in enumerate(runs)]
            with display.bars:
                _side_by_side(jobs, clock)
        except KeyboardInterrupt as error:
            interruption = error
        finally:
            for client in clients:
                client.close()
        received = _receive(
            leases, options.database, [info for run in runs for info in run.untuned]
        )

    display.checked([each.checker.statistics for each in clients], time.monotonic() - started)
    display.close(options.database, received=received)
    if interruption:
        raise interruption
    return display


def _to_refresh(
    options: Options, catalog: Catalog, stored: Sequence[Row], gpu: str
) -> list[tuple[Row, Entry]]:
    """This GPU's rows whose ops are at hand, longest unchecked first, so that a rerun goes on."""
    found, left_out = [], Counter[str]()
    for row in sorted(stored, key=lambda row: row.tuned_at):
        if row.gpu.name == gpu and (not options.ops or row.call.get("op") in options.ops):
            try:
                entry = Entry.from_json(dict(row.call))
                check_signature(entry, declared(catalog.find(entry)))
                found.append((row, entry))
            except ValueError as error:
                left_out[str(error)] += 1
    for reason, count in left_out.items():
        print(terminal.shown(f"Not refreshed, {count} of {gpu}'s rows: {reason}"))
    return found


def _gpu_name(device: torch.device) -> str:
    return machine.installed_gpus()[device.index] if device.type == "cuda" else "emulated"


def _leases(options: Options) -> Leases:
    if options.storage is None:
        return LocalLeases(options.database)
    file = options.storage.partition("sqlite:///")[2].partition("?")[0]
    if file and Path(file).resolve() == options.database.resolve():
        raise UsageProblem(
            f"--storage: {file} is the tuning database. Give the studies another file."
        )
    from tuner.search.shared_leases import SharedLeases

    return SharedLeases(options.storage, options.lease)


def _until_out_of_time(job: Callable[[], None]) -> None:
    with suppress(OutOfTime):
        job()


def _side_by_side(jobs: Sequence[Callable[[], None]], clock: Clock) -> None:
    """Runs each GPU's job in a thread. An error in one, or Ctrl-C, stops them all."""
    errors: list[Exception] = []

    def guarded(job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            errors.append(error)
            clock.stop()

    threads = [threading.Thread(target=guarded, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        clock.stop()
    if errors:
        raise errors[0]


def _receive(leases: Leases, database: Path, infos: Sequence[KeyInfo]) -> int:
    """Stores what other machines found for calls that had no usable row here."""
    winners = leases.winners(infos)
    held = {row.identity(): row for row in store.read(database)} if winners else {}
    new = [row for row in winners if held.get(row.identity()) != row]
    if new:
        store.save(database, new)
    return len(new)
