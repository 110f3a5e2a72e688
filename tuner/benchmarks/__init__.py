"""The benchmark's rows and their targets. Each family's module lists its own in `ROWS`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from conformance.bounds import is_inexact
from conformance.recipes import Arguments
from conformance.spec import own_spec
from tuned_kernels.runtime.registry import OPERATIONS
from tuned_kernels.tuning.recording import entry_for
from tuned_kernels.tuning.workload import Entry

N = 8192
EAGER, COMPILE, LIGER, CUPY = "eager", "torch.compile", "Liger-Kernel", "CuPy"
SCIPY, A_COPY = "SciPy", "a copy"

# A smaller size, such as a matrix of 16 × 16 or a count of heads, is what its row is about.
_LEAST_VARIED, _MOST_CHANGE = 500, 0.2


class Tensors:
    """Makes a row's inputs. On the meta device they give its workload entry."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def size(self, usual: int) -> int:
        """The size that the other methods make of `usual`."""
        return usual

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty([*map(self.size, shape)], dtype=dtype, device=self.device)

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self.empty(*shape, dtype=dtype).normal_()

    def mask(self, *shape: int) -> Tensor:
        """Half true."""
        return self.indices(2, *shape, dtype=torch.bool)

    def indices(self, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.empty(*shape, dtype=dtype).random_(self.size(limit))

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(self.size(size), device=self.device)


class Neighbours(Tensors):
    """Moves sizes by up to a fifth, in whole `step`s, so that an odd size stays odd.

    Equal sizes stay equal, and a size that has moved does not move again.
    """

    def __init__(self, device: torch.device, seed: str, only: int | None, step: int) -> None:
        super().__init__(device)
        self._seed, self._only, self._step = seed, only, step
        self._sizes: dict[int, int] = {}

    def size(self, usual: int) -> int:
        varies = usual == self._only if self._only else usual >= _LEAST_VARIED
        if varies and usual not in self._sizes:
            draw = Random(f"{self._seed} {usual}")
            steps = draw.randint(1, max(int(_MOST_CHANGE * usual) // self._step, 1))
            moved = usual + draw.choice((-1, 1)) * steps * self._step
            while moved in self._sizes:
                moved += self._step
            self._sizes |= {usual: moved, moved: moved}
        return self._sizes.get(usual, usual)


Inputs = Callable[[Tensors], Arguments]
Form = Callable[..., Any]


@dataclass(frozen=True)
class _Row:
    """`baseline` is what a PyTorch user would write, if it is not the spec's baseline.

    `with_backward`, the call is followed by its backward pass, to every float tensor.
    """

    name: str
    op: str
    inputs: Inputs
    _: KW_ONLY
    baseline: Callable[..., Any] | None = None
    with_backward: bool = False

    @property
    def eager(self) -> Callable[..., Any]:
        spec = own_spec(self.op)
        return self.baseline or spec.baseline or spec.reference


@dataclass(frozen=True, kw_only=True)
class Benchmark(_Row):
    """A call whose time on the GPU is measured.

    roof: the least share of the memory roof. It also demands at most 3% more than eager's time.
    speedup: the least ratio to our time of the baseline's, or of the peer's that `over` names.
    most_gib: the most memory that the call may hold, with its inputs.
    beside: what the baseline is, if PyTorch has no such op. Such a row has no other peer.
    checks_every: for an elementwise op of vectors whose reference would take minutes, the step
        between the elements that are checked.
    sampled: given the op, its reference and the call, the three whose gradients are checked.
    varies: the one size that moves at neighbouring sizes, in place of all the large ones.
    step: by how much at a time a size moves.
    """

    roof: float | None = None
    speedup: float | None = None
    over: str = EAGER
    most_gib: float | None = None
    beside: str = EAGER
    checks_every: int = 1
    sampled: Callable[[Form, Form, Arguments], tuple[Form, Form, Arguments]] = lambda *same: same
    varies: int | None = None
    step: int = 8

    @property
    def target(self) -> str:
        if self.roof:
            return f"{self.roof:.0%} of roof"
        peer = "" if self.over == EAGER else f" {self.over}"
        memory = f" in {self.most_gib:g} GiB" if self.most_gib else ""
        return f"{self.speedup:g}×{peer}{memory}" if self.speedup else ""

    def call(self, device: torch.device) -> Arguments:
        """The same values every time."""
        torch.manual_seed(0)
        return self.inputs(Tensors(device))

    def entry(self) -> Entry:
        call = self.inputs(Tensors(torch.device("meta")))
        return entry_for(self.op, OPERATIONS[self.op], call.args, call.kwargs)

    def whole(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What is timed of a form of the op. With a backward pass, the op must be a loss."""

        def both_passes(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            given = [x.detach().requires_grad_() if is_inexact(x) else x for x in args]
            loss = function(*given, **kwargs)
            return loss.detach(), *torch.autograd.grad(loss, list(filter(is_inexact, given)))

        return both_passes if self.with_backward else function

    def at_neighbouring_sizes(self, seed: int) -> Benchmark:
        def inputs(t: Tensors) -> Arguments:
            return self.inputs(Neighbours(t.device, f"{seed} {self.name}", self.varies, self.step))

        return replace(self, inputs=inputs)


@dataclass(frozen=True, kw_only=True)
class HostCost(_Row):
    """A tiny call, whose cost to the host may be `limit` times eager's."""

    limit: float = 1.25


def _rows() -> list[Benchmark | HostCost]:
    names = sorted(
        (each.name for each in pkgutil.iter_modules(__path__)), key=lambda n: (n != "core", n)
    )
    return [row for name in names for row in importlib.import_module(f"{__name__}.{name}").ROWS]


def all_benchmarks() -> list[Benchmark]:
    return [row for row in _rows() if isinstance(row, Benchmark)]


def all_host_costs() -> list[HostCost]:
    return [row for row in _rows() if isinstance(row, HostCost)]
