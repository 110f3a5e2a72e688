"""Running our ops, and tunable launchers, under chosen variants, and seeing which ones ran."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from conformance.comparison import Wrong
from conformance.engine.worker import untimed
from tuned_kernels.runtime.planning.call import Call
from tuned_kernels.runtime.planning.introspection import planned_by
from tuned_kernels.runtime.planning.plan import Plan
from tuned_kernels.runtime.variant import Choice


class Declined(Exception):
    """The case is not one that the kernel claims."""


class ForcedConfig(NamedTuple):
    """A choice for the calls of one op, in the literals that a case can hold."""

    op: str
    variant: str
    config: dict[str, Any]

    @property
    def choice(self) -> Choice:
        return Choice(self.variant, self.config)

    def takes(self, call: Call) -> bool:
        return call.op.name == self.op and call.accepts(self.choice)


class ForcedFunction:
    """`function`, with `forced` in place of dispatch wherever that applies.

    Each run finds torch's generators in the same state, so a random op must repeat like any other.
    """

    def __init__(self, function: Callable[..., Any], forced: ForcedConfig | None = None) -> None:
        self._function, self._forced = function, forced
        self.planned: list[tuple[Call, Plan]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.planned = []
        with planned_by(self._plan), _seeded():
            result = self._function(*args, **kwargs)
        self._check_what_ran()
        return result

    @property
    def variants(self) -> set[tuple[str, str]]:
        """Each op and variant that did some work in the last run."""
        working = ((call, plan) for call, plan in self.planned if plan.kernels or plan.delegate)
        return {(call.op.name, plan.choice.variant) for call, plan in working}

    @property
    def used_vendor(self) -> bool:
        return any(plan.delegate for _, plan in self.planned)

    def _plan(self, call: Call) -> Plan:
        forced = self._forced
        if forced and forced.takes(call):
            plan = call.plan(forced.choice)
        else:
            plan = call.plan(call.choose())
        with untimed():
            plan.run  # noqa: B018 (It compiles our kernels, which is no hang.)
        self.planned.append((call, plan))
        return plan

    def _check_what_ran(self) -> None:
        for call, plan in self.planned:
            if not plan.kernels:
                continue
            source = call.op.variants[plan.choice.variant].source
            if source not in {kernel.source for kernel in plan.kernels}:
                raise Wrong("variant", f"{plan.choice.label} launched nothing from {source.name}")
            if call.problem.is_empty:
                raise Wrong("variant", "it launched a kernel with nothing to do")
        forced, ran = self._forced, [(call.op.name, plan.choice) for call, plan in self.planned]
        if forced and (forced.op, forced.choice) not in ran:
            raise Declined(f"{forced.choice.label} does not take it")


@contextmanager
def _seeded() -> Iterator[None]:
    saved = {
        each: each.get_state() for each in (torch.default_generator, *torch.cuda.default_generators)
    }
    try:
        for generator in saved:
            generator.manual_seed(0)
        yield
    finally:
        for generator, state in saved.items():
            generator.set_state(state)


def alternatives(calls: Iterable[Call], seed: int | None) -> list[ForcedConfig]:
    """What dispatch passed over: every other variant's default, and with a seed, one sample."""
    found: dict[tuple[str, Choice], ForcedConfig] = {}
    for call in calls:
        if call.problem.is_empty:
            continue
        choices = list(map(call.default, call.variants))
        if seed is not None:
            sampler = random.Random(seed)
            variant = sampler.choice(list(call.variants))
            choices.append(sampler.choice([x for x in call.choices() if x.variant == variant]))
        for choice in choices:
            if choice != call.choose():
                forced = ForcedConfig(call.op.name, choice.variant, choice.config)
                found.setdefault((call.op.name, choice), forced)
    return list(found.values())
