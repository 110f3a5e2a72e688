"""How good the search is: replayed on tables that hold the time of every configuration."""

from __future__ import annotations

import json
import math
import random
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from conformance import terminal
from conformance.measuring import timing
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.variant import Choice
from tuner.benchmarks import Tensors, all_benchmarks
from tuner.errors import UsageProblem
from tuner.measure import benchmark
from tuner.search.sampler import LOOKAHEAD, Search
from tuning_db import json_records

_LEAST_CONFIGS, _REPEATS = 200, 15
CLOSE_ENOUGH = 1.02
# How far off a search ends is judged after a fifth of the configurations, or this many if fewer.
_MOST_TRIALS = 200


class Table(NamedTuple):
    """`first` is what the tuner starts from with an empty database: the defaults."""

    name: str
    times: dict[Choice, float]
    first: list[Choice]


def measure_tables() -> str:
    """Times every configuration of the benchmark's rows that have many, as JSON Lines."""
    device, lines = benchmark.choose_device(None), []
    for row in all_benchmarks():
        inputs = row.inputs(Tensors(device))
        call = capture(OPERATIONS[row.op], *inputs.args, **inputs.kwargs)
        if len(choices := call.choices()) < _LEAST_CONFIGS or call.op.name != row.op:
            continue
        plans = list(map(call.plan, choices))
        call.backend.build(kernel for plan in plans for kernel in plan.kernels)
        works = [partial(plan.run, call.operands, call.options, call.out) for plan in plans]
        times = timing.median_us(works, device, _REPEATS)
        defaults = dict.fromkeys([call.default(), *map(call.default, call.variants)])
        record = {
            "name": row.name,
            "gpu": torch.cuda.get_device_name(device),
            "parameters": {name: list(each.space) for name, each in call.variants.items()},
            "first": list(map(choices.index, defaults)),
            "times_us": [
                [each.variant, *each.config.values(), round(time, 2)]
                for each, time in zip(choices, times, strict=True)
            ],
        }
        lines.append(json.dumps(record, separators=(",", ":")) + "\n")
    return "".join(lines)


def read_tables(path: Path) -> list[Table]:
    try:
        text = json_records.decode(json_records.read_bytes(path))
        return list(map(_table, json_records.records(text)))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageProblem(f"{path} is not a file that replay --measure wrote: {error}") from error


def _table(found: json_records.Record) -> Table:
    if found.problem:
        raise ValueError(f"{found.where}: {found.problem}")
    record = found.value
    times = {
        Choice(variant, dict(zip(record["parameters"][variant], values, strict=True))): float(time)
        for variant, *values, time in record["times_us"]
    }
    return Table(record["name"], times, [list(times)[number] for number in record["first"]])


def searched(table: Table, seed: int, *, from_defaults: bool) -> Iterator[Choice]:
    """The order in which the tuner would try configurations, asking ahead as it does."""
    search = Search(list(table.times), table.first if from_defaults else [], seed)
    pending: deque[Choice] = deque()
    while True:
        while len(pending) < LOOKAHEAD and (choice := search.ask(past_limit=True)):
            pending.append(choice)
        if not pending:
            return
        yield (choice := pending.popleft())
        search.tell(choice, "timed", table.times[choice])


def trials_needed(table: Table, order: Iterator[Choice]) -> int:
    """How many trials it takes to come within 2% of the best."""
    goal = CLOSE_ENOUGH * min(table.times.values())
    return next(n for n, choice in enumerate(order, start=1) if table.times[choice] <= goal)


def excess_after(table: Table, order: Iterator[Choice], trials: int) -> float:
    """How far off the best the fastest of the first `trials` is: 0.1 if it takes 10% longer."""
    best, found = min(table.times.values()), math.inf
    for choice in islice(order, trials):
        if (found := min(found, table.times[choice])) == best:
            return 0.0
    return found / best - 1


def print_comparison(tables: Sequence[Table], seeds: int) -> None:
    _print_trials_needed(tables, seeds)
    _print_excess(tables, seeds)


def _print_trials_needed(tables: Sequence[Table], seeds: int) -> None:
    strategies = ("tuner", "without defaults", "random")
    output = terminal.table("key", numbers=("configurations", "within 2%", "a fifth", *strategies))
    for table in tables:
        count, best = len(table.times), min(table.times.values())
        good = sum(time <= CLOSE_ENOUGH * best for time in table.times.values())
        cells = []
        for order in (
            partial(searched, table, from_defaults=True),
            partial(searched, table, from_defaults=False),
            lambda seed, t=table: iter(random.Random(seed).sample(list(t.times), len(t.times))),
        ):
            needed = [trials_needed(table, order(seed)) for seed in range(seeds)]
            hits = sum(trials <= count // 5 for trials in needed)
            cells.append(f"{statistics.median(needed):g} / {max(needed)} / {hits}")
        output.add_row(table.name, str(count), str(good), str(count // 5), *cells)
    console = terminal.console()
    console.print(output)
    console.print(
        f"Trials to come within 2% of the best: median / worst / seeds of {seeds} within a fifth."
    )


def _print_excess(tables: Sequence[Table], seeds: int) -> None:
    output = terminal.table(
        "key", numbers=("trials", "seeds within 2%", "worst"), then=("each seed, from 0",)
    )
    for table in tables:
        trials = max(1, min(_MOST_TRIALS, len(table.times) // 5))
        excesses = [
            excess_after(table, searched(table, seed, from_defaults=True), trials)
            for seed in range(seeds)
        ]
        hits = sum(1 + excess <= CLOSE_ENOUGH for excess in excesses)
        each = " ".join(f"{excess:.1%}" for excess in excesses)
        output.add_row(table.name, str(trials), str(hits), f"{max(excesses):.1%}", each)
    console = terminal.console()
    console.print(output)
    console.print("How far off the best time the tuner ends after that many trials.")
