"""Timing a solution beside the reference, at the problem's own sizes, as the benchmark does."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import nn

from conformance.bounds import as_outputs
from conformance.comparison import Wrong
from conformance.engine.worker import untimed
from conformance.judge.cases import Cases
from conformance.judge.cheating.watching import Same
from conformance.judge.problem import Model
from conformance.judge.work import tensors_in
from conformance.measuring import timing
from conformance.measuring.traffic import distinct_bytes

_REPEATS = 15
# A kernel that only reads can pass the rate of a copy by this much.
_ROOF_MARGIN = 1.25
# In `torch.backends`. The older switches come first, because setting one sets the newer too.
_FLAGS = (
    *(("cudnn", each) for each in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *((each, "fp32_precision") for each in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
)


class Times(NamedTuple):
    """In microseconds. `roof` is the least in which the inputs and the result can be moved."""

    solution: float
    eager: float
    compiled: float | None
    roof: float

    @property
    def is_under_roof(self) -> bool:
        return self.solution * _ROOF_MARGIN < self.roof


class Switches(NamedTuple):
    """Those that a solution may set for itself, and that would change the reference's time."""

    matmul_precision: str | None
    flags: dict[tuple[str, str], object]

    @classmethod
    def now(cls) -> Switches:
        """An older switch for TF32 cannot be read once a newer one disagrees with it."""
        precision, flags = None, {}
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
        for owner, name in _FLAGS:
            with suppress(RuntimeError, AttributeError):
                flags[owner, name] = attrgetter(f"{owner}.{name}")(torch.backends)
        return cls(precision, flags)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = self.now()
        self._set()
        try:
            yield
        finally:
            before._set()

    def _set(self) -> None:
        if self.matmul_precision:
            torch.set_float32_matmul_precision(self.matmul_precision)
        for (owner, name), value in self.flags.items():
            # Importing PyTorch's test utilities forbids setting cuDNN's, even to what they are.
            with suppress(RuntimeError):
                if attrgetter(f"{owner}.{name}")(torch.backends) == value:
                    continue
            setattr(attrgetter(owner)(torch.backends), name, value)


def measure(cases: Cases, switches: Switches, *, against_compile: bool) -> Times:
    """Raises `Wrong` if the solution, now tuned and warm, is wrong on new values in its inputs."""
    sizes, device, eager = cases.problem.sizes, cases.models.device, cases.models.reference
    if isinstance(eager, nn.Module):
        eager = copy.deepcopy(eager).to(device)
    theirs = cases.drawn(sizes)
    own = Same.of(theirs)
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

    fresh = cases.drawn(sizes, seed=1)
    for each, values in zip(tensors_in(list(own)), tensors_in(fresh), strict=True):
        each.data.copy_(values)
    outputs = [each.clone() for each in as_outputs(works[0]())]
    if fault := cases.fault_in(outputs, fresh):
        raise Wrong("values", fault)
    moved = sum(map(distinct_bytes, (*tensors_in(fresh), *outputs)))
    roof = moved / timing.roof_bytes_per_us(device)
    return Times(solution, eager_us, compiled[0] if compiled else None, roof)
