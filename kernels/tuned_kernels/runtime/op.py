"""`Op`, which each op subclasses, and the path that every call takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch
from torch.autograd import forward_ad

from tuned_kernels import _torch_compat as compat
from tuned_kernels.runtime.declaration import Declaration
from tuned_kernels.runtime.operands import (
    Out,
)
from tuned_kernels.runtime.planning.call import Call, planner
from tuned_kernels.runtime.planning.plan import PlanFunction
from tuned_kernels.runtime.variant import P, Variant
from tuned_kernels.runtime.vendor import Vendor

OPS: dict[str, Op[Any]] = {}
# An op's cache holds this many sets of shapes, each with plans for so many layouts and dtypes.
MAX_SHAPES, MAX_PLANS_PER_SHAPES = 2048, 64


# Under autocast, autograd or a tracer, each of these in turn may take a call over, and returns None
# if it does not. One that takes it makes the call again, in a form that it will pass.
DispatchLayer = Callable[["Op[Any]", tuple[Any, ...], tuple[Any, ...], Out], Any]
dispatch_layers: list[DispatchLayer] = []

_current_planner, _forward_ad_level = planner.get, compat.forward_ad_level
_grad_enabled, _any_requires_grad = torch.is_grad_enabled, compat.any_requires_grad
_autocasts, _modes = compat.is_any_autocast_enabled, compat.len_dispatch_stack
_SHAPE, _NONE = repeat("shape"), repeat(None)


@dataclass(slots=True)
class Repeats:
    """The fast paths for one set of shapes, and what decides when another is made."""

    paths: list[PlanFunction] = field(default_factory=list)
    attempts: int = 0
    sightings: int = 0
    backward_pass: int | None = None  # The latest before the last sighting.


class Op(Declaration[P]):
    """An op, declared once for dispatch, the checker, the tuner and the benchmark.

    A subclass implements `prepare`. `Declaration` describes the arguments.
    """

    def __init__(
        self,
        name: str,
        *,
        operands: Sequence[str],
        options: Sequence[str] = (),
        variants: Sequence[Variant[P]],
    ) -> None:
        super().__init__(name, operands, options, variants)
        self._plans: dict[tuple[Any, ...], list[PlanFunction]] = {}
        # A plan that has served two calls in a row is tried before the lookup, which costs more.
        self._hot: PlanFunction | None = None
        self._latest: PlanFunction | None = None
        self.repeats: dict[Hashable, Repeats] = {}  # All whose paths hold plans of this op.
        OPS[name] = self

    def is_current(self, op: str, variant: str, source_hash: str) -> bool:
        known = op in OPS and variant in OPS[op].variants
        # The tuner checks a winner on each built-in sibling, but cannot know a user's formulas.
        was_checked = self.is_built_in or op == self.name
        return known and was_checked and OPS[op].source_hash(variant) == source_hash

    def run(
        self,
        operands: tuple[Any, ...],
        options: tuple[Any, ...] = (),
        out: Out = None,
    ) -> Any:
        """Shapes find a few cached plans, and each tests whether it applies."""
        if _forward_ad_level() >= 0:
            self._refuse_tangents(operands)
        custom, hot = _current_planner(), self._hot
        # Its guards turn away any call that a dispatch layer would take.
        if hot and not custom and (result := hot(operands, options, out)) is not None:
            return result
        if _modes() or _autocasts() or (_grad_enabled() and _any_requires_grad(*operands, out)):
            for layer in dispatch_layers:
                if (result := layer(self, operands, options, out)) is not None:
                    return result
        if custom:
            return custom(Call(self, operands, options, out)).run(operands, options, out)
        try:
            functions = self._plans[options, *map(getattr, operands, _SHAPE, _NONE)]
        except (KeyError, RuntimeError, TypeError):
            functions = []  # A new shape, or an argument that planning will name as the bad one.
        for function in functions:
            if (result := function(operands, options, out)) is not None:
                self.note_served(function)
                return result
        return self._remember(Call(self, operands, options, out))(operands, options, out)

    def note_served(self, function: PlanFunction) -> None:
        is_hot = function is self._latest and not (_modes() or _autocasts())
        self._hot, self._latest = function if is_hot else None, function

    def keep(self, key: Hashable, repeats: Repeats) -> Repeats:
        """Its paths will be dropped when this op's plans are."""
        if len(self.repeats) >= MAX_SHAPES:
            self._forget_fast_paths()
        return self.repeats.setdefault(key, repeats)

    def forget_plans(self) -> None:
        self._plans.clear()
        self._forget_fast_paths()

    def _forget_fast_paths(self) -> None:
        forgotten, self.repeats = self.repeats, {}
        for each in list(forgotten.values()):
            each.paths, each.attempts = [], 0
        self._hot = self._latest = None

    def _remember(self, call: Call) -> PlanFunction:
        if compat.is_jit_tracing():
            raise RuntimeError(
                f"{self.operation}: torch.jit.trace cannot see a launch. Use torch.export."
            )
        call.backend.check_setup()
        function = call.plan(call.choose()).guarded(call.operands, call.options, call.out)
        if Vendor.name in self.variants and call.backend.is_capturing():
            return function  # That variant was ruled out, and later calls may want it.
        if len(self._plans) >= MAX_SHAPES:
            # Dropping the oldest half costs a hit nothing, which tracking recency would.
            for old in list(self._plans)[: MAX_SHAPES // 2]:
                self._plans.pop(old, None)
        shapes = (call.options, *map(getattr, call.operands, _SHAPE, _NONE))
        self._plans[shapes] = [function, *self._plans.get(shapes, ())][:MAX_PLANS_PER_SHAPES]
        return function

    def _refuse_tangents(self, operands: tuple[Any, ...]) -> None:
        for slot, operand in enumerate(operands):
            if (
                isinstance(operand, torch.Tensor)
                and forward_ad.unpack_dual(operand).tangent is not None
            ):
                raise NotImplementedError(
                    f"{self.operation}: {self.operand_name(slot)} has a tangent, and this op has "
                    "no forward derivative"
                )
