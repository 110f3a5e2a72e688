"""Linear layers in a half type, alone or with the activation after them.

Under autocast PyTorch rounds each gradient to the half type, and then widens it in another pass.
Here the products and the bias's sum write float32 at once, and one node stands for seven.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels import elementwise
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    LEAST_BYTES,
    Swap,
    autocast_dtype,
    may_be_bypassed,
    own_forward,
    refuse_second_gradient,
    takes,
)
from tuned_kernels.products import linear_act
from tuned_kernels.products.wide_totals import add_product
from tuned_kernels.reduce import sum
from tuned_kernels.rows.backward import HALVES, activation_backward
from tuned_kernels.runtime.public import never_compiled

LINEAR, LINEAR_ACT = "linear", "linear_act"
ACTIVATIONS = {name: getattr(elementwise, name) for name in ("relu", "gelu", "silu")}
# A norm's least input, over the least that a layer's input or result must hold in the half type.
_LESS_THAN_A_NORM = 16
_Operands = tuple[Tensor, Tensor, Tensor | None, torch.dtype]
# Each lives as long as a backward pass needs it, and has a weak reference to its `source`.
_lowered_inputs: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class LinearSwap(Swap):
    kinds = (LINEAR,)

    def __init__(self, device: str) -> None:
        self._device = device

    def __call__(self, layer: nn.Linear, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if not (torch.is_autocast_enabled(self._device) and torch.is_grad_enabled()):
            return None
        if kwargs or len(args) != 1 or not (operands := _taken(layer, args[0], self._device)):
            return None
        return _recorded(*operands, None) if compat.any_requires_grad(*operands) else None


class Projected:
    """A linear layer's call that has not run. `dtype` is that of its result."""

    def __init__(self, layer: nn.Linear, operands: _Operands) -> None:
        self._layer, self._operands = layer, operands
        self.x, self.dtype = operands[0], operands[3]

    def value(self, activation: str | None = None) -> Tensor:
        if activation in ACTIVATIONS:
            return _activated(*self._operands, activation)
        result = self._layer(self.x)
        return getattr(F, activation)(result) if activation else result


def is_linear(module: object) -> bool:
    """A parametrisation is a child, and may have state that each read of the weight updates."""
    if not isinstance(module, nn.Linear) or own_forward(module) is not nn.Linear.forward:
        return False
    return next(module.children(), None) is None


def projected(layer: nn.Linear, x: Any, device: str) -> Projected | None:
    if type(x) is not Tensor or not (x.dtype in HALVES or torch.is_autocast_enabled(device)):
        return None
    operands = is_linear(layer) and _taken(layer, x, device)
    return Projected(layer, operands) if operands and may_be_bypassed(layer) else None


def _taken(layer: nn.Linear, x: Any, device: str) -> _Operands | None:
    """Each call saves a copy of the weight, which should be no larger than its input or result."""
    parameters = compat.parameters_of(layer)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if type(weight) is not nn.Parameter or "bias" not in parameters:
        return None
    if type(x) is not Tensor or x.is_nested:
        return None
    shape, widths = x.shape, weight.shape
    if len(shape) < 2 or widths[1:] != shape[-1:] or not weight.numel():
        return None
    rows, least = x.numel() // shape[-1], LEAST_BYTES[device]
    if not rows or 2 * rows * max(widths) * _LESS_THAN_A_NORM < least:
        return None
    given = (x, weight) if bias is None else (x, weight, bias)
    if not takes(device, *given) or (bias is not None and bias.shape != widths[:1]):
        return None
    dtypes = {each.dtype for each in given}
    if (lower := autocast_dtype(device)) and torch.float64 not in dtypes:
        if least and weight.dtype is not lower and rows < min(widths):
            return None
        dtypes = {lower}
    return (x, weight, bias, dtype) if (dtype := dtypes.pop()) in HALVES and not dtypes else None


def _activated(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, activation: str
) -> Tensor:
    if torch.is_grad_enabled() and compat.any_requires_grad(x, weight, bias):
        return _recorded(x, weight, bias, dtype, activation)
    with compat.DisableAutocast():
        bias = bias if bias is None else bias.to(dtype)
        return linear_act(x.to(dtype), weight.to(dtype), bias, activation).contiguous()


def _lowered(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Layers that read one tensor, as those of attention do, share one copy of it.

    A leaf may be written through `data`, unseen. A selective checkpoint must see each step twice.
    """
    if x.dtype is dtype or x.is_leaf or compat.len_dispatch_stack():
        return x.to(dtype)
    stream = compat.current_raw_stream(x.get_device()) if x.is_cuda else None
    key = id(x), compat.version_of(x), dtype, stream
    lowered = _lowered_inputs.get(key)
    if lowered is None or lowered.source() is not x:
        lowered = _lowered_inputs[key] = x.to(dtype, memory_format=torch.contiguous_format)
        lowered.source = weakref.ref(x)  # type: ignore[attr-defined]
    return lowered


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return add_product(a, b) if dtype is torch.float32 else torch.mm(a, b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: str | None,
    ) -> Tensor:
        context.form = x.shape, x.dtype, weight.dtype, activation
        wants_x, wants_weight = context.needs_input_grad[:2]
        with compat.DisableAutocast():
            x, weight = _lowered(x, dtype), weight.to(dtype)
            result, kept = F.linear(x, weight, bias if bias is None else bias.to(dtype)), None
            if activation:
                kept, result = result, ACTIVATIONS[activation](result)
            else:
                result = result.detach()  # Autograd lets no one write to a view.
        kept = result if activation == "relu" else kept
        context.save_for_backward(x if wants_weight else None, weight if wants_x else None, kept)
        return result

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradient(LINEAR, LINEAR_ACT)
        (x, weight, kept), of_x, of_weight, of_bias = context.saved_tensors, None, None, None
        shape, x_dtype, weight_dtype, activation = context.form
        with compat.DisableAutocast():
            if activation:
                grad, of_bias = activation_backward(grad, kept, activation)
            grad = grad.contiguous().view(-1, grad.shape[-1])
            if weight is not None:
                of_x = _product(grad, weight, x_dtype).view(shape)
            if x is not None:
                of_weight = _product(grad.t(), x.reshape(-1, shape[-1]), weight_dtype)
            if not context.needs_input_grad[2]:
                of_bias = None
            elif of_bias is None:
                of_bias = sum(grad, 0, dtype=weight_dtype)
        return of_x, of_weight, of_bias, None, None


# The Python above this only serves `torch.func`, for which every swap steps aside.
_recorded: Callable[..., Tensor] = super(torch.autograd.Function, _Linear).apply


def recognise(layer: nn.Linear, probe: Probe) -> LinearSwap | None:
    """Autocast does not cast the weights of a layer that is in a half type already."""
    if layer.weight.dtype is not torch.float32:
        return None
    probe.once(LINEAR, partial(confirm, probe, None, Tensor.clone))
    return LinearSwap(probe.device)


def confirm(probe: Probe, name: str | None, activation: Callable[[Tensor], Tensor]) -> None:
    """Holds ours, on float32 operands that hold half values, to the layer's own steps."""

    def own(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return activation(F.linear(x, weight, bias))

    def swapped(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        operands = x.float(), weight.float(), bias.float(), x.dtype
        return _activated(*operands, name) if name else _recorded(*operands, None)

    call = [probe.randn(*shape).bfloat16() for shape in ((2, 4, 16), (24, 16), (24,))]
    probe.confirm(LINEAR_ACT if name else LINEAR, swapped, own, [call])
