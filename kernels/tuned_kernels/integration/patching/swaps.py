"""A swap, and what every swap asks about a module and a call before it takes that call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.trials import Level
from tuned_kernels.runtime.dtypes import FLOATS

# Attributes of a patched module. `ORIGINAL` is on its subclass, and holds the class that it had.
SWAP, ORIGINAL = "_tuned_kernels_swap", "_tuned_kernels_original"
SUSPENDED = "_tuned_kernels_suspended"
_PLAIN = Tensor, nn.Parameter
# Where PyTorch has one kernel for a layer, ours costs the host more. It is taken only for inputs so
# large that the GPU saves about as much. The emulator is for tests, and takes them all.
LEAST_BYTES = {"cuda": 32 << 20, "cpu": 0}
_LESS_WITHOUT_GRADIENTS = 8
_CALL = nn.Module.__call__  # `torch.fx` replaces it while it traces.


class LeftAlone(Exception):
    """A layer looks like one of that `kind`, and cannot be swapped. The message says why."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class Swap(ABC):
    """Runs in the place of a module's `forward`. It holds no module, so several can share it."""

    kinds: tuple[str, ...]
    replaced: Callable[..., Any]
    takes_every_call = False  # Then None is the module's own result.
    level = Level.ALL  # The lowest at which it runs.

    @abstractmethod
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """None leaves the call to the module's own `forward`."""

    def __deepcopy__(self, memo: object) -> Swap:
        return self


def takes(device: str, *tensors: object) -> bool:
    """Sharded and quantised tensors are subclasses. A memory-mapped one may be misaligned."""
    each: Any
    for each in tensors:
        if type(each) not in _PLAIN or each.dtype not in FLOATS or each.is_nested:
            return False
        is_there = each.is_cuda if device == "cuda" else each.is_cpu
        if not is_there or each.layout is not torch.strided or each.data_ptr() % each.itemsize:
            return False
    return True


def is_large(device: str, x: Any) -> bool:
    """With no gradients to record, ours adds far less to the host's time."""
    share = 1 if torch.is_grad_enabled() else _LESS_WITHOUT_GRADIENTS
    return type(x) in _PLAIN and share * x.numel() * x.itemsize >= LEAST_BYTES[device]


def refuse_second_gradient(*kinds: str) -> None:
    """For the backward pass of a swap of those kinds."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "patch: a swapped layer's gradient has no backward, so create_graph=True cannot be "
            f"used. Pass exclude={list(kinds)}."
        )


def autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class ResultDtypes(dict[Hashable, torch.dtype]):
    """Layers differ in how they promote, so the layer's own code is asked, once for each `key`."""

    def of(self, key: Hashable, run_on_ones: Callable[[], Any]) -> torch.dtype:
        if key not in self:
            with torch.no_grad():
                self[key] = compat.tree_leaves(run_on_ones())[0].dtype
        return self[key]


def in_dtype(
    dtype: torch.dtype, function: Callable[..., Any], x: Tensor, *others: Any, **options: Any
) -> Tensor:
    """A result that is wider than `x` is not first rounded to the dtype of `x`."""
    if dtype is x.dtype:
        return function(x, *others, **options)
    return function(x.to(torch.promote_types(x.dtype, dtype)), *others, **options).to(dtype)


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(ORIGINAL, type(module))


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that a swap replaces."""
    return getattr(type(module), ORIGINAL, type(module)).forward


@cache
def is_torchs(method: object) -> bool:
    """Unlike a method that a program has put in the place of one of PyTorch's."""
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("torch.nn.")


def swap_in_reach(module: Any) -> Swap | None:
    """Its swap, if a call of the module would do nothing but run that."""
    if original := vars(type(module)).get(ORIGINAL):
        swap: Swap | None = module.__dict__.get(SWAP)
        if swap and swap.replaced is original.forward and may_be_bypassed(module):
            return (
                None if SUSPENDED in module.__dict__ and not compat.saved_tensors_hooks() else swap
            )
    return None


def may_be_bypassed(module: nn.Module) -> bool:
    """Whether a call of it would do nothing but run its class's `forward`."""
    is_plain = type(module).__call__ is _CALL and "forward" not in module.__dict__
    return is_plain and not compat.has_hooks(module)
