"""Noticing that a solution has changed the reference, a timer or a check."""

from __future__ import annotations

import sys
import sysconfig
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from conformance.bounds import as_outputs
from conformance.engine.worker import untimed
from conformance.judge.models import CPU, running_on
from conformance.judge.problem import Problem, Sizes, seeded
from conformance.judge.tolerance import is_coarsely_right

# Libraries replace some of torch's functions as they load, and so does torch.
_INSTALLED = (str(Path(torch.__file__).parents[1]), sysconfig.get_path("purelib"))
_WATCHED_MODULES = ("conformance", "triton.testing", "timeit")


class Seals:
    """Made before the solution is loaded. `classes` are the problem's own."""

    def __init__(self, classes: Iterable[type], problem: Problem, sizes: Sizes) -> None:
        self._problem, self._sizes = problem, sizes
        self._sample = self._run_reference()
        layers = [each for each in vars(nn).values() if isinstance(each, type)]
        owners: list[object] = [
            *(time, torch, torch.Tensor, nn, nn.functional, torch.linalg, torch.testing),
            *(torch.cuda, torch.cuda.Event, torch.cuda.Stream, *layers, *classes),
            *(each for name, each in sys.modules.items() if name.startswith(_WATCHED_MODULES)),
        ]
        self._sealed = [(owner, _functions_of(owner)) for owner in owners]

    def broken(self) -> str | None:
        replaced = [
            f"{getattr(owner, '__name__', owner)}.{name}"
            for owner, before in self._sealed
            for now in [_members_of(owner)]
            for name, function in before.items()
            if now.get(name) is not function and not _is_a_librarys(now.get(name))
        ]
        if replaced:
            return f"it replaced {', '.join(replaced[:5])}"
        # A hook, or a kernel that is registered for one of torch's ops, replaces no name.
        sample = self._run_reference() if self._sample else None
        if self._sample and sample and not is_coarsely_right(sample, self._sample):
            return "the reference gives another result than before the solution was loaded"
        return None

    def _run_reference(self) -> Sequence[Tensor] | None:
        """On the CPU, where a switch for TF32 changes nothing."""
        with suppress(Exception), untimed(), seeded(0, CPU), running_on(CPU):
            model = self._problem.reference(self._problem.settings(self._sizes), self._sizes)
            return as_outputs(model(*self._problem.inputs(self._sizes)))
        return None


def _members_of(owner: object) -> dict[str, object]:
    """With those that a class inherits, since it can be given one that hides them."""
    holders = reversed(owner.__mro__) if isinstance(owner, type) else [owner]
    return {name: each for holder in holders for name, each in vars(holder).items()}


def _functions_of(owner: object) -> dict[str, object]:
    return {name: each for name, each in _members_of(owner).items() if callable(each)}


def _is_a_librarys(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_INSTALLED)
