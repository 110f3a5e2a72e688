"""Installing a swap on one module, by giving the module a subclass of its own class."""

from __future__ import annotations

import copy
import copyreg
import inspect
from functools import cache, wraps
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules.lazy import LazyModuleMixin

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.patching.functions import copied
from tuned_kernels.integration.patching.swaps import (
    ORIGINAL,
    SUSPENDED,
    SWAP,
    Swap,
    original_class,
    own_forward,
)
from tuned_kernels.integration.patching.trials import Level


def why_not_installable(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "something else has replaced its forward"
    kind: type = getattr(type(module), ORIGINAL, type(module))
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
    vars(module)[SWAP], swap.replaced = swap, own_forward(module)
    if not hasattr(type(module), ORIGINAL):
        module.__class__ = _subclass(type(module))  # type: ignore[arg-type]


def run_up_to(model: nn.Module, level: Level) -> None:
    """Suspends the swaps of higher levels.

    They still run under hooks for saved tensors, as a checkpoint's second run must save what its
    first did, whatever the level has become in between.
    """
    for state in map(vars, model.modules()):
        if SWAP in state and state[SWAP].level > level:
            state[SUSPENDED] = True
        else:
            state.pop(SUSPENDED, None)


def uninstall(module: nn.Module) -> None:
    """A class that has been derived from ours since then stays, and finds no swap."""
    for name in (SWAP, SUSPENDED):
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
    swap: Swap | None = module.__dict__.get(SWAP)
    return swap if swap and swap.replaced is original.forward else None


@cache
def _subclass(original: type[nn.Module]) -> type[nn.Module]:
    swap_to_run, is_traced = _swap_to_run, is_dynamo_compiling
    suspended, saves_through_hooks = SUSPENDED, compat.saved_tensors_hooks

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        may_run = not is_traced() and (suspended not in self.__dict__ or saves_through_hooks())
        if may_run and (swap := swap_to_run(self, original)):
            result = swap(self, *args, **kwargs)
            if result is not None or swap.takes_every_call:
                return result
        return original.forward(self, *args, **kwargs)

    def as_pickled(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Unpatched, so that the file loads where this package is not installed."""
        state = {k: x for k, x in self.__getstate__().items() if k not in (SWAP, SUSPENDED)}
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
    others = {"__annotations__": inspect.get_annotations(original), ORIGINAL: original}
    return type(original.__name__, (original,), {**members, **names, **others})
