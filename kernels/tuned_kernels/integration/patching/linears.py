"""Linear layers in a half type, alone or with the activation after them.

Under autocast PyTorch rounds each gradient to the half type, and then widens it in another pass.
Here the products and the bias's sum write float32 at once, and one node stands for seven. A model
has many such layers, so each pass of one is a fast path.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels import elementwise
from tuned_kernels.gradients.fast_paths import note_backward_pass
from tuned_kernels.gradients.tensors import as_dtype
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    LEAST_BYTES,
    Swap,
    autocast_dtype,
    is_torchs,
    may_be_bypassed,
    own_forward,
    refuse_second_gradient,
    takes,
)
from tuned_kernels.layout import contiguous
from tuned_kernels.products import linear_act
from tuned_kernels.products.layers import mixed_linear
from tuned_kernels.products.wide_totals import add_product
from tuned_kernels.reduce import sum
from tuned_kernels.rows.backward import activation_backward
from tuned_kernels.runtime.dtypes import HALVES
from tuned_kernels.runtime.public import never_compiled

LINEAR, LINEAR_ACT = "linear", "linear_act"
ACTIVATIONS = {name: getattr(elementwise, name) for name in ("relu", "gelu", "silu")}
# A norm's least input, over the least that a layer's input or result must hold in the half type.
_LESS_THAN_A_NORM = 16
# Our products cost the host less than cuBLAS's, and a GPU a few percent more. Beyond so many
# multiplications, the second outweighs the first.
MOST_OWN_PRODUCTS = 1 << 36


class Linears(Swap):
    """The swap of all of a model's linear layers. It also runs those that an activation follows."""

    kinds = (LINEAR,)

    def __init__(self, device: str) -> None:
        self._device = device
        self._alike: dict[object, _Alike] = {}

    def __call__(self, layer: nn.Linear, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if not (torch.is_autocast_enabled(self._device) and torch.is_grad_enabled()):
            return None
        return None if kwargs or len(args) != 1 else self.run(layer, args[0], None)

    def projected(self, layer: nn.Linear, x: Any) -> Projected | None:
        if (
            type(x) is not Tensor
            or (dtype := autocast_dtype(self._device) or x.dtype) not in HALVES
        ):
            return None
        is_plain = is_linear(layer) and may_be_bypassed(layer)
        return Projected(self, layer, x, dtype) if is_plain else None

    def run(self, layer: nn.Linear, x: Any, activation: str | None) -> Tensor | None:
        """A parameter that is pruned or parametrised is not among the layer's own."""
        try:
            parameters = compat.parameters_of(layer)
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:
            return None
        if type(x) is not Tensor or type(weight) is not nn.Parameter:
            return None
        if not (alike := self._alike.get(key := (weight.shape, bias is None, activation))):
            least = LEAST_BYTES[self._device]
            alike = self._alike[key] = _Alike(weight.shape, activation, self._device, least)
        return alike.run(x, weight, bias)


class Projected:
    """A linear layer's call that has not run. `dtype` is that of its result."""

    __slots__ = ("_layer", "_linears", "dtype", "x")

    def __init__(self, linears: Linears, layer: nn.Linear, x: Tensor, dtype: torch.dtype) -> None:
        self._linears, self._layer, self.x, self.dtype = linears, layer, x, dtype

    def value(self, activation: str | None = None) -> Tensor:
        if activation in ACTIVATIONS:
            fused = self._linears.run(self._layer, self.x, activation)
            if fused is not None:
                return fused
        result = self._layer(self.x)
        return getattr(F, activation)(result) if activation else result


def is_linear(module: object) -> bool:
    """Whether it runs PyTorch's own code, on the parameters as they are stored."""
    if not (isinstance(module, nn.Linear) and is_torchs(own_forward(module))):
        return False
    kind: type = type(module)
    return own_forward(module) is nn.Linear.forward and _reads_parameters(kind)


@cache
def _reads_parameters(kind: type) -> bool:
    return not (hasattr(kind, "weight") or hasattr(kind, "bias"))


class _Alike:
    """The layers that have one shape and one activation."""

    def __init__(
        self, shape: Sequence[int], activation: str | None, device: str, least_bytes: int
    ) -> None:
        self._activation, self._device, self._takes_any = activation, device, not least_bytes
        least_rows = least_bytes // (2 * _LESS_THAN_A_NORM * max((*shape, 1)))
        self._least_input = max(least_rows * shape[-1], 1) if len(shape) == 2 else float("inf")
        self._unrecorded, self._forward = FastPaths(self._activated), FastPaths(self._kept)
        self.backward = FastPaths(self._gradients)

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if x.numel() < self._least_input:
            return None
        if not (torch.is_grad_enabled() and compat.any_requires_grad(x, weight, bias)):
            return self._unrecorded(None, (x, weight, bias)) if self._activation else None
        compat.set_grad_enabled(False)
        try:
            made = self._forward(None, (x, weight, bias))
        finally:
            compat.set_grad_enabled(True)
        return None if made is None else _recorded(x, weight, bias, made, self)

    def _lowered(self, x: Tensor, weight: Tensor, bias: Any) -> tuple[Tensor, Tensor] | None:
        """None unless the layer's result is in a half type."""
        given = (x, weight) if bias is None else (x, weight, bias)
        if not takes(self._device, *given) or x.ndim < 2 or x.shape[-1] != weight.shape[1]:
            return None
        if not len(weight) or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        dtype = (lower := autocast_dtype(self._device)) or x.dtype
        allowed = (dtype, torch.float32) if lower else (dtype,)
        if dtype not in HALVES or any(each.dtype not in allowed for each in given):
            return None
        # Each call makes a copy of the weight, where autocast would keep one for them all.
        is_few = x.numel() < x.shape[-1] * min(weight.shape)
        if is_few and weight.dtype is not dtype and not self._takes_any:
            return None
        with compat.DisableAutocast():
            return contiguous(as_dtype(x, dtype)), as_dtype(weight, dtype)

    def _activated(self, _: object, operands: Sequence[Any], __: object) -> Tensor | None:
        if not (_has_fast_products(operands[0].device) and (halves := self._lowered(*operands))):
            return None
        (x, weight), bias = halves, operands[2]
        with compat.DisableAutocast():
            bias = None if bias is None else as_dtype(bias, x.dtype)
            return linear_act(x, weight, bias, self._activation)

    def _kept(self, _: object, operands: Sequence[Any], __: object) -> tuple[Tensor, ...] | None:
        """The lowered input and weight, what any activation's gradient needs, and the result."""
        if not (halves := self._lowered(*operands)):
            return None
        (x, weight), bias = halves, operands[2]
        with compat.DisableAutocast():
            if _is_ours(x, len(weight)):
                result = mixed_linear(x, weight, bias)
            else:
                bias = None if bias is None else as_dtype(bias, x.dtype)
                result = F.linear(x, weight, bias).detach()  # Autograd refuses a write to a view.
            if not self._activation:
                return x, weight, result
            activated = ACTIVATIONS[self._activation](result)
        return x, weight, activated if self._activation == "relu" else result, activated

    def _gradients(
        self, _: object, operands: Sequence[Any], dtypes: Sequence[Any]
    ) -> tuple[Tensor, ...]:
        """Those of the input, the weight and the bias that have `dtypes`."""
        (grad, x, weight, kept), found, of_bias = operands, [], None
        note_backward_pass()
        with compat.DisableAutocast():
            if self._activation:
                grad, of_bias = activation_backward(grad, kept, self._activation)
            grad = contiguous(grad)
            if dtypes[0]:
                found.append(_product(grad, weight, dtypes[0]))
            if dtypes[1]:
                found.append(_product(grad.flatten(0, -2).t(), x.flatten(0, -2), dtypes[1]))
            if dtypes[2] and of_bias is not None:
                found.append(as_dtype(of_bias, dtypes[2]))
            elif dtypes[2]:
                found.append(sum(grad.flatten(0, -2), 0, dtype=dtypes[2]))
        return tuple(found)


class _Recorded(torch.autograd.Function):
    """Its forward pass has run, and `made` those tensors."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Any, made: Sequence[Tensor], alike: _Alike
    ) -> Tensor:
        wants_x, wants_weight, wants_bias, _, _ = context.needs_input_grad
        context.alike = alike
        context.dtypes = (
            wants_x and x.dtype,
            wants_weight and weight.dtype,
            wants_bias and bias.dtype,
        )
        context.save_for_backward(
            made[0] if wants_weight else None,
            made[1] if wants_x else None,
            made[2] if len(made) > 3 else None,
        )
        return made[-1]

    @staticmethod
    @never_compiled
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_gradient(LINEAR, LINEAR_ACT)
        dtypes = context.dtypes
        found = context.alike.backward(None, (grad, *context.saved_tensors), dtypes)
        if len(found) < len(dtypes):
            each = iter(found)
            found = [next(each) if dtype else None for dtype in dtypes]
        return *found, None, None


# The Python above this only serves `torch.func`, for which every swap steps aside.
_recorded: Callable[..., Tensor] = super(torch.autograd.Function, _Recorded).apply


@cache
def _has_fast_products(device: torch.device) -> bool:
    """Only on Hopper are ours about level with cuBLAS's."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9


def _is_ours(a: Tensor, columns: int) -> bool:
    return a.numel() * columns <= MOST_OWN_PRODUCTS and _has_fast_products(a.device)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_ours(a, b.shape[1]):
        return mixed_linear(a, b.t(), None, dtype)
    if dtype is a.dtype:
        return torch.matmul(a, b)
    return add_product(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])


def of_model(probe: Probe) -> Linears:
    return probe.once(Linears, partial(Linears, probe.device))


def recognise(layer: nn.Linear, probe: Probe) -> Linears | None:
    """Autocast does not cast the weights of a layer that is in a half type already."""
    if getattr(compat.parameters_of(layer).get("weight"), "dtype", None) is not torch.float32:
        return None
    probe.once(LINEAR, partial(confirm, probe, None, Tensor.clone))
    return of_model(probe)


def confirm(probe: Probe, name: str | None, activation: Callable[[Tensor], Tensor]) -> None:
    """Holds ours, on float32 operands that hold half values, to the layer's own steps."""

    def own(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return activation(F.linear(x, weight, bias))

    def swapped(*halves: Tensor) -> Tensor | None:
        x, weight, bias = (each.float() for each in halves)
        alike = _Alike(weight.shape, name, x.device.type, least_bytes=0)
        with torch.autocast(x.device.type, torch.bfloat16):
            if (result := alike.run(x, weight, bias)) is None:
                with torch.enable_grad():  # With no gradient to record, it may step aside.
                    return alike.run(x.requires_grad_(), weight, bias)
            return result

    call = [probe.randn(*shape).bfloat16() for shape in ((2, 8, 16), (24, 16), (24,))]
    probe.confirm(LINEAR_ACT if name else LINEAR, swapped, own, [call])
