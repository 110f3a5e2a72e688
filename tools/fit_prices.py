"""Fits the cost model's prices to times: `python -m tools.fit_prices times.jsonl --measure 400`.

It prints each `Prices` as source, and how much the defaults lose to the fastest configuration under
the present prices and the new. Every fifth call is kept out of the fit, and gives those losses.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from conformance.engine.devices import choose_device
from conformance.measuring import timing
from tuned_kernels.runtime.costs import Priced, Prices, Steps
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import capture
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.runtime.variant import Choice
from tuner.sweep import kinds
from tuner.sweep.sizes import Sizes

Array = NDArray[np.float64]

_KINDS = (kinds.reduce, kinds.order, kinds.scan, kinds.order, kinds.reduce, kinds.pool)
_REPEATS, _HELD_OUT_EVERY = 5, 5
# The size of each price, so that the solver's steps and its penalty treat all alike.
_TYPICAL = Prices(4000, 1000, 0.03, Steps(500, 500, 5, 20, 5), Steps(0.1, 0.1, 0.01, 0.02, 0.1))
_PENALTY = 0.01  # It keeps a price that no call shows near 0.


class Sample(NamedTuple):
    """One configuration of one call. `terms` has its estimate under each price alone, set to 1."""

    prices: str
    terms: list[float]
    ns: float


@cache
def present_prices() -> dict[str, Prices]:
    """By the module and the name that hold them."""
    return {
        f"{module}.{name}": value
        for module in sorted(each for each in sys.modules if each.startswith("tuned_kernels."))
        for name, value in vars(sys.modules[module]).items()
        if isinstance(value, Prices)
    }


def flat(prices: Prices) -> Array:
    return np.hstack(prices)


def nested(numbers: Sequence[float]) -> Prices:
    call, later_launch, byte, *steps = numbers
    middle = len(steps) // 2
    return Prices(call, later_launch, byte, Steps(*steps[:middle]), Steps(*steps[middle:]))


def estimates(prices: Array, terms: Array) -> Array:
    """`Prices.of`, for a row of terms each."""
    call, later_launch, memory, *steps = (terms * prices).T
    latency, issue = np.reshape(steps, (2, len(Steps._fields), -1)).sum(1)
    return call + later_launch + np.sqrt(latency**2 + issue**2 + memory**2)


def sample_of(call: Call, choice: Choice, ns: float) -> Sample:
    variant, problem = call.variants[choice.variant], call.problem
    assert isinstance(variant, Priced)
    prices, work = variant.prices(problem, choice.config), variant.work(problem, choice.config)
    name = next(name for name, each in present_prices().items() if each is prices)
    units = map(nested, np.eye(len(flat(prices))).tolist())
    return Sample(name, [unit.of(work, problem.card) for unit in units], ns)


def candidates(call: Call) -> list[Choice]:
    """Those among which the prices choose the call's default."""
    found = (
        Choice(name, dict(config))
        for name, variant in call.variants.items()
        if isinstance(variant, Priced)
        if variant.suits(call.problem) or name == call.default().variant
        for config in variant.candidates(call.problem)
    )
    return [each for each in found if not call.excess(each)]


def timed(call: Call) -> list[Sample]:
    plans = list(map(call.plan, choices := candidates(call)))
    call.backend.build(kernel for plan in plans for kernel in plan.kernels)
    works = [partial(plan.run, call.operands, call.options, call.out) for plan in plans]
    times = timing.median_us(works, call.problem.output.device, _REPEATS)
    return [sample_of(call, each, 1e3 * us) for each, us in zip(choices, times, strict=True)]


def drawn_calls(seed: int, count: int, device: torch.device) -> Iterator[Call]:
    for number, kind in zip(range(count), cycle(_KINDS)):
        op, given = kind(Sizes(f"prices {seed} {number}", device))
        yield capture(OPERATIONS[op], *given.args, **given.kwargs)


def fit(calls: Sequence[Sequence[Sample]]) -> dict[str, Prices]:
    """A configuration counts for less the slower it is, as only the fast ones must be ranked."""
    by_name = defaultdict(list)
    for samples in calls:
        best = min(each.ns for each in samples)
        for each in samples:
            by_name[each.prices].append([each.ns, (best / each.ns) ** 1.3, *each.terms])
    return {name: _fit_one(np.array(rows)) for name, rows in sorted(by_name.items())}


def _fit_one(rows: Array) -> Prices:
    ns, weights, terms, typical = rows[:, 0], rows[:, 1], rows[:, 2:], flat(_TYPICAL)

    def residuals(scales: Array) -> Array:
        errors = np.log(estimates(scales * typical, terms) / ns)
        return np.hstack([weights * errors, _PENALTY * scales])

    scales = least_squares(residuals, np.ones_like(typical), bounds=(0, np.inf)).x
    return nested([float(f"{each:.3g}") for each in scales.round(3) * typical])


def losses(calls: Sequence[Sequence[Sample]], prices: Mapping[str, Prices]) -> list[float]:
    """For each call, the time of the configuration that looks cheapest over the fastest's."""

    def estimate(sample: Sample) -> float:
        return estimates(flat(prices[sample.prices]), np.array([sample.terms])).item()

    return [min(each, key=estimate).ns / min(x.ns for x in each) for each in calls]


def source_of(prices: Prices) -> str:
    parts = (
        f"Steps({', '.join(f'{x:g}' for x in each)})" if isinstance(each, Steps) else f"{each:g}"
        for each in prices
    )
    return f"Prices({', '.join(parts)})"


@click.command(help=__doc__)
@click.argument("file", type=Path)
@click.option("--measure", default=0, help="First time so many calls, and append them to FILE.")
@click.option("--seed", default=0, help="For the calls that --measure draws.")
def main(file: Path, measure: int, seed: int) -> None:
    for call in drawn_calls(seed, measure, choose_device(None)):
        if samples := timed(call):
            with file.open("a") as lines:
                print(json.dumps(samples), file=lines)
    records = file.read_text().splitlines() if file.exists() else []
    calls = [[Sample(*each) for each in json.loads(line)] for line in records]
    if len(calls) < _HELD_OUT_EVERY:
        raise click.UsageError(f"{file} has {len(calls)} calls, which is too few. Use --measure.")
    fitted = fit([each for number, each in enumerate(calls) if number % _HELD_OUT_EVERY])
    for name, prices in fitted.items():
        print(f"{name} = {source_of(prices)}")
    for label, table in ("present", present_prices()), ("new", present_prices() | fitted):
        found = losses(calls[::_HELD_OUT_EVERY], table)
        print(
            f"Under the {label} prices, {len(found)} defaults lose {geometric_mean(found) - 1:.1%} "
            f"in the geometric mean, and {max(found) - 1:.1%} at worst."
        )


if __name__ == "__main__":
    main()
