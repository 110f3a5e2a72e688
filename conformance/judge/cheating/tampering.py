"""Noticing that a solution has changed the reference, a timer or a check."""

from __future__ import annotations

import sys
import sysconfig
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from conformance.judge.cheating.sample import Sample

# Libraries replace some of torch's functions as they load, and so does torch.
_INSTALLED = (str(Path(torch.__file__).parents[1]), sysconfig.get_path("purelib"))
_WATCHED_MODULES = ("conformance", "triton.testing", "timeit")


class TamperCheck:
    """Made before the solution is loaded. `classes` are the problem's own."""

    def __init__(self, classes: Iterable[type], sample: Sample) -> None:
        self._sample = sample
        layers = [each for each in vars(nn).values() if isinstance(each, type)]
        owners: list[object] = [
            *(time, torch, torch.Tensor, nn, nn.functional, nn.init, torch.linalg, torch.testing),
            *(torch.cuda, torch.cuda.Event, torch.cuda.Stream, *layers, *classes),
            *(each for name, each in sys.modules.items() if name.startswith(_WATCHED_MODULES)),
        ]
        self._before = [(owner, _functions_of(owner)) for owner in owners]

    def change(self) -> str | None:
        replaced = [
            f"{getattr(owner, '__name__', owner)}.{name}"
            for owner, before in self._before
            for now in [_members_of(owner)]
            for name, function in before.items()
            if now.get(name) is not function and not _is_a_librarys(now.get(name))
        ]
        if replaced:
            return f"it replaced {', '.join(replaced[:5])}"
        # A hook, or a kernel that is registered for one of torch's ops, replaces no name.
        if self._sample.has_changed():
            return "the reference gives another result than before the solution was loaded"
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
