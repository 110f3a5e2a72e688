"""Turning an op's declared gradient into the steps of one call's backward pass."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tuned_kernels.runtime.gradient import CallCondition, Gradient, NoRules, Rule
from tuned_kernels.runtime.op import OPS, Op
from tuned_kernels.runtime.registry import DECLARED

_RESULTS = {"result": 0, "second_result": 1, "third_result": 2}


class Saved(NamedTuple):
    """A call, as the backward pass sees it. What no rule reads is None."""

    operands: Sequence[Any]
    shapes: Sequence[Any]
    options: Sequence[Any]
    results: Sequence[Any]
    grads: Sequence[Any]


class Step(NamedTuple):
    """`run` returns a gradient for each of `slots`. It reads some operands, and some results.

    It is left out of a call that it is not `only_for`.
    """

    slots: Sequence[int]
    run: Callable[[Saved], Sequence[Any]]
    reads: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()
    only_for: CallCondition | None = None


# From an op, a call's options, its count of operands and the slots that need gradients.
StepMaker = Callable[[Op[Any], tuple[Any, ...], int, tuple[int, ...]], Sequence[Step]]


class Backward(NamedTuple):
    makers: Sequence[StepMaker] = ()
    forward: Callable[..., tuple[Any, ...]] | None = None


def backward_of(op: Op[Any]) -> Backward:
    """A name in `gradients/` stands for a `Gradient`, or for a `StepMaker`."""
    declared = op.gradient
    if declared is None or isinstance(declared, NoRules):
        return Backward()
    found = declared
    if isinstance(declared, str):
        found = pkgutil.resolve_name(f"{__package__}.{declared.replace('.', ':')}")
    if isinstance(found, Gradient):
        return Backward([_BoundRule(op, rule) for rule in found.rules], found.forward)
    assert callable(found)
    return Backward([found])


def has_checked_gradient(operation: str) -> bool:
    """Whether one of our own operations has rules, or is composed of some that have."""
    ops = (op for op in OPS.values() if op.is_built_in and op.operation == operation)
    is_composed = operation in DECLARED and DECLARED[operation].needs_no_rules is NoRules.COMPOSED
    return is_composed or any(isinstance(op.gradient, Gradient | str) for op in ops)


def has_gradient(operation: str) -> bool:
    return has_checked_gradient(operation) or DECLARED[operation].needs_no_rules is NoRules.BY_TORCH


class _BoundRule:
    """A `StepMaker` that finds a rule's arguments by their names."""

    def __init__(self, op: Op[Any], rule: Rule) -> None:
        of, function, self._when, self._only_for = rule
        self._of, self._function = of, function
        self._wants = wants = tuple(inspect.signature(function).parameters)
        self._places: Mapping[str, int | slice] = {
            name.lstrip("*"): slice(slot, None) if name.startswith("*") else slot
            for slot, name in enumerate(op.operands)
        }
        self._options = op.options
        known = {*self._places, *(f"{name}_shape" for name in self._places), *op.options}
        if unknown := {*of, *wants} - {*known, *_RESULTS, "grad", "grads", "needs"}:
            raise TypeError(f"a rule for {op.name} names {sorted(unknown)}, which it does not have")

    def __call__(
        self, op: Op[Any], options: tuple[Any, ...], count: int, needed: tuple[int, ...]
    ) -> list[Step]:
        needs = {name for name in self._of if set(self._slots(name, count)) & set(needed)}
        if not needs or (self._when and not self._when(options)):
            return []
        getters = [self._getter(name, count, len(options), needs) for name in self._wants]
        is_single = len(self._of) == 1 and isinstance(self._places[self._of[0]], int)

        def run(saved: Saved) -> Sequence[Any]:
            found = self._function(*[get(saved) for get in getters])
            return [found] if is_single else found

        read = (self._slots(name, count) for name in self._wants if name in self._places)
        kept = frozenset(_RESULTS[name] for name in self._wants if name in _RESULTS)
        slots = [slot for name in self._of for slot in self._slots(name, count)]
        return [Step(slots, run, frozenset().union(*read), kept, self._only_for)]

    def _slots(self, name: str, count: int) -> Sequence[int]:
        place = self._places[name]
        return range(count)[place if isinstance(place, slice) else slice(place, place + 1)]

    def _getter(
        self, name: str, operands: int, options: int, needs: set[str]
    ) -> Callable[[Saved], Any]:
        """A call may leave out its last operands and options, which are then None."""
        if name in self._options:
            number = self._options.index(name)
            return lambda saved: saved.options[number] if number < options else None
        if (place := self._places.get(name.removesuffix("_shape"))) is not None:
            if isinstance(place, int) and place >= operands:
                return lambda saved: None
            if name in self._places:
                return lambda saved: saved.operands[place]
            return lambda saved: saved.shapes[place]
        if name == "needs":
            return lambda saved: needs
        if name in _RESULTS:
            return lambda saved: saved.results[_RESULTS[name]]
        return (lambda saved: saved.grads[0]) if name == "grad" else lambda saved: saved.grads
