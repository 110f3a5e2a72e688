"""The gated experts of a mixture, whose weights are stacked in two tensors.

Such a layer loops over its experts or sorts its rows, so it cannot be traced. It is recognised by
its results and its gradients alone. The products stay PyTorch's grouped ones.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from inspect import isroutine
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.elementwise import mul
from tuned_kernels.indexing import index_select
from tuned_kernels.integration.patching import activations
from tuned_kernels.integration.patching.activations import Activation
from tuned_kernels.integration.patching.outside import PLAIN, Untraceable, package_of, unseen
from tuned_kernels.integration.patching.probing import SCALES, Probe, resembles
from tuned_kernels.integration.patching.swaps import (
    LEAST_BYTES,
    LeftAlone,
    ResultDtypes,
    Swap,
    autocast_dtype,
    original_class,
    own_forward,
    refuse_second_gradient,
    takes,
)
from tuned_kernels.integration.patching.tracing import (
    Child,
    required_arguments,
    stand_in,
    trace,
)
from tuned_kernels.layout import cat
from tuned_kernels.reduce import sum
from tuned_kernels.runtime.flags import deterministic_algorithms
from tuned_kernels.runtime.public import never_compiled

EXPERTS = "experts"
_LESS_THAN_A_NORM = 32  # A norm's least input, over that of the experts.
_ALIGNMENT = 8  # A grouped product's rows start at multiples of 16 bytes.
_CROWD = (1 << 16) + 1  # Rows. No batch gives one expert many more.
_MOST_EXPERTS = torch.iinfo(torch.int16).max


class _Reads:
    """The settings and the children that a layer read, by their paths."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.children: dict[str, Child] = {}

    def noted(self, path: str, value: Any) -> Any:
        if path == "training":
            raise Untraceable("it may differ between training and evaluation")
        if isinstance(value, nn.Module):
            if not activations.is_pointwise(traced := trace(value)):
                raise unseen(path)
            self.children[path] = Child(original_class(value), traced.settings)
            return partial(own_forward(value), value)
        if isinstance(value, PLAIN) or (isroutine(value) and package_of(value) == "torch"):
            return self.values.setdefault(path, value)
        if "." in path or callable(value) or not hasattr(value, "__dict__"):
            raise unseen(path)
        return _Watched(value, lambda name, each: self.noted(f"{path}.{name}", each))

    def hold_for(self, module: nn.Module) -> bool:
        try:
            for path, child in self.children.items():
                if not child.is_like(getattr(module, path)):
                    return False
            return all(attrgetter(path)(module) == value for path, value in self.values.items())
        except AttributeError:
            return False


class _Watched:
    """Passes for an object that holds settings, such as a model's configuration."""

    __slots__ = ("_read", "_settings")

    def __init__(self, settings: object, read: Callable[[str, Any], Any]) -> None:
        self._settings, self._read = settings, read

    def __getattr__(self, name: str) -> Any:
        return self._read(name, getattr(self._settings, name))


class ExpertsSwap(Swap):
    """It takes rows, each row's chosen experts, and their shares of the row's result."""

    kinds = (EXPERTS,)

    def __init__(self, names: list[str], gate: Activation, reads: _Reads, device: str) -> None:
        self._weights, self._gate, self._reads = attrgetter(*names), gate, reads
        self._device, self._dtypes = device, ResultDtypes()

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if kwargs or len(args) != 3:
            return None
        (x, chosen, shares), (up, down) = args, self._weights(module)
        if not (takes(self._device, x, shares, up, down) and type(chosen) is Tensor):
            return None
        if x.nbytes * _LESS_THAN_A_NORM < LEAST_BYTES[self._device] or not x.numel():
            return None
        if not (x.dtype is up.dtype is down.dtype is torch.bfloat16 and _are_stacked(up, down)):
            return None
        is_routing = chosen.dtype is torch.int64 and chosen.ndim == 2 and chosen.numel()
        if not (is_routing and chosen.shape == shares.shape and chosen.device == x.device):
            return None
        if x.shape != (len(chosen), up.shape[2]) or not self._reads.hold_for(module):
            return None
        key = autocast_dtype(self._device), shares.dtype
        dtype = self._dtypes.of(key, lambda: own_forward(module)(module, *(a[:1] for a in args)))
        return _by_kernels(self._gate, chosen, x, shares, up, down) if dtype is x.dtype else None


def _are_stacked(up: Tensor, down: Tensor) -> bool:
    """Each expert's `up` has the rows of its gate, and then those of the other factor."""
    if down.ndim != 3 or not (up.is_contiguous() and down.is_contiguous()):
        return False
    count, width, hidden = down.shape
    is_aligned = not (width % _ALIGNMENT or hidden % _ALIGNMENT)
    return up.shape == (count, 2 * hidden, width) and is_aligned and count <= _MOST_EXPERTS


def _by_kernels(
    gate: Activation, chosen: Tensor, x: Tensor, shares: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """A choice that is out of range stands for an expert on another rank, and adds nothing."""
    with compat.DisableAutocast():
        own = chosen.clamp(0, len(up) - 1)
        shares = shares * (own == chosen)
        return _Experts.apply(gate, own, x, shares, up, down)  # type: ignore[no-untyped-call]


def _scaled(rows: Tensor, shares: Tensor) -> Tensor:
    """The shares may be in a wider type."""
    out = rows.new_empty(*shares.shape, rows.shape[-1])
    return mul(rows, shares.unsqueeze(-1), out=out)


class _Experts(torch.autograd.Function):
    """`order` lists the choices by expert, and `places` has each choice's place in that list."""

    @staticmethod
    def forward(
        context: Any,
        gate: Activation,
        chosen: Tensor,
        x: Tensor,
        shares: Tensor,
        up: Tensor,
        down: Tensor,
    ) -> Tensor:
        experts, order = chosen.to(torch.int16).flatten().sort(stable=True)
        every = torch.arange(len(up), dtype=torch.int16, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        places = torch.empty_like(order)
        places.scatter_(0, order, torch.arange(len(order), device=x.device))
        rows = index_select(x, 0, order // chosen.shape[1])
        factors = F.grouped_mm(rows, up.mT, offs=ends)
        hidden = gate.as_gate(*factors.chunk(2, -1))
        results = index_select(F.grouped_mm(hidden, down.mT, offs=ends), 0, places)
        results = results.view(*chosen.shape, -1)
        context.gate = gate
        context.save_for_backward(
            order, places, ends, shares, up, down, rows, factors, hidden, results
        )
        return sum(_scaled(results, shares), 1)

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradient(EXPERTS)
        order, places, ends, shares, up, down, rows, factors, hidden, results = (
            context.saved_tensors
        )
        wants_x, wants_shares, wants_up, wants_down = context.needs_input_grad[2:]
        of_x, of_shares, of_up, of_down, grad = None, None, None, None, grad.unsqueeze(1)
        with compat.DisableAutocast():
            if wants_shares:
                of_shares = sum(mul(results, grad), -1, dtype=shares.dtype)
            grad = index_select(_scaled(grad, shares).flatten(0, 1), 0, order)
            if wants_down:
                of_down = F.grouped_mm(grad.t(), hidden, offs=ends)
            grad = F.grouped_mm(grad, down, offs=ends)
            grad = cat(context.gate.of_factors(grad, factors.chunk(2, -1)), -1)
            if wants_up:
                of_up = F.grouped_mm(grad.t(), rows, offs=ends)
            if wants_x:
                by_choice = index_select(F.grouped_mm(grad, up, offs=ends), 0, places)
                of_x = sum(by_choice.view(results.shape), 1)
        return None, None, of_x, of_shares, of_up, of_down


def recognise(module: nn.Module, probe: Probe) -> ExpertsSwap | None:
    stacks = {n: x for n, x in module.named_parameters(recurse=False) if x.ndim == 3}
    if len(stacks) < 2 or len(required_arguments(own_forward(module))) != 4:
        return None
    names = sorted(stacks, key=lambda name: -stacks[name].numel())
    up, down = map(stacks.__getitem__, names[:2])
    if len([*module.parameters(), *module.buffers()]) != 2 or not _are_stacked(up, down):
        raise LeftAlone(EXPERTS, "its tensors are not the two stacks of gated experts")
    reads, failures = _Reads(), []

    def own(chosen: Tensor, x: Tensor, shares: Tensor, *weights: Tensor) -> Tensor:
        """A grouped product takes no float64, and a half type needs no more than float32."""
        given = {name: each.float() for name, each in zip(names, weights, strict=True)}
        layer = stand_in(module, lambda n, value: given[n] if n in given else reads.noted(n, value))
        try:
            return own_forward(module)(layer, x.float(), chosen.to(x.device), shares.float()).to(x)
        except Untraceable as reason:
            failures.append(str(reason))
            raise

    for gate in activations.GATES:
        if all(
            resembles(partial(_by_formula, gate, chosen), partial(own, chosen), [call])
            for chosen, call in _calls(probe, len(up))
        ):
            key = EXPERTS, original_class(module), gate, len(up), *reads.values.items()
            probe.once(key, partial(_confirm, probe, gate, own, len(up)))
            return ExpertsSwap(names, gate, reads, probe.device)
    raise LeftAlone(EXPERTS, failures[0] if failures else "it is no sum of gated experts")


def _confirm(probe: Probe, gate: Activation, own: Callable[..., Tensor], count: int) -> None:
    chosen, call = next(_calls(probe, count))
    _check_routing(own, chosen, call, count)

    def swapped(x: Tensor, *others: Tensor) -> Tensor:
        return _by_kernels(gate, chosen.to(x.device), x, *others)

    try:
        probe.confirm(EXPERTS, swapped, partial(own, chosen), [[each.bfloat16() for each in call]])
    except RuntimeError as error:  # Grouped products do not run on every GPU.
        cause = str(error).partition("\n")[0]
        raise LeftAlone(EXPERTS, f"it cannot be checked: {cause}") from None


def _check_routing(
    own: Callable[..., Tensor], chosen: Tensor, call: list[Tensor], count: int
) -> None:
    """It must have no experts beyond its stacks, and no limit to the rows that one takes."""
    x, shares, *weights = call
    for stray in (count, count + 1):
        # A layer that expects no such choice may return unwritten memory, which this makes NaN.
        with (
            deterministic_algorithms(),
            warnings.catch_warnings(action="ignore"),
            suppress(AssertionError, IndexError, RuntimeError, ValueError),
        ):
            if own(torch.full_like(chosen, stray), *call).nan_to_num().any():
                raise LeftAlone(EXPERTS, "it has experts besides those that are stacked")
    crowd = (each[:1].repeat(_CROWD, 1) for each in (chosen, x, shares))
    results = own(*crowd, *weights)
    if (results - results[0]).abs().max() > 1e-3 * results.abs().max():
        raise LeftAlone(EXPERTS, "its experts take a limited number of rows")


def _by_formula(
    gate: Activation, chosen: Tensor, x: Tensor, shares: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    a, b = torch.einsum("rw,rchw->rch", x, up[chosen]).chunk(2, -1)
    return torch.einsum("rch,rcwh,rc->rw", gate.by_torch(a) * b, down[chosen], shares)


def _calls(probe: Probe, count: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """In the last, every row chooses the same experts, which shows a limit to their capacity."""
    for scale, rows in zip(SCALES[:3], (12, 12, 256), strict=True):
        scores = probe.randn(rows if rows < 256 else 1, count).expand(rows, count)
        chosen = scores.topk(min(count, 2)).indices
        shapes = chosen.shape, (count, 48, 16), (count, 16, 24)
        yield chosen, [scale * probe.randn(rows, 16), *(probe.randn(*each) for each in shapes)]
