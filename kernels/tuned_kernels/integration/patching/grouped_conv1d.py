"""A large `nn.Conv1d` in groups, as encodes positions in models of speech.

cuDNN runs each group apart. The layer's weight is usually parametrised, and such a layer cannot be
given a swap, so its parent calls this in its place.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    LEAST_BYTES,
    autocast_dtype,
    is_torchs,
    may_be_bypassed,
    takes,
)
from tuned_kernels.layout import contiguous
from tuned_kernels.products import conv1d
from tuned_kernels.runtime.dtypes import HALVES

GROUPED_CONV1D = "grouped_conv1d"
_PRODUCTS_PER_BYTE = 256  # The least work that is taken, against a norm's least input.


def is_grouped(layer: Any) -> bool:
    if type_before_parametrizations(layer) is not nn.Conv1d:
        return False
    if not (is_torchs(type(layer).forward) and is_torchs(compat.convolving_function(layer))):
        return False
    is_plain = layer.padding_mode == "zeros" and layer.stride == layer.dilation == (1,)
    return is_plain and 1 < layer.groups < layer.in_channels


def _convolved(device: str, layer: Any, x: Any) -> Tensor:
    """Each read of a parametrised weight computes it, and may update state."""
    if not (takes(device, x) and x.ndim == 3 and is_grouped(layer) and may_be_bypassed(layer)):
        return layer(x)
    products = x.numel() * layer.out_channels // layer.groups * layer.kernel_size[0]
    lower = autocast_dtype(device)
    if products <= _PRODUCTS_PER_BYTE * LEAST_BYTES[device] or (lower or x.dtype) not in HALVES:
        return layer(x)
    weight, bias = layer.weight, layer.bias
    given = [each for each in (x, weight, bias) if each is not None]
    allowed = (lower, torch.float32) if lower else (x.dtype,)
    if takes(device, *given) and all(each.dtype in allowed for each in given):
        return conv1d(contiguous(x), weight, bias, 1, layer.padding, 1, layer.groups)
    return F.conv1d(x, weight, bias, 1, layer.padding, 1, layer.groups)


def recognise(layer: nn.Module, probe: Probe) -> partial[Tensor] | None:
    """A function of the layer and its input."""
    if not is_grouped(layer):
        return None
    ours, own = (partial(each, padding=2, groups=2) for each in (conv1d, F.conv1d))
    call = [probe.randn(*shape).bfloat16() for shape in ((2, 8, 9), (8, 4, 4), (8,))]
    probe.once(GROUPED_CONV1D, partial(probe.confirm, GROUPED_CONV1D, ours, own, [call]))
    return partial(_convolved, probe.device)
