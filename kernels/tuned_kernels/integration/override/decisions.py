"""Deciding, once for all calls that are alike, whether a routed call is ours, and running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch

from tuned_kernels import _torch_compat as compat
from tuned_kernels.integration.override import fast_paths, timing
from tuned_kernels.integration.override.cost_model import NOISE, SLOWER, SMALL, reason_to_decline
from tuned_kernels.integration.override.meter import OVERRIDE_US, Cost, Meter
from tuned_kernels.integration.override.routes import Route
from tuned_kernels.products.problem import Product
from tuned_kernels.runtime import faults, log, observing, registry
from tuned_kernels.runtime.errors import CompileError, IndexOutOfRange, KernelFault, SetupError
from tuned_kernels.runtime.op import MAX_PLANS_PER_SHAPES, MAX_SHAPES
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.introspection import first_call, is_tracing
from tuned_kernels.runtime.route import Unsupported
from tuned_kernels.runtime.vendor import delegating

# What our ops raise for a call that they do not take, before they have written anything.
_REFUSALS = (Unsupported, RuntimeError, TypeError, ValueError, IndexError, OverflowError)
_FAULTS = (IndexOutOfRange, KernelFault, CompileError, SetupError, torch.OutOfMemoryError)
# For one shape. Past so many, some argument changes at each call, and a fast path would not repay.
_MOST_FAST_PATHS = 8
# A model's first step brings a route fewer. Later ones are for shapes that keep changing.
_WARM_UP_DECISIONS = 64
_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, compat.set_grad_enabled


@dataclass(slots=True)
class _Decision:
    applies_to: fast_paths.FastPath
    cost: Cost
    reason: str | None = None  # For declining.
    is_supported: bool = True
    may_learn: bool = False  # Whether the next call that runs is to look for a fast path.


class Decider:
    """Holds the decisions of one route. With no `meter`, it takes every call that it can."""

    def __init__(
        self, route: Route, overload: Any, pytorchs: fast_paths.FastPath, meter: Meter | None
    ) -> None:
        self._route, self._overload, self._pytorchs, self._meter = route, overload, pytorchs, meter
        self.forget()

    def forget(self) -> None:
        # Both are by `leading_shape`. A fast path is tried before `attempt`.
        self._decisions: dict[Any, list[_Decision]] = {}
        self.fast_paths: dict[Any, list[tuple[fast_paths.FastPath, Cost]]] = {}
        self._count = 0

    def attempt(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[str | None, Any, Cost]:
        """The reason for declining, or else the result, and what the call costs."""
        for decision in self._decisions.get(leading_shape(args), ()):
            if decision.applies_to(args, kwargs):
                break
        else:
            decision = self._decide(args, kwargs)
        if decision.reason and not (decision.is_supported and observing.observers):
            return decision.reason, None, decision.cost
        run = partial(_below_autograd, self._carry_out, decision, args, kwargs)
        try:
            if not decision.may_learn or observing.observers or planner.get() or is_tracing():
                return decision.reason, run(), decision.cost
            decision.may_learn = False
            result, fast_path = fast_paths.run_and_learn(run, args, kwargs)
        except _FAULTS:
            raise
        except _REFUSALS as error:
            if faults.is_fault(error):  # It may be an earlier call's, which PyTorch cannot see.
                raise
            return _reason(error), None, Cost(self._route.name)
        if fast_path:
            _file(self.fast_paths, args, (fast_path, decision.cost))
        return None, result, decision.cost

    def _decide(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Decision:
        started = perf_counter()
        decision = _Decision(fast_paths.guard_for(args, kwargs), Cost(self._route.name))
        try:
            _below_autograd(self._weigh, decision, args, kwargs)
        except _FAULTS[1:]:
            raise
        except _REFUSALS as error:
            if faults.is_fault(error):
                raise
            decision.reason, decision.is_supported = _reason(error), False
        outcome = f"PyTorch's kernel, as {decision.reason}" if decision.reason else "our kernel"
        log.enable.debug("aten::%s on %s: %s", self._route.overload, leading_shape(args), outcome)
        # A guard does not see a tangent or a tracer, for which a call may have been refused.
        if decision.is_supported or not (compat.forward_ad_level() >= 0 or is_tracing()):
            if self._count >= MAX_SHAPES:
                self.forget()
            self._count += 1
            _file(self._decisions, args, decision)
        if self._meter:
            us, is_warm_up = (perf_counter() - started) * 1e6, self._count <= _WARM_UP_DECISIONS
            self._meter.note_decision(self._route.name, us, is_warm_up=is_warm_up)
        return decision

    def _weigh(self, decision: _Decision, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        use = self._route.translate(*args, **kwargs)
        call = first_call(registry.OPERATIONS[use.operation], *use.args, **use.kwargs)
        if call is None:
            raise Unsupported("it needs no kernel")
        call.problem  # noqa: B018 (It raises if the call is not one that we take.)
        if self._meter:
            decision.reason = reason_to_decline(call)
            if decision.reason != SMALL and timing.may_time() and not planner.get():
                # Timing needs room for one more result, which the program itself may not.
                with observing.unobserved(), suppress(torch.OutOfMemoryError):
                    self._time(decision, call, args, kwargs)
        if (
            not decision.reason
            and len(self.fast_paths.get(leading_shape(args), ())) < _MOST_FAST_PATHS
        ):
            decision.may_learn = fast_paths.may_have_fast_path(call, args, kwargs)

    def _time(
        self, decision: _Decision, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """A declined call is timed too, as the meter needs to know how busy the GPU is."""
        with delegating.to_pytorch():
            if not (spare := timing.repeatable(self._overload, args, kwargs)):
                return
            torch_us = timing.kernel_us(partial(self._pytorchs, *spare), call.backend.device)
            decision.cost = decision.cost._replace(torch_us=torch_us)
            if decision.reason:
                return
            us = timing.kernel_us(partial(self._carry_out, decision, *spare), call.backend.device)
        if us > torch_us * NOISE:
            decision.reason = SLOWER
        else:
            # A call of cuBLAS or cuDNN costs the host as much as an override does.
            added_us = 0.0 if isinstance(call.problem, Product) else OVERRIDE_US
            decision.cost = decision.cost._replace(added_us=added_us, saved_us=torch_us - us)

    def _carry_out(
        self, decision: _Decision, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        use = self._route.translate(*args, **kwargs)
        function = registry.OPERATIONS[use.operation]
        if decision.reason:  # It is recorded, as the tuner may find that we are faster after all.
            observing.announce(use.operation, function, tuple(use.args), use.kwargs)
            return None
        result = function(*use.args, **use.kwargs)
        return use.finish(result) if use.finish else result


def leading_shape(args: Sequence[Any]) -> Any:
    """That of the first argument, or of its first item. None for a number."""
    first = args[0]
    return getattr(first[0] if type(first) is list and first else first, "shape", None)


def _file(by_shape: dict[Any, list[Any]], args: Sequence[Any], entry: object) -> None:
    shape = leading_shape(args)
    by_shape[shape] = [entry, *by_shape.get(shape, ())][:MAX_PLANS_PER_SHAPES]


def _below_autograd(step: Callable[..., Any], *args: Any) -> Any:
    """Autograd and autocast lie above us in the dispatcher, and have done their part."""
    was_recording = _grad_enabled()
    _set_grad_enabled(False)
    try:
        with compat.DisableAutocast():
            return step(*args)
    finally:
        _set_grad_enabled(was_recording)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it is not supported: {error}"
