"""One call of an op, from its arguments to the plan that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from tuned_kernels.runtime.backends.base import Backend
from tuned_kernels.runtime.backends.devices import backend_for
from tuned_kernels.runtime.costs import Priced
from tuned_kernels.runtime.declaration import Declaration
from tuned_kernels.runtime.operands import (
    Destination,
    Operand,
    Out,
    ScalarInfo,
    describe,
    require_tensor,
)
from tuned_kernels.runtime.planning import dispatch
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.sources import Launch
from tuned_kernels.runtime.variant import Choice, Config, Problem, Variant
from tuned_kernels.runtime.vendor import Vendor
from tuning_db.rows import Key

# While set, this supplies the plan for every call in place of the cache. See `introspection.py`.
planner: ContextVar[Callable[[Call], Plan] | None] = ContextVar("planner", default=None)


@dataclass(frozen=True, eq=False)
class Call:
    """One call of an op, with all that can be worked out from it before it runs."""

    op: Declaration[Any]
    operands: tuple[Any, ...]
    options: tuple[Any, ...]
    out: Out
    _launches: dict[Choice, Sequence[Launch]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def inputs(self) -> list[Operand]:
        return [self._describe(*each) for each in enumerate(self.operands)]

    def _describe(self, slot: int, value: object) -> Operand:
        name = self.op.operand_name(slot)
        if value is None and name in self.op.optional:
            return ScalarInfo(name, slot, torch.bool, is_omitted=True)
        return self.describe(name, slot, value)

    def describe(self, name: str, slot: int, value: object) -> Operand:
        return describe(self.op.operation, name, slot, value)

    @cached_property
    def destination(self) -> Destination:
        name, slot = self.op.operation, len(self.operands)
        if self.out is None:
            return Destination(name, slot, None)
        labelled = {self.op.out_name: self.out}
        if isinstance(self.out, tuple | list) and len(self.out) > 1:
            labelled = {f"out[{number}]": each for number, each in enumerate(self.out)}
        first, *others = (
            require_tensor(name, self.describe(label, slot + number, each))
            for number, (label, each) in enumerate(labelled.items())
        )
        return Destination(name, slot, first, tuple(others))

    @cached_property
    def problem(self) -> Problem:
        problem: Problem = self.op.prepare(self.inputs, self.options, self.destination)
        given, wanted = len(self.destination.outs), len(problem.outputs)
        if given not in (0, wanted):
            raise TypeError(f"{self.op.operation}: out has {given} tensors, and must have {wanted}")
        return problem

    @property
    def backend(self) -> Backend:
        return backend_for(self.problem.output.device)

    @cached_property
    def key(self) -> Key:
        return self.problem.features().key(self.op.name)

    @cached_property
    def variants(self) -> dict[str, Variant[Any]]:
        """The variants that take this call, in order of preference."""
        *fast, portable = self.op.variants.values()
        if self.problem.is_empty:
            fast = []
        return {
            each.name: each
            for each in (*fast, portable)
            if each is portable or (each.runs_on(self.backend) and each.takes(self.problem))
        }

    @cached_property
    def prefers_vendor(self) -> bool:
        """Whether no kernel of ours is known to be as fast."""
        return Vendor.name in self.variants and self.variants[Vendor.name].suits(self.problem)

    def default(self, variant: str | None = None) -> Choice:
        """The choice that needs no database, or else one variant's own default."""
        if variant is None and not self.prefers_vendor:
            variant, config = self._own_default
        else:
            variant = variant or Vendor.name
            config = self.variants[variant].default(self.problem)
        return Choice(variant, dict(config), "default")

    @cached_property
    def _own_default(self) -> tuple[str, Config]:
        """The first variant that suits. If that one is priced, the cheapest of those that are."""
        problem, variants = self.problem, list(self.variants.values())
        suited = (each for each in variants if not problem.is_empty and each.suits(problem))
        if not isinstance(first := next(suited, variants[-1]), Priced):
            return first.name, first.default(problem)
        rivals = (each for each in (first, *suited) if isinstance(each, Priced))
        offers = {each.name: each.cheapest(problem) for each in rivals}
        name = min(offers, key=lambda name: offers[name][0])
        return name, offers[name][1]

    def choices(self) -> list[Choice]:
        """The whole search space: every legal configuration of every variant that applies."""
        return [
            Choice(name, dict(config))
            for name, variant in self.variants.items()
            for config in variant.configs(self.problem)
        ]

    def accepts(self, choice: Choice) -> bool:
        variant = self.variants.get(choice.variant)
        return variant is not None and variant.is_legal(self.problem, choice.config)

    def launches(self, choice: Choice) -> Sequence[Launch]:
        """Those of a choice that it accepts. Dispatch and then the plan ask for the same."""
        if self.problem.is_empty:
            return ()
        if choice not in self._launches:
            variant = self.variants[choice.variant]
            self._launches[choice] = variant.launches(self.problem, choice.config)
        return self._launches[choice]

    def excess(self, choice: Choice) -> str | None:
        """What the launches of a choice that it accepts need and the card lacks, if anything."""
        return next(filter(None, map(self.problem.card.excess, self.launches(choice))), None)

    def is_current(self, op: str, variant: str, source_hash: str) -> bool:
        return self.op.is_current(op, variant, source_hash)

    def choose(self) -> Choice:
        """What dispatch runs."""
        if self.problem.is_empty:
            return self.default()
        return dispatch.choose(self, self.backend.gpu)

    def plan(self, choice: Choice) -> Plan:
        if not self.accepts(choice):
            raise ValueError(f"{self.op.name}: {choice.label} cannot take this call")
        if excess := self.excess(choice):
            raise RuntimeError(f"{self.op.operation}: under {choice.label}, {excess}")
        outs, launches = self.destination.outs, self.launches(choice)
        return Plan(self.op, self.problem, self.inputs, outs, choice, launches)
