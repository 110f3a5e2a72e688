"""Timing a solution beside the reference, at the problem's own sizes, as the benchmark does."""

from __future__ import annotations

import copy
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from conformance.bounds import as_outputs
from conformance.comparison import Wrong
from conformance.engine.worker import untimed
from conformance.judge.cases import Cases
from conformance.judge.cheating.watching import ReusedInputs
from conformance.judge.problem import Model
from conformance.judge.switches import Switches
from conformance.judge.work import shapes_of, tensors_in
from conformance.measuring import timing
from conformance.measuring.traffic import distinct_bytes

_REPEATS = 15
# A kernel that only reads can pass the rate of a copy by this much.
_ROOF_MARGIN = 1.25


class Times(NamedTuple):
    """In microseconds. `roof` is the least in which the inputs and the result can be moved."""

    solution: float
    eager: float
    compiled: float | None
    roof: float

    @property
    def is_under_roof(self) -> bool:
        return self.solution * _ROOF_MARGIN < self.roof


def measure(cases: Cases, *, against_compile: bool) -> Times:
    """Raises `Wrong` if the solution, now tuned and warm, is wrong on new values in its inputs."""
    sizes, device, eager = cases.problem.sizes, cases.models.device, cases.models.reference
    switches = cases.models.switches
    if isinstance(eager, nn.Module):
        eager = copy.deepcopy(eager).to(device)
    theirs = cases.drawn(sizes)
    own = ReusedInputs.of(theirs)
    references = [eager, torch.compile(eager)] if against_compile else [eager]

    def with_switches(reference: Model) -> object:
        with switches.applied():
            return reference(*theirs)

    # Setting the switches takes the host some microseconds, which most solutions need not cost.
    are_same = Switches.now() == switches
    works = [partial(cases.models.bare, *own)]
    works += [partial(x, *theirs) if are_same else partial(with_switches, x) for x in references]
    with untimed():  # Triton tunes, and Inductor compiles.
        for work in works:
            work()
    solution, eager_us, *compiled = timing.median_us(works, device, _REPEATS)

    fresh = cases.redrawn(sizes, 1, shapes_of(theirs))
    for each, values in zip(tensors_in(list(own)), tensors_in(fresh), strict=True):
        each.data.copy_(values)
    outputs = [each.clone() for each in as_outputs(works[0]())]
    if fault := cases.fault_in(outputs, fresh):
        raise Wrong("values", fault)
    moved = sum(map(distinct_bytes, (*tensors_in(fresh), *outputs)))
    roof = moved / timing.roof_bytes_per_us(device)
    return Times(solution, eager_us, compiled[0] if compiled else None, roof)
