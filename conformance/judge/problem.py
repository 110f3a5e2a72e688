"""What the judge needs of a problem and its solution, whatever their format."""

from __future__ import annotations

import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any, Protocol

import numpy
import torch

Sizes = Mapping[str, int]
Model = Callable[..., Any]
# The names of the modules that hold users' code begin with this.
USERS_PREFIX = "judged_"
_NOT_USERS = ("conformance", "tuned_kernels", "tuning_db", "torch", "triton", "__main__")
_INSTALLED = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))


class Problem(Protocol):
    """One workload. Its methods draw from the global generators, on the default device.

    `sizes` are the problem's own values of the numbers that can be changed.
    """

    label: str
    sizes: dict[str, int]
    notes: list[str]

    def inputs(self, sizes: Sizes) -> list[Any]: ...

    def settings(self, sizes: Sizes) -> list[Any]:
        """What both models are constructed from."""

    def reference(self, settings: list[Any], sizes: Sizes) -> Model: ...


class Solution(Protocol):
    def load(self) -> None:
        """Runs its top level, which builds its kernels."""

    def exposed(self) -> list[type]:
        """The classes of the problem's that it can reach."""

    def model(self, settings: list[Any]) -> Model: ...


class Lacking(Exception):
    """The judge needs something that it does not have here, which the message names."""


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """New tensors are on the device, and the global generators are as before afterwards."""
    forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with ExitStack() as afterwards, forked, device:
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(numpy.random.set_state, numpy.random.get_state())
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def users_module(name: str, file: str) -> ModuleType:
    """It is registered, because Triton and dataclasses look a definition's module up."""
    module = sys.modules[USERS_PREFIX + name] = ModuleType(USERS_PREFIX + name)
    module.__file__ = file
    return module


def is_users(frame: FrameType) -> bool:
    """In a problem, a solution, or a module of the user's own that one of them imports."""
    name, file = (str(frame.f_globals.get(each, "")) for each in ("__name__", "__file__"))
    if name.startswith(USERS_PREFIX):
        return True
    is_installed = file.startswith(_INSTALLED) or "-packages/" in file
    return bool(file) and not is_installed and name.partition(".")[0] not in _NOT_USERS
