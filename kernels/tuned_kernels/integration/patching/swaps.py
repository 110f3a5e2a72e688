"""Installing a swap on one module, and what every swap asks before it takes a call."""

from __future__ import annotations

import copy
import copyreg
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.lazy import LazyModuleMixin

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.functions import copied
from tuned_kernels.integration.patching.trials import Level
from tuned_kernels.runtime.dtypes import FLOATS

_SWAP, _ORIGINAL = "_tuned_kernels_swap", "_tuned_kernels_original"
_RESTS = "_tuned_kernels_rests"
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


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(_ORIGINAL, type(module))


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that a swap replaces."""
    return getattr(type(module), _ORIGINAL, type(module)).forward


@cache
def is_torchs(method: object) -> bool:
    """Unlike a method that a program has put in the place of one of PyTorch's."""
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("torch.nn.")


def swap_in_reach(module: Any) -> Swap | None:
    """Its swap, if a call of the module would do nothing but run that."""
    if original := vars(type(module)).get(_ORIGINAL):
        swap: Swap | None = module.__dict__.get(_SWAP)
        if swap and swap.replaced is original.forward and may_be_bypassed(module):
            return None if _RESTS in module.__dict__ and not compat.saved_tensors_hooks() else swap
    return None


def may_be_bypassed(module: nn.Module) -> bool:
    """Whether a call of it would do nothing but run its class's `forward`."""
    is_plain = type(module).__call__ is _CALL and "forward" not in module.__dict__
    return is_plain and not compat.has_hooks(module)


def why_not_installable(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "something else has replaced its forward"
    kind: type = getattr(type(module), _ORIGINAL, type(module))
    copiers = "__deepcopy__", "__reduce__", "__reduce_ex__"
    if any(getattr(kind, x, None) is not getattr(object, x, None) for x in copiers):
        return "it has its own way to be copied"
    if any(type(each) is not nn.Parameter for each in module.parameters(recurse=False)):
        return "its parameters are sharded or quantised"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy, and has not yet run"
    if not isinstance(inspect.getattr_static(kind, "forward"), FunctionType):
        return "its forward is not a plain method"
    try:
        _subclass(kind)
    except Exception:
        return "its class refuses a subclass"
    return None


def install(module: nn.Module, swap: Swap) -> None:
    """By a subclass, as `forward` in the instance would stay bound to it in every shallow copy."""
    vars(module)[_SWAP], swap.replaced = swap, own_forward(module)
    if not hasattr(type(module), _ORIGINAL):
        module.__class__ = _subclass(type(module))  # type: ignore[arg-type]


def run_up_to(model: nn.Module, level: Level) -> None:
    """Rests the swaps of higher levels.

    They still run under hooks for saved tensors, as a checkpoint's second run must save what its
    first did, whatever the level has become in between.
    """
    for state in map(vars, model.modules()):
        if _SWAP in state and state[_SWAP].level > level:
            state[_RESTS] = True
        else:
            state.pop(_RESTS, None)


def uninstall(module: nn.Module) -> None:
    """A class that has been derived from ours since then stays, and finds no swap."""
    for name in (_SWAP, _RESTS):
        vars(module).pop(name, None)
    if (original := original_class(module)) is not type(module):
        module.__class__ = original


def _swap_to_run(module: nn.Module, original: type[nn.Module]) -> Swap | None:
    """None if its class has been given another `forward`, or under a tracer.

    A compiler fuses the model's own code, and `torch.func` cannot transform our ops.
    """
    if (
        is_compiling()
        or compat.get_eval_frame_callback()
        or compat.are_transforms_active()
        or compat.is_jit_tracing()
        or compat.forward_ad_level() >= 0
    ):
        return None
    swap: Swap | None = module.__dict__.get(_SWAP)
    return swap if swap and swap.replaced is original.forward else None


@cache
def _subclass(original: type[nn.Module]) -> type[nn.Module]:
    swap_to_run, is_traced = _swap_to_run, is_dynamo_compiling
    rests, saves_through_hooks = _RESTS, compat.saved_tensors_hooks

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        may_run = not is_traced() and (rests not in self.__dict__ or saves_through_hooks())
        if may_run and (swap := swap_to_run(self, original)):
            result = swap(self, *args, **kwargs)
            if result is not None or swap.takes_every_call:
                return result
        return original.forward(self, *args, **kwargs)

    def as_pickled(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Unpatched, so that the file loads where this package is not installed."""
        state = {k: x for k, x in self.__getstate__().items() if k not in (_SWAP, _RESTS)}
        return vars(copyreg)["_reconstructor"], (original, object, None), state

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """A parametrised subclass inherits this, and its own `__getstate__` only raises."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(original.__getstate__(self), memo))
        return twin

    # torch.compile keeps a few graphs for each code object, and all layers would share these.
    code = forward.__code__.replace(co_name="forward")
    # TorchScript reads the wrapped source with the wrapper's globals, so `forward` uses none.
    wrapper = wraps(original.forward)(
        copied(forward, code=code, globals=original.forward.__globals__)
    )
    members = {"forward": wrapper, "__reduce_ex__": as_pickled, "__deepcopy__": deep_copy}
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    others = {"__annotations__": inspect.get_annotations(original), _ORIGINAL: original}
    return type(original.__name__, (original,), {**members, **names, **others})
