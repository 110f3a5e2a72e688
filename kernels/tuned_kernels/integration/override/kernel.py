"""The kernel that we register for one of PyTorch's ops: it runs ours, or else PyTorch's own."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.override.cost_model import LEAST_BYTES, SMALL
from tuned_kernels.integration.override.decisions import Decider, leading_shape
from tuned_kernels.integration.override.meter import Cost, Meter
from tuned_kernels.integration.override.routes import Route
from tuned_kernels.runtime import observing, public
from tuned_kernels.runtime.vendor import delegating

_Key = compat.DispatchKey
_BY_OUT = _Key.CompositeExplicitAutogradNonFunctional
# Of the ops that we route, PyTorch lets Python pass a number for a tensor only to these.
_TAKING_NUMBERS = ("add", "sub", "mul", "div")
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def find_overload(route: Route, key: str) -> Any:
    """None if PyTorch lacks the op, or makes it of others, which we see in its place."""
    name, _, kind = route.overload.partition(".")
    overload = getattr(getattr(torch.ops.aten, name, None), kind or "default", None)
    keys = key, "CompositeExplicitAutograd", _BY_OUT.name
    has_kernel = compat.has_kernel_for_key
    return overload if overload and any(has_kernel(overload.name(), k) for k in keys) else None


class Report(Protocol):
    """Where calls are counted."""

    calls: Counter[str]

    def note(self, op: str, reason: str | None) -> None: ...

    def note_removed(self, op: str) -> None: ...

    def disable(self) -> None: ...


class Override:
    """It is registered until `remove`. Each of `reports` is told of every call.

    With no `meter` it takes every call that it can, however slow that is.
    """

    def __init__(self, route: Route, overload: Any, key: str, meter: Meter | None) -> None:
        self.reports: tuple[Report, ...] = ()
        self.decider = Decider(route, overload, self._pytorchs, meter)
        self.name, self._overload, self._key = route.name, overload, key
        self._meter, self._small = meter, Cost(route.name)
        self._is_removed = False
        self._saved = torch.library.get_kernel(overload, key)
        # No key lies below a device's, so each call need not pay to be told its own set.
        self._keyset = compat.DispatchKeySet(getattr(_Key, key))
        self._tensor_places = [
            place
            for place, argument in enumerate(compat.schema_of(overload).arguments)
            if str(argument.type) == "Tensor"
        ]
        self._takes_numbers = route.name in _TAKING_NUMBERS and (
            compat.has_kernel_for_key(overload.name(), _BY_OUT.name)
        )
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(overload, self.kernel, key, allow_override=True)

    def remove(self) -> object:
        """Gives the kernel, which must be kept for as long as a call of it is under way."""
        kernel = torch.library.get_kernel(self._overload, self._key)
        compat.destroy_library(self._library)
        self._is_removed = True
        return kernel

    @public.never_compiled
    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        if delegating.is_under_way:
            return self._pytorchs(args, kwargs)
        if meter := None if observing.observers else self._meter:
            meter.arrive(args)
            if self._is_removed:
                return self._pytorchs(args, kwargs)
        if (fast_paths := self.decider.fast_paths) and not observing.observers:
            for fast_path, cost in fast_paths.get(leading_shape(args), ()):
                if (result := fast_path(args, kwargs)) is not None:
                    for report in self.reports:
                        report.calls[self.name] += 1
                    if meter:
                        meter.note(cost)
                    return result
        if not meter or _has_large(args):
            reason, result, cost = self.decider.attempt(args, kwargs)
        else:
            reason, cost = SMALL, self._small
        for report in self.reports:
            report.note(self.name, reason)
        if meter:
            meter.note(cost)
        return result if reason is None else self._pytorchs(args, kwargs)

    def _pytorchs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for place in self._tensor_places:
            if place < len(args) and not isinstance(args[place], Tensor):
                return self._with_numbers(args, kwargs)
        return self._saved.call_boxed(self._keyset, *args, **kwargs)

    def _with_numbers(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The saved kernel takes no Python number for a tensor, as the 2 of `x * 2` arrives."""
        if self._takes_numbers:
            try:  # This kernel calls the op's `out=` form, which we leave alone.
                return compat.call_at_key_of(self._overload)(_BY_OUT, *args, **kwargs)
            except ValueError:  # It takes no integer beyond int64, which Python's operators do.
                pass
        places = [place for place in self._tensor_places if place < len(args)]
        # A tensor promotes otherwise than a number, so it gets the dtype that the op computes in.
        is_promoted = len(places) > 1 and self.name != "copy_"
        dtype = torch.result_type(args[places[-2]], args[places[-1]]) if is_promoted else None
        boxed = [
            _boxed(each, dtype) if place in places and not isinstance(each, Tensor) else each
            for place, each in enumerate(args)
        ]
        return self._saved.call_boxed(self._keyset, *boxed, **kwargs)


def _boxed(number: Any, dtype: torch.dtype | None) -> Tensor:
    widest = torch.uint64 if type(number) is int and number >= 2**63 else _WIDEST[type(number)]
    exact = torch.tensor(number, dtype=widest, device="cpu")
    # A plain cast would come back to us, as a `copy_` that the program did not make.
    with delegating.to_pytorch():
        return exact.to(dtype or widest)


def _has_large(args: Any) -> bool:
    for each in args:
        if isinstance(each, Tensor):
            if each.nbytes >= LEAST_BYTES:
                return True
        elif type(each) is list and _has_large(each):
            return True
    return False
