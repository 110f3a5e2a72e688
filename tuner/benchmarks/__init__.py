"""The benchmark's rows and their targets. Each family's module lists its own in `ROWS`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.recipes import Arguments
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry

N = 8192


class Tensors:
    """Makes a row's inputs. On the meta device they give its workload entry."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_()

    def mask(self, *shape: int) -> Tensor:
        """Half true."""
        return self.indices(2, *shape, dtype=torch.bool)

    def indices(self, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).random_(limit)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, device=self.device)


Inputs = Callable[[Tensors], Arguments]


@dataclass(frozen=True)
class Benchmark:
    """A call whose time on the GPU is measured.

    roof: the least share of the memory roof. It also demands at most 3% more than eager's time.
    speedup: the least ratio of eager's time to ours.
    baseline: what a PyTorch user would write, if it is not the spec's baseline.
    checks_every: for an elementwise op of vectors whose reference would take minutes, the step
        between the elements that are checked.
    """

    name: str
    op: str
    inputs: Inputs
    _: KW_ONLY
    roof: float | None = None
    speedup: float | None = None
    baseline: Callable[..., Any] | None = None
    checks_every: int = 1

    @property
    def target(self) -> str:
        if self.roof:
            return f"{self.roof:.0%} of roof"
        return f"{self.speedup:g}×" if self.speedup else ""

    def entry(self) -> Entry:
        call = self.inputs(Tensors(torch.device("meta")))
        return entry_for(self.op, OPERATIONS[self.op], call.args, call.kwargs)


@dataclass(frozen=True)
class HostCost:
    """A tiny call, whose cost to the host may be `limit` times eager's.

    `with_backward`, it is followed by its backward pass, to every tensor among its arguments.
    """

    name: str
    op: str
    inputs: Inputs
    _: KW_ONLY
    limit: float = 1.25
    with_backward: bool = False
    baseline: Callable[..., Any] | None = None


def _rows() -> list[Benchmark | HostCost]:
    names = sorted(
        (each.name for each in pkgutil.iter_modules(__path__)), key=lambda n: (n != "core", n)
    )
    return [row for name in names for row in importlib.import_module(f"{__name__}.{name}").ROWS]


def all_benchmarks() -> list[Benchmark]:
    return [row for row in _rows() if isinstance(row, Benchmark)]


def all_host_costs() -> list[HostCost]:
    return [row for row in _rows() if isinstance(row, HostCost)]
