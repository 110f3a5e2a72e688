"""A language model's last projection, which is fused with the loss that follows it."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.deferred_logits import deferred_linear
from tuned_kernels.integration.patching.probing import Probe
from tuned_kernels.integration.patching.swaps import (
    LEAST_BYTES,
    LeftAlone,
    Swap,
    autocast_dtype,
    is_torchs,
    own_forward,
    takes,
)
from tuned_kernels.integration.patching.tracing import with_tensors

LOSS = "loss"
# With fewer rows than this share of their width, a copy of the weight costs more than the logits.
_LEAST_ROWS = 0.25
# The fused loss makes several calls, and so repays the host only at this multiple of a norm's size.
_LEAST_LOGITS = 2


class HeadSwap(Swap):
    kinds = (LOSS,)

    def __init__(self, device: str) -> None:
        self._device = device

    def __call__(self, head: nn.Linear, /, *args: Any, **kwargs: Any) -> Tensor | None:
        if kwargs or len(args) != 1 or not torch.is_grad_enabled() or compat.has_hooks(head):
            return None
        x, weight, *_ = given = [
            each for each in (*args, head.weight, head.bias) if each is not None
        ]
        if not (takes(self._device, *given) and compat.any_requires_grad(*given)):
            return None
        if x.ndim < 2 or x.shape[-1] != weight.shape[-1] or x.device != weight.device:
            return None
        dtypes, lower = {each.dtype for each in given}, autocast_dtype(self._device)
        if lower and torch.float64 not in dtypes:
            dtypes = {lower}
        rows = x.shape[:-1].numel()
        if len(dtypes) > 1 or rows < max(_LEAST_ROWS * x.shape[-1], 1):
            return None
        (dtype,) = dtypes
        if rows * len(weight) * dtype.itemsize < _LEAST_LOGITS * LEAST_BYTES[self._device]:
            return None
        if compat.saved_tensors_hooks():  # A checkpoint's second run must save what its first did.
            return None
        return deferred_linear(x, weight, head.bias, dtype)


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that the model names, or else its last linear layer, if that widens its rows."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            try:
                head = module.get_output_embeddings()  # type: ignore[operator]
            except (AttributeError, NotImplementedError):
                return None
            return head if isinstance(head, nn.Module) else None
    last = [each for each in model.modules() if isinstance(each, nn.Linear)][-1:]
    return next((each for each in last if each.out_features > each.in_features), None)


def recognise(head: nn.Module, probe: Probe) -> HeadSwap:
    is_plain = own_forward(head) is nn.Linear.forward and is_torchs(nn.Linear.forward)
    if not is_plain or next(head.children(), None) is not None:
        raise LeftAlone(LOSS, "the last projection is wrapped or quantised")
    targets = torch.tensor([3, 0, -100, 39, 7, 7], device="cpu")

    def loss(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets.to(logits.device))

    def own(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return loss(with_tensors(head, {"weight": weight, "bias": bias})(x))

    def swapped(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return loss(deferred_linear(x, weight, bias, x.dtype))

    # In float32, the user's settings might let the products use TF32.
    call = [probe.randn(*shape).double() for shape in ((6, 16), (40, 16), (40,))]
    probe.confirm(LOSS, swapped, own, [call])
    return HeadSwap(probe.device)
