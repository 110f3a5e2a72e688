"""Convolutions with one filter for each channel. Ours also adds the bias in the same pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.fast_paths import FastPaths
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    Swap,
    autocast_dtype,
    is_large,
    is_torchs,
    original_class,
    takes,
)
from tuned_kernels.integration.patching.tracing import stand_in
from tuned_kernels.products import conv2d

DEPTHWISE = "depthwise"
_MOST_SMALL_TAPS = 9
_settings_of = attrgetter("stride", "padding", "dilation", "groups", "padding_mode")


class DepthwiseSwap(Swap):
    kinds = (DEPTHWISE,)

    def __init__(self, settings: tuple[Any, ...], device: str) -> None:
        self._settings, self._device, self._fast = settings, device, FastPaths(self._run)

    def __call__(self, layer: nn.Conv2d, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if kwargs or len(args) != 1 or not is_large(self._device, *args):
            return None
        if _settings_of(layer) != self._settings or next(layer.children(), None) is not None:
            return None
        if not is_torchs(compat.convolving_function(layer)):
            return None
        return self._fast(None, (*args, layer.weight, layer.bias))

    def _run(self, _: object, operands: Sequence[Any], __: object) -> Tensor | None:
        x, weight, bias = operands
        if not takes(self._device, *(given := [each for each in operands if each is not None])):
            return None
        if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
            return None
        # cuDNN has kernels of its own for the gradients of small filters, which may be the faster.
        is_recorded = torch.is_grad_enabled() and compat.any_requires_grad(*given)
        if is_recorded and weight.shape[2:].numel() <= _MOST_SMALL_TAPS:
            return None
        dtypes = {each.dtype for each in given}
        is_lowered = autocast_dtype(self._device) and torch.float64 not in dtypes
        if x.ndim != 4 or not x.numel() or not (is_lowered or len(dtypes) == 1):
            return None
        return conv2d(x, weight, bias, *self._settings[:4])


def is_depthwise(module: Any) -> bool:
    if original_class(module) is not nn.Conv2d or module.padding_mode != "zeros":
        return False
    if not is_torchs(nn.Conv2d.forward):
        return False
    is_by_channel = 1 < module.groups == module.in_channels == module.out_channels
    return is_by_channel and module.stride == module.dilation == (1, 1)


def recognise(layer: Any, probe: Probe) -> DepthwiseSwap:
    settings, taps = _settings_of(layer), tuple(layer.kernel_size)
    probe.once((DEPTHWISE, layer.padding, taps), partial(_confirm, layer, probe))
    return probe.once((DepthwiseSwap, settings), partial(DepthwiseSwap, settings, probe.device))


def _confirm(layer: Any, probe: Probe) -> None:
    """In float32, the user's settings might let the layer use TF32."""
    channels, taps = 4, layer.kernel_size

    def own(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        given = {"weight": weight, "bias": bias, "groups": channels}
        return nn.Conv2d.forward(stand_in(layer, given.get), x)

    swapped = partial(conv2d, padding=layer.padding, groups=channels)
    shapes = (2, channels, *(each + 1 for each in taps)), (channels, 1, *taps), (channels,)
    probe.confirm(DEPTHWISE, swapped, own, [[probe.randn(*each).double() for each in shapes]])
