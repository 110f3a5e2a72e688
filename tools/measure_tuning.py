"""What tuning is worth: `python -m tools.measure_tuning --seed 7 --json tuning.json`.

The shipped rows' gain over the defaults, and how often two GPUs disagree, come from the rows
alone. With a GPU it then searches each forward call of the sweep, and races the winner against the
default and against what dispatch chooses.
"""

from __future__ import annotations

import itertools
import json
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean, median

import click
import torch

from conformance import terminal
from conformance.comparison import first_line
from conformance.engine.worker import Worker
from tools import sweep_search
from tools.sweep_search import Record
from tuned_kernels.runtime.backends.building import core_count
from tuner.cli.common import op_option, refusals, seconds_option
from tuner.measure import benchmark, sweep
from tuner.measure.worker_pool import WorkerPool
from tuner.sweep.calls import BACKWARD, SweptCall
from tuner.workloads import entries
from tuning_db import lookup
from tuning_db.rows import Row

# A call's finals come after its search, and a compile that has begun is waited for.
_SEARCH_SHARE = 0.7
# Calls that have begun may go on for this share of the budget more.
_GRACE = 0.1
_WAYS = ("default", "dispatched")


def gains(rows: Sequence[Row]) -> list[float]:
    """The default's time over the winner's."""
    return [row.default_us / row.time_us for row in rows if row.default_us]


def disagreement(ours: Sequence[Row], theirs: Sequence[Row]) -> tuple[int, int, int]:
    """How many keys two GPUs share, and how many of them differ in variant, or in any way."""
    winners = {row.key: row for row in theirs}
    pairs = [(row, winners[row.key]) for row in ours if row.key in winners]
    variants = sum(a.variant != b.variant for a, b in pairs)
    return (
        len(pairs),
        variants,
        sum((a.variant, a.config) != (b.variant, b.config) for a, b in pairs),
    )


def print_rows(rows: Sequence[Row]) -> None:
    by_gpu: dict[str, list[Row]] = {}
    for row in rows:
        by_gpu.setdefault(row.gpu.name, []).append(row)
    for gpu, own in by_gpu.items():
        kernels = [row for row in own if row.variant != "vendor"]
        for label, found in (("keys", gains(own)), ("won by our kernels", gains(kernels))):
            print(
                f"{gpu}, {len(found)} {label}: tuning gains {geometric_mean(found):.3f}× in the "
                f"geometric mean, {median(found):.3f}× in the median and at most {max(found):.2f}×"
            )
    for one, other in itertools.combinations(by_gpu, 2):
        shared, variants, winners = disagreement(by_gpu[one], by_gpu[other])
        print(f"{one} and {other}: of {shared} keys, {winners} differ, {variants} in the variant")


def race(
    calls: Sequence[SweptCall],
    device: torch.device,
    seconds: float,
    on_row: Callable[[Record, Record], object],
) -> Record:
    """`on_row` gets each call's row, with the results so far."""
    end = time.monotonic() + seconds
    # Shuffled, so that calls that need the cores run beside those that need the GPU.
    waiting = deque(random.Random(0).sample(calls, len(calls)))
    names = {call: entries.summary(call.entry()) for call in calls}
    unmeasured = dict.fromkeys(calls, "out of time")
    rows: list[Record] = []
    noting = threading.Lock()

    def results() -> Record:
        return summed_up(rows) | {"unmeasured": {names[x]: why for x, why in unmeasured.items()}}

    def search(worker: Worker, call: SweptCall) -> None:
        if (left := end - time.monotonic()) <= 0:
            return
        share = min(len(pool.workers) / (len(waiting) + 1), 1)
        question = call, device, pool.lock, _SEARCH_SHARE * share * left
        try:
            row = worker.call(sweep_search.search, *question, deadline=end + _GRACE * seconds)
        except Exception as error:
            worker.retire()
            unmeasured[call] = f"{type(error).__name__}: {first_line(error)}"
            return
        with noting:
            rows.append(row)
            del unmeasured[call]
            on_row(row, results())

    # Each worker compiles in several threads.
    count = min(core_count() // 2, len(calls))
    with closing(WorkerPool(sweep_search.__name__, device, count)) as pool:
        pool.drain(waiting, search)
    return results()


def loss(row: Record, way: str) -> float:
    return float(row[f"{way}_us"] / row["tuned_us"])


def summed_up(rows: Sequence[Record]) -> Record:
    """The calls with the worst default first, and a summary of each family and of all."""
    groups: dict[str, list[Record]] = {}
    for row in (ranked := sorted(rows, key=lambda row: -loss(row, "default"))):
        groups.setdefault(row["family"], []).append(row)
    groups |= {"all": ranked} if rows else {}
    return {"rows": ranked, "families": [_summary(*each) for each in groups.items()]}


def _summary(family: str, rows: Sequence[Record]) -> Record:
    summary: Record = {"family": family, "calls": len(rows)}
    for way in _WAYS:
        losses = [loss(row, way) for row in rows]
        summary |= {way: round(geometric_mean(losses), 3), f"worst_{way}": round(max(losses), 3)}
    return summary | {"defaults_over_25_percent": sum(loss(x, "default") > 1.25 for x in rows)}


def print_races(results: Record) -> None:
    console = terminal.console()
    numbers = ("default µs", "dispatched µs", "tuned µs", "default ÷ tuned", "trials")
    table = terminal.table("call", numbers=numbers, then=("default", "winner"))
    for row in results["rows"]:
        times = (terminal.number(row[f"{way}_us"]) for way in (*_WAYS, "tuned"))
        figures = *times, f"{loss(row, 'default'):.2f}", str(row["trials"])
        table.add_row(row["name"], *figures, row["default"], row["tuned"])
    console.print(table)
    for name, why in results["unmeasured"].items():
        console.print(f"{name} was not measured: {why}")
    for each in results["families"]:
        default, dispatched = (
            f"{each[way] - 1:.1%} (at worst {each[f'worst_{way}'] - 1:.1%})" for way in _WAYS
        )
        console.print(
            f"{each['family']}, {each['calls']} calls: against tuning, "
            f"the defaults lose {default} and dispatch {dispatched}"
        )


@click.command(help=__doc__)
@click.option("--seed", type=int, help="The sweep's seed. By default it is a new one.")
@op_option
@seconds_option("--budget", 150, "Wall time in all.")
@click.option("--json", "json_file", type=Path, help="Write the results here after each call.")
def main(seed: int | None, ops: tuple[str, ...], budget: float, json_file: Path | None) -> None:
    print_rows(lookup.shipped_rows())
    if not torch.cuda.is_available():
        return
    seed, device = random.randrange(10**6) if seed is None else seed, torch.device("cuda", 0)
    with refusals():
        calls = [each for each in sweep.calls_of(seed, ops) if each.family != BACKWARD]
    heading = benchmark.heading(device) | {"seed": seed, "budget": budget}
    print(f"The seed is {seed}.")

    def save(results: Record) -> None:
        if json_file:
            json_file.write_text(json.dumps(heading | results, indent=1) + "\n")

    def on_row(row: Record, results: Record) -> None:
        print(
            f"{len(results['rows'])} of {len(calls)}: {row['name']}, {row['trials']} trials, "
            f"{row['gpu_seconds']} s of the GPU",
            flush=True,
        )
        save(results)

    results = race(calls, device, budget, on_row)
    save(results)
    print_races(results)


if __name__ == "__main__":
    main()
