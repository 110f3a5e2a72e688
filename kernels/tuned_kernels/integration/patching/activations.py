"""Activations, however they are written, alone and as the gate of an MLP."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels import elementwise as ours
from tuned_kernels.elementwise.backward import pointwise_backward
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.probing import SCALES, Probe, resembles
from tuned_kernels.integration.patching.swaps import (
    ResultDtypes,
    Swap,
    autocast_dtype,
    in_dtype,
    original_class,
    own_forward,
    takes,
)
from tuned_kernels.integration.patching.tracing import Settings, Trace, with_tensors

ACTIVATION, GATED_MLP = "activation", "gated_mlp"
Unary = Callable[[Tensor], Tensor]


class Activation(NamedTuple):
    by_torch: Unary
    alone: Unary
    as_gate: Callable[[Tensor, Tensor], Tensor]
    gate_op: str
    form: str | None = None

    def of_factors(self, grad: Tensor, factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The gradients of the two operands of `as_gate`."""
        return pointwise_backward(self.gate_op, (0, 1), grad, factors, self.form)


_tanh = partial(partial, approximate="tanh")
GATES = (
    Activation(F.silu, ours.silu, ours.silu_mul, "silu_mul"),
    Activation(F.gelu, ours.gelu, ours.gelu_mul, "gelu_mul"),
    Activation(_tanh(F.gelu), _tanh(ours.gelu), _tanh(ours.gelu_mul), "gelu_mul", "tanh"),
    Activation(F.relu, ours.relu, ours.relu_mul, "relu_mul"),
    Activation(torch.sigmoid, ours.sigmoid, ours.sigmoid_mul, "sigmoid_mul"),
)


class ActivationSwap(Swap):
    kinds = (ACTIVATION,)

    def __init__(self, activation: Activation, settings: Settings, device: str) -> None:
        self._activation, self._settings, self._device = activation, settings, device
        self._dtypes, self._fast = ResultDtypes(), FastPaths(self._run)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if kwargs or len(args) != 1 or not self._settings.hold_for(module):
            return None
        return self._fast(module, args)

    def _run(self, module: nn.Module, operands: tuple[Tensor], _: object) -> Tensor | None:
        if not takes(self._device, x := operands[0]):
            return None
        key = autocast_dtype(self._device), x.dtype
        dtype = self._dtypes.of(key, lambda: own_forward(module)(module, x.new_ones(1)))
        with compat.DisableAutocast():
            return in_dtype(dtype, self._activation.alone, x)


def recognise(module: nn.Module, trace: Trace, probe: Probe) -> ActivationSwap | None:
    """One that PyTorch already runs in a single kernel gains nothing."""
    if not is_pointwise(trace) or len(trace.steps) < 2:
        return None
    own, key = with_tensors(module, {}), key_of(module, trace)
    if not (activation := identify(key, own, probe)):
        return None
    confirm = partial(probe.confirm, ACTIVATION, activation.alone, own, sample_calls(probe, 1))
    probe.once((ACTIVATION, key), confirm)
    make = partial(ActivationSwap, activation, trace.settings, probe.device)
    return probe.once((ActivationSwap, key, trace.settings), make)


def is_pointwise(trace: Trace) -> bool:
    """As far as its inputs show."""
    return trace.is_leaf and not (trace.tensors or trace.reads_its_mode)


def key_of(module: nn.Module, trace: Trace) -> object:
    """Its steps, as a setting that is a `partial` would be equal only to itself."""
    return original_class(module), str(trace.graph)


def identify(key: object, own: Unary, probe: Probe) -> Activation | None:
    def find() -> Activation | None:
        matches = (x for x in GATES if resembles(x.by_torch, own, sample_calls(probe, 1)))
        return next(matches, None)

    return probe.once(key, find)


def confirm_gate(key: object, activation: Activation, own: Unary, probe: Probe) -> None:
    def gated(a: Tensor, b: Tensor) -> Tensor:
        return own(a) * b

    confirm = partial(probe.confirm, GATED_MLP, activation.as_gate, gated, sample_calls(probe, 2))
    probe.once((GATED_MLP, key), confirm)


def sample_calls(probe: Probe, arguments: int) -> Iterator[list[Tensor]]:
    for scale in SCALES:
        yield [2 * scale * probe.randn(4, 64), *(probe.randn(4, 64) for _ in range(1, arguments))]
