"""What a rewritten `forward` calls, to put off a norm or a sum until it sees the next step.

A pending value never leaves rewritten code: `rewriting.py` settles it before anything else can
look. Each step here checks its operands again, and otherwise does what the layer's own code does.
"""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels import rows
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.linears import Linears, Projected
from tuned_kernels.integration.patching.norms import norm_and_sum
from tuned_kernels.integration.patching.swaps import (
    ResultDtypes,
    Swap,
    autocast_dtype,
    is_large,
    may_be_bypassed,
    original_class,
    own_forward,
    swap_in_reach,
    takes,
)
from tuned_kernels.integration.patching.tracing import Settings

BATCH_NORM, GROUP_NORM, IDENTITY = "batch_norm", "group_norm", "identity"
NORMS: dict[Any, str] = {F.batch_norm: BATCH_NORM, F.group_norm: GROUP_NORM}
ACTIVATIONS: dict[Any, str] = {
    **{getattr(F, name): name for name in ("relu", "relu6", "hardswish", "silu", "gelu")},
    **dict.fromkeys((torch.relu, torch.relu_), "relu"),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_LEAST_EPS = torch.finfo(torch.float32).tiny


class _Normed:
    """A batch or group norm of `x` that has not run. It is used once, as it updates statistics."""

    residual: Tensor | None = None

    def __init__(self, run: FastPaths, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        self._run, self._tensors, self._options = run, tensors, options
        self.x, self.dtype = tensors[0], tensors[0].dtype

    def value(self, activation: str | None = None) -> Tensor:
        return self._run(None, (*self._tensors, self.residual), (*self._options, activation))


def _by_batch(_: None, tensors: Sequence[Any], options: Sequence[Any]) -> Tensor:
    (*tensors, residual), (*options, activation) = tensors, options
    return rows.batch_norm_act(*tensors, *options, residual=residual, activation=activation)


def _by_group(_: None, tensors: Sequence[Any], options: Sequence[Any]) -> Tensor:
    (x, weight, bias, residual), (groups, eps, activation) = tensors, options
    given = x, groups, weight, bias, eps
    return rows.group_norm_act(*given, residual=residual, activation=activation)


class _Summed:
    """It may have several names, so it keeps its value."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.terms: tuple[Tensor, ...] = a, b

    def value(self) -> Tensor:
        if len(self.terms) == 2:
            self.terms = (self.terms[0] + self.terms[1],)
        return self.terms[0]


def settled(value: Any) -> Any:
    return value.value() if type(value) in (_Normed, _Summed, Projected) else value


class DeferringSwap(Swap):
    """`tails` are the norms that it may return pending, each with whether it has a residual."""

    takes_every_call = True
    tails: frozenset[tuple[str, bool]]

    @abstractmethod
    def deferred(self, module: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return settled(self.deferred(module, *args, **kwargs))


class KnownActivation(NamedTuple):
    name: str
    settings: Settings
    dtypes: ResultDtypes


class Steps:
    """`known` has the classes of module that were found to be an activation, or the identity."""

    settled = staticmethod(settled)

    def __init__(self, device: str, linears: Linears) -> None:
        self._device, self._linears = device, linears
        self.known: dict[type, list[KnownActivation]] = {}
        self._batch_norm, self._group_norm = FastPaths(_by_batch), FastPaths(_by_group)

    def normed(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for a call of `F.batch_norm` or `F.group_norm`."""
        if kind := NORMS.get(function):
            defer: Any = self._by_batch if kind == BATCH_NORM else self._by_group
            if pending := defer(*args, **kwargs):
                return pending
        return function(*args, **kwargs)

    def deferred(self, module: Any, x: Any) -> Any:
        """`module(x)`, with any norm at its end still pending."""
        swap: Any = swap_in_reach(module)
        return swap.deferred(module, x) if getattr(swap, "tails", None) else module(x)

    def projected(self, layer: Any, x: Any) -> Any:
        """`layer(x)`, for a linear layer that an activation follows."""
        return self._linears.projected(layer, x) or layer(x)

    def activated(self, function: Any, value: Any, /, **options: Any) -> Any:
        """The only option is `inplace`, which no one could tell from a fused activation."""
        name = self._name_of(function, value)
        if name is None or name == IDENTITY:
            return function(settled(value), **options)
        return value.value(name)

    def passed(self, function: Any, value: Any) -> Any:
        """For what should be the identity."""
        return value if self._name_of(function, value) == IDENTITY else function(settled(value))

    def through(self, module: Any, value: Any) -> Any:
        """For the next module of a sequence, whatever it is."""
        if (name := self._name_of(module, value)) is None:
            return self.deferred(module, settled(value))
        return value if name == IDENTITY else value.value(name)

    def apart(self, value: Any, argument: Any) -> Any:
        """A norm stays pending over another call, if that cannot write to the norm's operands."""
        if (
            type(value) is not _Normed
            or value.residual is not None
            or not takes(self._device, argument)
        ):
            return settled(value)
        return value.value() if value.x.untyped_storage() is argument.untyped_storage() else value

    def added(self, a: Any, b: Any, is_in_place: bool) -> Any:
        """At most one of them is pending."""
        normed, other = (a, b) if type(a) is _Normed else (b, a)
        if type(normed) is _Normed and normed.residual is None and takes(self._device, other):
            x = normed.x
            if (x.shape, x.stride(), x.dtype) == (other.shape, other.stride(), other.dtype):
                normed.residual = other
                return normed
        add: Any = operator.iadd if is_in_place else operator.add
        return add(settled(a), settled(b))

    @staticmethod
    def summed(a: Any, b: Any) -> Any:
        return _Summed(a, b) if type(a) is type(b) is Tensor else a + b

    @staticmethod
    def norm_of(norm: Any, value: Any) -> Any:
        """An RMS or layer norm, which also finds the sum that it is given."""
        is_open = type(value) is _Summed and len(value.terms) == 2 and isinstance(norm, nn.Module)
        if is_open and (both := norm_and_sum(norm, *value.terms)):
            value.terms = both[1:]
            return both[0]
        return norm(settled(value))

    def _name_of(self, function: Any, value: Any) -> str | None:
        """The activation that `function` is, if the value is pending and could end in it."""
        if type(value) not in (_Normed, Projected):
            return None
        if not isinstance(function, nn.Module):
            return next((name for each, name in ACTIVATIONS.items() if each is function), None)
        for name, settings, dtypes in self.known.get(original_class(function), ()):
            if settings.hold_for(function) and may_be_bypassed(function):
                key = autocast_dtype(self._device), value.dtype
                dtype = dtypes.of(key, partial(_on_one, function, value.x, value.dtype))
                return name if dtype is value.dtype else None
        return None

    def _by_batch(
        self,
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: Any = False,
        momentum: Any = 0.1,
        eps: Any = 1e-5,
    ) -> _Normed | None:
        tensors = input, running_mean, running_var, weight, bias
        if type(training) is not bool or not self._takes(eps, *tensors):
            return None
        if compat.any_requires_grad(running_mean, running_var):
            return None
        return _Normed(self._batch_norm, tensors, (training, momentum, eps))

    def _by_group(
        self, input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> _Normed | None:
        if not self._takes(eps, input, weight, bias):
            return None
        if not _group_norm_keeps_order(self._device):
            input = input.contiguous()
        return _Normed(self._group_norm, (input, weight, bias), (num_groups, eps))

    def _takes(self, eps: Any, x: Any, *vectors: Any) -> bool:
        """In any other layout, PyTorch's result might not lie as ours does."""
        if not is_large(self._device, x):
            return False
        given = [each for each in vectors if each is not None]
        if not (takes(self._device, x, *given) and x.ndim > 1 and x.numel() > x.shape[1] > 0):
            return False
        order = _CHANNELS_LAST.get(x.ndim, torch.contiguous_format)
        is_dense = x.is_contiguous() or x.is_contiguous(memory_format=order)
        return is_dense and eps >= _LEAST_EPS and {1}.issuperset(map(Tensor.dim, given))


def _on_one(module: nn.Module, like: Tensor, dtype: torch.dtype) -> Any:
    return own_forward(module)(module, like.new_ones(1, dtype=dtype))


@cache
def _group_norm_keeps_order(device: str) -> bool:
    """Whether PyTorch's does, for channels-last images."""
    x = torch.ones(2, 2, 2, 2, device=device).permute(0, 3, 1, 2)
    return not torch.group_norm(x, 1).is_contiguous()
