"""The kernel that we register for one of PyTorch's ops: it runs ours, or else PyTorch's own."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tuned_kernels.integration.routes import Route, Unsupported, Use
from tuned_kernels.integration.verdicts import LEAST_BYTES, SMALL, verdict_on
from tuned_kernels.runtime import public
from tuned_kernels.runtime.errors import CompileError, IndexOutOfRange, KernelFault, SetupError
from tuned_kernels.runtime.op import MAX_SHAPES
from tuned_kernels.runtime.operands import WIDEST_ACCESS
from tuned_kernels.runtime.tracing import first_call, is_tracing
from tuned_kernels.runtime.vendor import delegating

if TYPE_CHECKING:
    from tuned_kernels.integration.routing import Routing

_Key = torch._C.DispatchKey
_BY_OUT = _Key.CompositeExplicitAutogradNonFunctional
# Of the ops that we route, PyTorch lets Python pass a number for a tensor only to these.
_TAKING_NUMBERS = ("add", "sub", "mul", "div")
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# What our ops raise for a call that they do not take, before they have written anything.
_REFUSALS = (Unsupported, RuntimeError, TypeError, ValueError, IndexError, OverflowError)
_FAULTS = (IndexOutOfRange, KernelFault, CompileError, SetupError, torch.OutOfMemoryError)
_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled
_autocasts = torch._C._is_any_autocast_enabled
# Any reason to decline a call, and whether we support it.
_Ruling = tuple[str | None, bool]


def find_overload(route: Route, key: str) -> Any:
    """None if PyTorch lacks the op, or makes it of others, which we see in its place."""
    name, _, kind = route.overload.partition(".")
    overload = getattr(getattr(torch.ops.aten, name, None), kind or "default", None)
    keys = key, "CompositeExplicitAutograd", _BY_OUT.name
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return overload if overload and any(has_kernel(overload.name(), k) for k in keys) else None


class Detour:
    """It is registered until `remove`. Each of `reports` is told of every call."""

    def __init__(self, route: Route, overload: Any, key: str) -> None:
        self.reports: tuple[Routing, ...] = ()
        self._route, self._overload, self._takes_all = route, overload, key == "CPU"
        self._reasons: dict[Hashable, _Ruling] = {}
        self._saved = torch.library.get_kernel(overload, key)
        self._tensor_places = [
            place
            for place, argument in enumerate(overload._schema.arguments)
            if str(argument.type) == "Tensor"
        ]
        self._takes_numbers = route.name in _TAKING_NUMBERS and (
            torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), _BY_OUT.name)
        )
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(overload, self.kernel, key, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        self._library._destroy()

    def forget(self) -> None:
        self._reasons.clear()

    @public.never_compiled
    def kernel(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not delegating.is_under_way:
            if self._takes_all or public.observers or _has_large(args):
                reason, result = self._try_ours(args, kwargs)
            else:
                reason = SMALL
            for report in self.reports:
                report.note(self._route.name, reason)
            if reason is None:
                return result
        for place in self._tensor_places:
            if place < len(args) and not isinstance(args[place], Tensor):
                return self._with_numbers(keyset, args, kwargs)
        return self._saved.call_boxed(keyset, *args, **kwargs)

    def _with_numbers(self, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The saved kernel takes no Python number for a tensor, as the 2 of `x * 2` arrives."""
        if self._takes_numbers:
            try:  # This kernel calls the op's `out=` form, which we leave alone.
                return self._overload._op_dk(_BY_OUT, *args, **kwargs)
            except ValueError:  # It takes no integer beyond int64, which Python's operators do.
                pass
        places = [place for place in self._tensor_places if place < len(args)]
        # A tensor promotes otherwise than a number, so it gets the dtype that the op computes in.
        is_promoted = len(places) > 1 and self._route.name != "copy_"
        dtype = torch.result_type(args[places[-2]], args[places[-1]]) if is_promoted else None
        boxed = [
            _boxed(each, dtype) if place in places and not isinstance(each, Tensor) else each
            for place, each in enumerate(args)
        ]
        return self._saved.call_boxed(keyset, *boxed, **kwargs)

    def _try_ours(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str | None, Any]:
        """The reason for declining, or else the result."""
        key = _likeness((*args, *kwargs.items()) if kwargs else args)
        known = self._reasons.get(key)
        if known and known[0] and not public.observers:
            return known[0], None
        if not (_grad_enabled() or _autocasts()):
            return self._run(key, known, args, kwargs)
        # Autograd and autocast lie above us in the dispatcher, and have done their part.
        was_recording = _grad_enabled()
        _set_grad_enabled(False)
        try:
            with torch._C._DisableAutocast():
                return self._run(key, known, args, kwargs)
        finally:
            _set_grad_enabled(was_recording)

    def _run(
        self, key: Hashable, known: _Ruling | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str | None, Any]:
        try:
            use = self._route.translate(*args, **kwargs)
            reason, is_supported = known or self._judge(key, use)
            function = public.OPERATIONS[use.operation]
            if reason is None:
                result = function(*use.args, **use.kwargs)
                return None, use.finish(result) if use.finish else result
            if is_supported:  # The tuner may find that we are faster after all.
                public.announce(use.operation, function, tuple(use.args), use.kwargs)
            return reason, None
        except _FAULTS:
            raise
        except _REFUSALS as error:
            return _reason(error), None

    def _judge(self, key: Hashable, use: Use) -> _Ruling:
        if len(self._reasons) >= MAX_SHAPES:
            self.forget()
        try:
            call = first_call(public.OPERATIONS[use.operation], *use.args, **use.kwargs)
            if call is None:
                raise Unsupported("it needs no kernel")
            call.problem  # noqa: B018 (It raises if the call is not one that we take.)
            verdict = None if self._takes_all else verdict_on(call).reason, True
        except _FAULTS[1:]:
            raise
        except _REFUSALS as error:
            verdict = _reason(error), False
        # The key does not show a tangent or a tracer, for which a call may have been refused.
        if verdict[1] or not (forward_ad._current_level >= 0 or is_tracing()):
            self._reasons[key] = verdict
        return verdict


def _boxed(number: Any, dtype: torch.dtype | None) -> Tensor:
    widest = torch.uint64 if type(number) is int and number >= 2**63 else _WIDEST[type(number)]
    exact = torch.tensor(number, dtype=widest, device="cpu")
    # A plain cast would come back to us, as a `copy_` that the program did not make.
    was_delegating, delegating.is_under_way = delegating.is_under_way, True
    try:
        return exact.to(dtype or widest)
    finally:
        delegating.is_under_way = was_delegating


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it is not supported: {error}"


def _likeness(values: Any) -> Hashable:
    """What calls share if one ruling does for both. A float's value does not count.

    `recording.outline` also takes sparse tensors and slices, and costs each call 1 to 2 µs more.
    """
    parts: list[Any] = []
    for each in values:
        kind = type(each)
        if kind is int or kind is bool or kind is str or kind is torch.dtype:
            parts.append(each)
        elif kind is list or kind is tuple:
            parts.append(_likeness(each))
        elif each is not None and kind is not float and isinstance(each, Tensor):
            phase = each.data_ptr() % WIDEST_ACCESS
            parts += each.shape, each.stride(), each.dtype, each.get_device(), phase
        else:
            parts.append(kind)
    return tuple(parts)


def _has_large(args: Any) -> bool:
    for each in args:
        if isinstance(each, Tensor):
            if each.nbytes >= LEAST_BYTES:
                return True
        elif type(each) is list and _has_large(each):
            return True
    return False
