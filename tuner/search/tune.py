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

from conformance.engine.devices import toolchain
from conformance.engine.worker import Worker
from conformance.spec import suggest
from tuned_kernels.runtime.cards import requested_card
from tuned_kernels.tuning.workload import Entry
from tuner import machine, terminal
from tuner.errors import UsageProblem
from tuner.measure.client import WorkerClient
from tuner.measure.clock import Clock, OutOfTime
from tuner.measure.worker import KeyInfo
from tuner.search.leases import Leases, LocalLeases
from tuner.search.options import Options
from tuner.search.progress import Display, is_failure
from tuner.search.run import Run
from tuner.workloads import sources
from tuner.workloads.catalog import Catalog, catalog_of
from tuning_db import store
from tuning_db.rows import Row

INTERRUPTED = 130


def tune(options: Options, worker: Worker, started: float) -> int:
    """Returns the exit status. Raises `UsageProblem`, `SetupError` or `DatabaseError`."""
    devices, catalog = machine.find_devices(options.gpu), catalog_of(options.target)
    if (card := requested_card()) and devices[0].type == "cuda":
        raise UsageProblem(
            f"KERNELS_CARD={card.name} rules out some of what this GPU can run, so its winners "
            "would be stored as this GPU's and not be its best. Run `unset KERNELS_CARD` to tune."
        )
    stored = store.read(options.database)  # A file that cannot be used is refused before any work.
    for name in options.ops:
        if name not in catalog.names:
            raise UsageProblem(f"--op {name}: there is no such op. {suggest(name, catalog.names)}")
    if not catalog.target:
        for device in devices:
            toolchain(device)
    workload = [] if options.refresh else _workload(options, catalog, devices[0])
    store.save(options.database, [])  # And so is one that cannot be written.

    clock, display = Clock.for_budget(started, options.budget), Display()
    leases, is_interrupted = _leases(options), False
    with closing(leases):
        jobs, runs, clients = [], [], []
        for number, device in enumerate(devices):
            client = WorkerClient(worker, options.target, device, clock, options.timeout)
            run = Run(client, options.database, leases, clock, display)
            runs.append(run)
            clients.append(client)
            name = _gpu_name(device)
            twins = [n for n, other in enumerate(devices) if _gpu_name(other) == name]
            if options.refresh:
                rows = _to_refresh(options, catalog, stored, name)[
                    twins.index(number) :: len(twins)
                ]
                jobs.append(partial(_until_out_of_time, partial(run.refresh, rows)))
            else:
                jobs.append(partial(_until_out_of_time, partial(run.tune, workload)))
        try:
            with display.bars:
                _side_by_side(jobs, clock)
        except KeyboardInterrupt:
            is_interrupted = True
        finally:
            for client in clients:
                client.close()
        received = _receive(
            leases, options.database, [info for run in runs for info in run.untuned]
        )

    display.checked([each.checker.statistics for each in clients], time.monotonic() - started)
    display.close(options.database, received=received)
    if is_interrupted:
        return INTERRUPTED
    lenient = [] if options.refresh else list(catalog.theirs)
    return int(any(is_failure(r, may_have_faults=r.entry.op in lenient) for r in display.results))


def _workload(options: Options, catalog: Catalog, device: torch.device) -> list[Entry]:
    if options.workload:
        found = sources.read(options.workload, catalog)
    else:
        found = sources.built_in(catalog, device)
    chosen = [entry for entry in found if not options.ops or entry.op in options.ops]
    if not chosen:
        source = options.workload or "the built-in workload"
        names = " or ".join(options.ops or catalog.theirs)
        raise UsageProblem(f"{source} has no call of {names}. Record some with kernels.record.")
    return chosen


def _to_refresh(
    options: Options, catalog: Catalog, stored: Sequence[Row], gpu: str
) -> list[tuple[Row, Entry]]:
    """This GPU's rows whose ops are at hand, longest unchecked first, so that a rerun goes on."""
    found, left_out = [], Counter[str]()
    for row in sorted(stored, key=lambda row: row.tuned_at):
        if row.gpu.name == gpu and (not options.ops or row.call.get("op") in options.ops):
            try:
                catalog.find(entry := Entry.from_json(dict(row.call)))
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
